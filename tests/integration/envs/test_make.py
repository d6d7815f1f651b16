import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from tests import toy_envs
from tests.helpers import TINY, fit, rows


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_native_is_the_envs_own_vector_form_in_any_reset_mode(mode, monkeypatch):
    spec = EnvSpec("Mine-v0", vector_entry_point=lambda num_envs, **_: toy_envs.vector(mode, num_envs))
    monkeypatch.setitem(gym.registry, "Mine-v0", spec)
    fit(f"{TINY} --data.env {'Mine-v0' if mode else 'CartPole-v1'} --data.vectorization native --run_dir run")
    last = rows("run")[-1]
    assert last["env_steps"] >= 320 and last["eval/return"] >= 6
    assert (last["episode/return"], last["episode/length"]) == ((6, 3) if mode else (last["episode/length"],) * 2)
