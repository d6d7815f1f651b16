"""Recognising which convention an env follows, and which package an id is for."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from lit_ppo.envs.adapter import two_values
from lit_ppo.envs.layers import AnyEnv
from lit_ppo.envs.simulators import maniskill, mjlab, rsl_rl
from lit_ppo.envs.simulators.base import BATCH_NEEDS, BatchedEnvs, Simulator, TimeOuts, attribute, is_from
from lit_ppo.envs.tensor_env import TensorEnv, TensorVectorEnv
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import require, resolve

# For an id such as "envpool:Hopper-v4": by the package's name, its extra and what makes the env.
PACKAGES = {
    "envpool": ("envpool", "lit_ppo.envs.simulators.envpool.EnvPoolEnvs"),
    "mani_skill": ("maniskill", "lit_ppo.envs.simulators.maniskill.make"),
    "mjlab": ("mjlab", "lit_ppo.envs.simulators.mjlab.make"),
    "vmas": ("vmas", "lit_ppo.features.agents.vmas.make"),
    "openspiel": ("openspiel", "lit_ppo.features.games.openspiel.OpenSpielEnv"),
}
# The adapters that optional features bring. Each is imported only for an env that follows its convention.
ADAPTERS = {
    "vmas": "lit_ppo.features.agents.vmas.VmasEnvs",
    "parallel": "lit_ppo.features.agents.env.JointEnv",
    "turns": "lit_ppo.features.games.env.TurnEnv",
}
VMAS_NEEDS = ("num_envs", "agents", "reset_at", "step")
MODULES = {"openspiel": ["pyspiel", "pettingzoo"]}  # what an id needs, if that is not the package of its name
CONVENTIONS = {
    "an rsl_rl VecEnv": rsl_rl.NEEDS,
    "a batch like Isaac Lab's": BATCH_NEEDS,
    "a PettingZoo ParallelEnv": ("possible_agents", "observation_space", "action_space", "reset", "step"),
}


def simulator_factory(name: str) -> Callable[..., object] | None:
    package, _, task = name.partition(":")
    if not task or package not in PACKAGES:
        return None
    extra, path = PACKAGES[package]
    require(extra, *MODULES.get(package, [package]))
    return partial(resolve("data.env", path), task)


def adapt(env: Any, info_keys: Mapping[str, str], num_envs: int = 1, time_outs: TimeOuts | None = None) -> AnyEnv:
    """Return a batched simulator as a Gymnasium vector env, and anything else as it is."""
    if isinstance(env, TensorEnv):
        return TensorVectorEnv(env, num_envs)
    if isinstance(getattr(env, "unwrapped", None), Simulator):
        return env
    if isinstance(env, gym.Env) and (wrapper := maniskill.single_env_wrapper(env)) is not None:
        if time_outs != "flagged":  # or success would end the episode, and forfeit its dense reward
            wrapper.ignore_terminations = True
        return env
    is_batch = not isinstance(env, VectorEnv) and not _lacks(env, BATCH_NEEDS)
    if not isinstance(env, gym.Env | VectorEnv) and not _lacks(env, VMAS_NEEDS):
        return resolve("data.env", ADAPTERS["vmas"])(env, info_keys)
    if attribute(env, "single_action_space") is not None and is_from(env, "vmas"):  # VMAS's wrapper never resets
        return resolve("data.env", ADAPTERS["vmas"])(env.unwrapped, info_keys)
    if is_from(env, "mani_skill") and (isinstance(env, VectorEnv) or is_batch):
        return maniskill.ManiSkillEnvs(env, time_outs)
    has_five_values = is_batch and (isinstance(env, gym.Env) or attribute(env, "is_vector_env"))
    if not isinstance(env, VectorEnv) and not _lacks(env, rsl_rl.NEEDS) and not has_five_values:
        return rsl_rl.RslRlEnvs(env, time_outs)
    if is_batch:
        return mjlab.MjlabEnvs(env) if mjlab.resets_by_hand(env) else BatchedEnvs(env)
    if isinstance(env, gym.Env) and _holds_several(env):  # or it would be made once for each env
        env.close()
        raise BadInput(f"data.env holds a batch of envs, but lacks {', '.join(_lacks(env, BATCH_NEEDS))}.")
    return env


def has_agents(env: object) -> bool:
    """Return whether the env is PettingZoo's, without importing PettingZoo."""
    return not isinstance(env, gym.Env) and any(hasattr(env, name) for name in ("possible_agents", "max_num_agents"))


def describe_unknown(env: object) -> str:
    """Say what an object lacks for each convention."""
    lacks = [f"For {name}, it lacks {', '.join(_lacks(env, needs))}." for name, needs in CONVENTIONS.items()]
    return "\n".join([f"gave a {type(env).__name__}, not a Gymnasium Env or VectorEnv.", *lacks])


def _lacks(env: object, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if attribute(env, name) is None]


def _holds_several(env: gym.Env) -> bool:
    """Tell a batch from a single env that merely knows how many there are, by the shape of an observation."""
    if not isinstance(size := attribute(env, "num_envs"), int) or size < 2:
        return False
    obs, _ = two_values(env.reset())
    space = getattr(env, "observation_space", None)
    while isinstance(obs, Mapping) and obs:
        name = next(iter(obs))
        obs, space = obs[name], getattr(space, "spaces", {}).get(name)
    shape = tuple(getattr(obs, "shape", ()))
    actions = getattr(getattr(env, "action_space", None), "shape", None) or ()
    spaces_are_batched = len(shape) > 1 and len(actions) > 1 and actions[:1] == (size,)
    return shape[:1] == (size,) and (shape != getattr(space, "shape", None) or spaces_are_batched)
