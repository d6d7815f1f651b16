import math
from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import TransformObservation

from lit_ppo import Roller
from lit_ppo.rollout.roller import Actor
from tests import toy_envs
from tests.helpers import make_policy, step_of


def actions(actor, streams, steps):
    step = step_of(torch.zeros(streams, 1))
    with torch.no_grad():
        return torch.stack([actor(step, None)[2]["sample"]["action"][:, 0] for _ in range(steps)])


def test_it_samples_each_step_and_stream_anew_from_the_policys_distribution():
    """300 steps are more than two blocks of the noise that is drawn ahead."""
    policy = make_policy(toy_envs.Aim())
    samples = actions(Actor(policy, torch.Generator().manual_seed(0)), 10, 300)
    assert len(samples.unique()) > 2990
    distribution = policy(step_of(torch.zeros(1, 1)), None).distribution
    deviation = math.exp(distribution.entropy().item()) / math.sqrt(2 * math.pi * math.e)
    assert samples.mean().item() == pytest.approx(distribution.parts["action"].mean.item(), abs=0.06)
    assert samples.std().item() == pytest.approx(deviation, rel=0.05)


def test_it_is_greedy_without_a_generator():
    policy = make_policy(toy_envs.Aim())
    mean = policy(step_of(torch.zeros(1, 1)), None).distribution.parts["action"].mean.item()
    assert actions(Actor(policy), 2, 3).flatten().tolist() == pytest.approx([mean] * 6)


def test_the_number_of_streams_may_change_between_calls():
    actor = Actor(make_policy(toy_envs.Aim()), torch.Generator())
    assert [len(actions(actor, streams, 2).unique()) for streams in (3, 1, 5)] == [6, 2, 10]


def test_an_env_may_give_a_reversed_view():
    class Pair(toy_envs.Counter):
        observation_space = toy_envs.Box(-9, 9, (2,))

        def observe(self):
            return np.array([self.t, -1], np.float32)

    with closing(TransformObservation(toy_envs.vector(AutoresetMode.NEXT_STEP, 1, Pair), np.fliplr)) as envs:
        segment = Roller(envs, Actor(make_policy(Pair()))).roll(2)
    assert segment.step.obs["obs"][:, 0].tolist() == [[-1, 0], [-1, 1]]
