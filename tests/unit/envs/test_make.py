import sys
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from lit_ppo.envs.make import EnvMaker
from lit_ppo.support.errors import BadInput
from tests import toy_envs
from tests.helpers import run


@pytest.mark.parametrize("env", ["my_envs.Mine", "my_envs.make", "my_envs:Mine-v0"])
def test_the_users_own_module_is_found_in_the_working_directory(env, monkeypatch):
    Path("my_envs.py").write_text(
        "import gymnasium\nfrom tests.toy_envs import Counter as Mine\n"
        "make = lambda length: Mine(length)\ngymnasium.register('Mine-v0', Mine)"
    )
    monkeypatch.delitem(gym.registry, "Mine-v0", raising=False)
    envs = EnvMaker(env, {"length": 9}).vector(3)
    assert [env.unwrapped.length for env in envs.envs] == [9, 9, 9]


def test_a_vector_env_is_used_as_it_is_and_told_how_many_envs_to_have():
    envs = EnvMaker(CartPoleVectorEnv, {}).vector(3)
    assert (type(envs), envs.num_envs) == (CartPoleVectorEnv, 3)


def test_one_env_shared_by_all_slots_is_refused():
    env = toy_envs.Counter()
    with pytest.raises(BadInput, match="same env twice"):
        EnvMaker(lambda: env, {}).vector(2)


def test_a_missing_extra_names_its_install_line(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    with pytest.raises(BadInput, match=r'pip install ".\[box2d\]"'):
        EnvMaker("LunarLander-v3", {}).vector(1)


def test_wrappers_are_applied_in_order_with_their_arguments():
    keep = "lit_ppo.envs.wrappers.KeepIndices"
    wrappers = [{"class_path": keep, "init_args": {"indices": [3, 0]}}, {"class_path": keep, "indices": [1]}]
    env = EnvMaker("CartPole-v1", {}, [*wrappers, gym.wrappers.TimeAwareObservation]).make()
    assert env.reset(seed=0)[0].tolist() == [gym.make("CartPole-v1").reset(seed=0)[0][0], 0]


def test_making_a_plain_env_imports_no_feature():
    script = "import sys; from lit_ppo.envs.make import EnvMaker; EnvMaker('CartPole-v1', {}).vector(2)"
    run([sys.executable, "-c", f"{script}; assert 'lit_ppo.features' not in sys.modules"])
