import gymnasium as gym
import numpy as np
import pytest
import torch

from lit_ppo.envs import restore
from lit_ppo.envs.restore import Restorable
from lit_ppo.support.trees import map_tensors, to_serializable
from tests import toy_envs


def play(env, actions):
    seen = []
    for action in actions:
        obs, reward, terminated, truncated, _ = env.step(action)
        seen.append((np.asarray(obs).tolist(), reward))
        if terminated or truncated:
            env.reset()
    return seen


def restored(make, steps):
    """An env after `steps` random steps, and a new one restored from its saved snapshot."""
    original, copy = Restorable(make()), Restorable(make())
    original.reset(seed=3)
    original.action_space.seed(0)
    play(original, [original.action_space.sample() for _ in range(steps)])
    torch.save(to_serializable(original.snapshot()), "snapshot")
    copy.restore_at_reset(map_tensors(torch.Tensor.numpy, torch.load("snapshot", weights_only=True)))
    copy.reset()
    return original, copy


def assert_same_future(name, steps):
    original, copy = restored(lambda: gym.make(name), steps)
    assert copy.restore_problem is None
    actions = [original.action_space.sample() for _ in range(250)]
    assert play(copy, actions) == play(original, actions)


@pytest.mark.parametrize("steps", [0, 5, 230])
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_a_restored_env_has_the_same_future(name, steps):
    assert_same_future(name, steps)


def test_an_env_that_overwrites_its_action_is_still_replayed():
    class Doubling(gym.ActionWrapper):
        def action(self, action):
            action *= 2
            return action

    assert restored(lambda: Doubling(gym.make("Pendulum-v1")), 9)[1].restore_problem is None


class PaysByEpisode(toy_envs.Counter):
    def reward(self, action):
        return self.total


@pytest.mark.parametrize("env", [toy_envs.Unseeded, PaysByEpisode])
def test_hidden_state_is_noticed(env):
    assert "another result" in restored(env, 10)[1].restore_problem


def test_an_episode_past_the_limit_is_neither_recorded_nor_replayed(monkeypatch):
    monkeypatch.setattr(restore, "MAX_REPLAY_STEPS", 10)
    assert restored(lambda: toy_envs.Counter(length=999), 10)[1].restore_problem is None
    original, copy = restored(lambda: toy_envs.Counter(length=999), 500)
    assert "longer than the 10 steps" in copy.restore_problem and len(original._actions) == 11
