"""A simulator that sets torch's default device, as older versions of Genesis do, keeps it for its own code."""

import torch

from lit_ppo import PPO, Evaluation, RolloutDataModule
from tests import toy_simulators as toys
from tests.forks import on_ranks
from tests.helpers import make_trainer


class ReliesOnTheDefault(toys.LeggedGym):
    def __init__(self, num_envs):
        super().__init__(num_envs, device=torch.zeros(0).device)

    def restart(self, which):
        with torch.device("cpu"):  # the toy's generator is on the CPU
            super().restart(which)

    def step(self, action):
        return super().step(action + torch.zeros(action.shape))


def train_beside_a_default_device():
    from tests.second_device import DEVICE

    def sets_it_when_first_made(num_envs):
        if not toys.Reach.made:
            torch.set_default_device(DEVICE)
        return ReliesOnTheDefault(num_envs)

    for case in ("by the env", "by the script"):
        toys.Reach.made.clear()
        env = sets_it_when_first_made if case == "by the env" else ReliesOnTheDefault
        data = RolloutDataModule(env, num_envs=4, rollout_steps=8, total_steps=64, passes=1)
        trainer = make_trainer(Evaluation(episodes=2), accelerator="second", strategy="second")
        trainer.fit(PPO(), datamodule=data)
        assert "eval/return" in trainer.callback_metrics
        assert [made.device for made in toys.Reach.made] == [DEVICE] * 2
        assert torch.get_default_device() == DEVICE


def test_a_simulator_that_sets_the_default_device_trains_and_is_evaluated():
    on_ranks(1, train_beside_a_default_device)
