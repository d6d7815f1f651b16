"""A time-out with no final observation biases no value."""

import numpy as np
import pytest
import torch

from lit_ppo import PPO
from lit_ppo.support.errors import TrainingError
from tests.helpers import Spy, train

GAMMA = 0.9
VALUES = torch.tensor([1, GAMMA]) / (1 - GAMMA**2)  # of A, which pays 1, and of B


class Alternating:
    """A simulator that goes A, B, A, ... until it times out. Its critic has a copy of the observation."""

    num_actions = 1

    def __init__(self, num_envs, limit=3, shows=(), bonus=0):
        self.num_envs, self.max_episode_length, self.shows, self.bonus = num_envs, limit, shows, bonus
        self.reset()

    def reset(self):
        self.time = torch.zeros(self.num_envs)

    def get_observations(self):
        return {"policy": (self.time % 2)[:, None], "critic": (self.time % 2)[:, None]}

    def step(self, actions):
        reward, self.time = 1 - self.time % 2, self.time + 1
        ended, final = self.time == self.max_episode_length, self.get_observations()
        extras = {"time_outs": ended} | ({"final_obs": {key: final[key] for key in self.shows}} if self.shows else {})
        self.time = self.time * ~ended
        return self.get_observations(), reward + self.bonus * ended, ended, extras


class Perfect(Spy):
    def on_fit_start(self, trainer, module):
        module.policy.value_head.weight.data[:] = (VALUES[1] - VALUES[0]) / 2
        module.policy.value_head.bias.data[:] = VALUES[0]


def with_a_perfect_critic(env_kwargs, model=None, **data):
    raw = {"normalize_values": False, "normalize_observations": False, "network": {"hidden_sizes": []}}
    sizes = {"num_envs": 2, "rollout_steps": 5, "total_steps": 40, "passes": 2, "num_minibatches": 1}
    model = PPO(learning_rate=0, **raw, **model or {})
    trainer = train(model, spy := Perfect(), env=Alternating, env_kwargs=env_kwargs, gamma=GAMMA, **sizes, **data)
    return trainer, [batch for epoch in spy.batches for batch in epoch]


@pytest.mark.parametrize(
    ("env_kwargs", "model", "data"),
    [
        ({}, {}, {}),
        ({"limit": 4}, {}, {}),
        ({"shows": ["policy"]}, {}, {}),
        ({}, {}, {"whole_episodes": True}),
        ({}, {"estimator": {"class_path": "gae", "init_args": {"each_pass": True}}}, {}),
    ],
    ids=str,
)
def test_the_true_values_are_their_own_targets(env_kwargs, model, data):
    _, batches = with_a_perfect_critic(env_kwargs, model, **data)
    for batch in batches:
        states = batch.step.obs["policy"][batch.step.active][:, 0].long()
        torch.testing.assert_close(batch.target[batch.step.active], VALUES[states])
    share = np.mean([batch.step.active.float().mean() for batch in batches])
    assert share == pytest.approx(1 - 1 / env_kwargs.get("limit", 3), abs=0.04)


def test_no_step_is_left_out_if_the_env_shows_all():
    _, batches = with_a_perfect_critic({"shows": ["policy", "critic"]})
    assert all(batch.step.active.all() for batch in batches)


def test_the_replays_returns_are_the_true_values():
    trainer, _ = with_a_perfect_critic({}, replay={"min_size": 1, "updates": 1})
    steps = trainer.datamodule.collector.plugins["replay"].replay.steps
    torch.testing.assert_close(steps["returns"], VALUES[steps["obs"]["policy"][:, 0].long()])


@pytest.mark.parametrize("env_kwargs", [{"bonus": 50}, {"limit": 1}], ids=str)
def test_a_task_that_pays_at_the_step_that_is_left_out_is_stopped(env_kwargs):
    with pytest.raises(TrainingError, match="final_obs"):
        with_a_perfect_critic(env_kwargs)
