from contextlib import closing
from operator import itemgetter

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import TransformObservation
from torch import nn

from lit_ppo import PPO, Roller, RolloutDataModule
from lit_ppo.rollout.actor import Actor
from lit_ppo.support.trees import map_tensors, unstack
from tests import toy_envs, toy_teams
from tests.helpers import assert_equal, make_policy, step_of

WIDE = Box(-np.inf, np.inf, (2, 2), np.float64)
BOUNDED = Box(np.array([0, 100]), np.array([0.1, 200]), dtype=np.float64)


class Counting(nn.Module):
    """Its output depends on a Python number that changes at each call."""

    def __init__(self, space):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.calls


def picky(observation_space=None, action_space=None):
    return {"env": toy_envs.Picky, "env_kwargs": {"observation_space": observation_space, "action_space": action_space}}


def rolled(data, network, with_actor, sampled=True, prepare=lambda policy: None):
    """Take 150 steps, which is more than one block of noise, through `Actor` or through plain calls of `act`."""
    torch.manual_seed(0)
    model, data = PPO(network=network), RolloutDataModule(num_envs=3, **data)
    with closing(data.open_envs()) as envs:
        model.build(data.spec)
        policy, generator = model.policy, torch.Generator().manual_seed(1) if sampled else None
        for name, tensor in policy.state_dict().items():
            if tensor.dtype == torch.float32:  # so that biases and statistics matter too
                tensor.uniform_(0.05, 0.2) if name.endswith(".std") else tensor.normal_(0, 0.3)
        prepare(policy)
        noise = (row for _ in range(2) for row in unstack(policy.noise((128, 3), generator)))
        actor = Actor(policy, generator) if with_actor else lambda *given: policy.act(*given, generator and next(noise))
        return Roller(envs, actor, seed=0, memory=policy.blank_memory(3)).roll(150)


@pytest.mark.parametrize(
    ("data", "network", "sampled"),
    [
        (picky(), {}, True),
        (picky(), {}, False),
        (picky(WIDE, BOUNDED), {"activation": "relu"}, True),
        (picky(Dict(a=WIDE, b=Box(0, 1, (3,))), Dict(kind=Discrete(3), force=Box(-1, 1, (2, 3)))), {}, True),
        (picky(Discrete(5, start=2), MultiDiscrete([3, 4])), {"layer_norm": True, "activation": "gelu"}, True),
        (picky(), {"memory": "lstm", "memory_layers": 2}, True),
        (picky(Box(0, 255, (40, 40, 3), np.uint8)), {"memory": "gru", "shared": True}, True),
        (picky(), {"hidden_sizes": [6000]}, True),
        (picky(), {"encoder": Counting}, True),
        (picky(), {"encoder": lambda space: nn.Sequential(nn.Linear(2, 16, bias=False), nn.Tanh())}, True),
        ({"env": toy_teams.Crew}, {"memory": "gru"}, True),
        ({"env": toy_teams.Mixed, "multi_agent": {"method": "happo"}}, {}, True),
    ],
)
def test_the_actor_gives_the_same_bits_as_plain_calls_of_act(data, network, sampled):
    assert_equal(*(rolled(data, network, with_actor, sampled) for with_actor in (True, False)))


@pytest.mark.parametrize("envs", [128, 256])
def test_many_envs_get_the_actions_that_they_would_in_smaller_groups(envs):
    policy = make_policy(toy_envs.Aim())
    for tensor in policy.parameters():
        tensor.requires_grad_(False).normal_(0, 0.3)
    actor = Actor(policy)
    for step in (step_of(torch.randn(envs, 1)) for _ in range(2)):
        groups = (map_tensors(itemgetter(rows), step) for rows in torch.arange(envs).split(64))
        expected = torch.cat([policy.act(group, None)[0]["action"] for group in groups])
        torch.testing.assert_close(actor(step, None)[0]["action"], expected, atol=1e-4, rtol=1e-4)


def test_an_env_may_give_a_reversed_view():
    def env():
        return TransformObservation(
            toy_envs.vector(AutoresetMode.NEXT_STEP, 3, toy_envs.Picky), lambda obs: obs[:, ::-1]
        )

    assert_equal(*(rolled({"env": env}, {"memory": "gru"}, with_actor) for with_actor in (True, False)))


def test_hooks_run_at_every_step():
    calls = []
    rolled(picky(), {}, True, prepare=lambda policy: policy.inputs.register_forward_hook(lambda *_: calls.append(1)))
    assert len(calls) == 150
