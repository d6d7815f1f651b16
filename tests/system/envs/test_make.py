import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from lit_ppo import Roller
from lit_ppo.envs.make import EnvMaker
from tests import toy_envs
from tests.helpers import TINY, fit, refusal, rows


def test_ataris_native_form_keeps_its_scores_unclipped():
    envs = EnvMaker("ALE/SpaceInvaders-v5", {}, (), "native").vector(2)
    segment = Roller(envs, lambda step, memory: ([1, 1], None, None), seed=0).roll(200)  # fire
    assert segment.reward.max() >= 5 and segment.step.obs["obs"].shape == (200, 2, 4, 84, 84)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--data.env Pendulum-v1 --data.vectorization native", "no vector form of its own"),
        ("--data.env tests.toy_envs.Counter --data.vectorization native", "one env, not a VectorEnv"),
        ("--data.vectorization native --data.wrappers gymnasium.wrappers.ClipReward", "wraps a single env"),
        ("--data.wrappers gymnasium.wrappers.Nope", "data.wrappers: cannot import"),
        ("--data.wrappers gymnasium.wrappers.TimeLimit", "TimeLimit cannot be applied"),
        ("--data.vectorization asnyc", "one of sync, async, native"),
        ("--data.vectorization async --data.num_envs 5000", "from 1 to 1,024"),
        ("--data.env MiniGrid-DoorKey-5x6-v0", "Did you mean MiniGrid-DoorKey-"),
    ],
)
def test_bad_env_settings_are_refused(options, cause, capsys):
    assert cause in refusal(capsys, f"{TINY} {options}")


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_native_is_the_envs_own_vector_form_in_any_reset_mode(mode, monkeypatch):
    spec = EnvSpec("Mine-v0", vector_entry_point=lambda num_envs, **_: toy_envs.vector(mode, num_envs))
    monkeypatch.setitem(gym.registry, "Mine-v0", spec)
    fit(f"{TINY} --data.env {'Mine-v0' if mode else 'CartPole-v1'} --data.vectorization native --run_dir run")
    last = rows("run")[-1]
    assert last["env_steps"] >= 320 and last["eval/return"] >= 6
    assert (last["episode/return"], last["episode/length"]) == ((6, 3) if mode else (last["episode/length"],) * 2)
