"""Recognising what `data.env` names and which convention its env follows, and saying why one cannot be made."""

import importlib.util
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvCreator, EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from lit_ppo.envs.infos import observation_and_info
from lit_ppo.envs.inspection import AnyEnv
from lit_ppo.envs.simulators.interfaces import (
    BATCH_NEEDS,
    RSL_RL_NEEDS,
    BatchedEnvs,
    RslRlEnvs,
    Simulator,
    TimeOuts,
    attribute,
    is_from,
)
from lit_ppo.envs.simulators.packages import ManiSkillEnvs, MjlabEnvs, cpu_gym_wrapper, resets_by_hand
from lit_ppo.envs.tensor_env import TensorEnv, TensorVectorEnv
from lit_ppo.support.errors import BadInput, one_line, suggestion
from lit_ppo.support.imports import arguments_of, contained, find_modules_in_working_directory, needs, require, resolve

# For an id such as "envpool:Hopper-v4": by the package's name, what makes the env, its extra, and the modules needed.
PACKAGES = {
    "envpool": ("lit_ppo.envs.simulators.packages.EnvPoolEnvs", "envpool", "envpool"),
    "mani_skill": ("lit_ppo.envs.simulators.packages.make_maniskill", "maniskill", "mani_skill"),
    "mjlab": ("lit_ppo.envs.simulators.packages.make_mjlab", "mjlab", "mjlab"),
    "vmas": ("lit_ppo.features.agents.vmas.make", "vmas", "vmas"),
    "openspiel": ("lit_ppo.features.games.openspiel.OpenSpielEnv", "openspiel", "pyspiel", "pettingzoo"),
}
# The adapters that optional features bring. Each is imported only for an env that follows its convention.
ADAPTERS = {
    "vmas": "lit_ppo.features.agents.vmas.VmasEnvs",
    "parallel": "lit_ppo.features.agents.env.JointEnv",
    "turns": "lit_ppo.features.games.env.TurnEnv",
}
VMAS_NEEDS = ("num_envs", "agents", "reset_at", "step")
CONVENTIONS = {
    "an rsl_rl VecEnv": RSL_RL_NEEDS,
    "a batch like Isaac Lab's": BATCH_NEEDS,
    "a PettingZoo ParallelEnv": ("possible_agents", "observation_space", "action_space", "reset", "step"),
}

# The package that registers an id, by how the id starts. Atari's older ids have no prefix.
REGISTRARS = {"minigrid-": "minigrid", "babyai-": "minigrid", "popgym-": "popgym", "": "ale_py"}
# Each extra, and the words in an id or its entry point that call for it.
EXTRAS = {
    "box2d": "box2d",
    "mujoco": "mujoco",
    "atari": "ale/|noframeskip",
    "minigrid": "minigrid|babyai",
    "popgym": "^popgym-",
}


def simulator_factory(name: str) -> Callable[..., object] | None:
    package, _, task = name.partition(":")
    if not task or package not in PACKAGES:
        return None
    path, extra, *modules = PACKAGES[package]
    require(extra, *modules)
    return partial(resolve("data.env", path), task)


def adapt(env: Any, info_keys: Mapping[str, str], num_envs: int = 1, time_outs: TimeOuts | None = None) -> AnyEnv:
    """Return a batched simulator as a Gymnasium vector env, and anything else as it is."""
    if isinstance(env, TensorEnv):
        return TensorVectorEnv(env, num_envs)
    if isinstance(getattr(env, "unwrapped", None), Simulator):
        return env
    if isinstance(env, gym.Env) and (wrapper := cpu_gym_wrapper(env)) is not None:
        if time_outs != "flagged":  # or success would end the episode, and forfeit its dense reward
            wrapper.ignore_terminations = True
        return env
    is_batch = not isinstance(env, VectorEnv) and not _lacks(env, BATCH_NEEDS)
    if not isinstance(env, gym.Env | VectorEnv) and not _lacks(env, VMAS_NEEDS):
        return resolve("data.env", ADAPTERS["vmas"])(env, info_keys)
    if attribute(env, "single_action_space") is not None and is_from(env, "vmas"):  # VMAS's wrapper never resets
        return resolve("data.env", ADAPTERS["vmas"])(env.unwrapped, info_keys)
    if is_from(env, "mani_skill") and (isinstance(env, VectorEnv) or is_batch):
        return ManiSkillEnvs(env, time_outs)
    has_five_values = is_batch and (isinstance(env, gym.Env) or attribute(env, "is_vector_env"))
    if not isinstance(env, VectorEnv) and not _lacks(env, RSL_RL_NEEDS) and not has_five_values:
        return RslRlEnvs(env, time_outs)
    if is_batch:
        return MjlabEnvs(env) if resets_by_hand(env) else BatchedEnvs(env)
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
    obs, _ = observation_and_info(env.reset())
    space = getattr(env, "observation_space", None)
    while isinstance(obs, Mapping) and obs:
        name = next(iter(obs))
        obs, space = obs[name], getattr(space, "spaces", {}).get(name)
    shape = tuple(getattr(obs, "shape", ()))
    actions = getattr(getattr(env, "action_space", None), "shape", None) or ()
    spaces_are_batched = len(shape) > 1 and len(actions) > 1 and actions[:1] == (size,)
    return shape[:1] == (size,) and (shape != getattr(space, "shape", None) or spaces_are_batched)


def is_id(name: str) -> bool:
    """Return whether the name is a Gymnasium id, rather than a module or a dotted path."""
    return ":" in name or "-" in name or name in gym.registry or not ("." in name or _is_module(name))


def registration_of(name: str) -> EnvSpec | None:
    """Return how an id is registered, in a form that a new process can use without running the same script."""
    spec = gym.registry.get(name)
    if spec is not None and str(spec.entry_point).startswith("__main__:"):
        return replace(spec, entry_point=cast(EnvCreator, load_env_creator(str(spec.entry_point))))
    return spec


def restore_registration(spec: EnvSpec, name: str) -> None:
    """Register the id in a new process, unless the package or module that `data.env` names does that itself."""
    if is_id(name):
        _register(name)
    gym.registry.setdefault(spec.id, spec)


def make_single(name: str, num_envs: int, /, **kwargs: Any) -> gym.Env:
    creator = getattr(_register(name), "entry_point", None)
    if "num_envs" in arguments_of(load_env_creator(creator) if isinstance(creator, str) else creator):
        kwargs.setdefault("num_envs", num_envs)
    # Gymnasium's checker refuses small mistakes that `Adapter` corrects. `doctor` runs a fuller check.
    return gym.make(name, **{"disable_env_checker": True, **kwargs})


def make_native(name: str, /, num_envs: int, **kwargs: Any) -> gym.vector.VectorEnv:
    spec = _register(name)
    if spec is not None and spec.vector_entry_point is None:
        raise ValueError("it has no vector form of its own, so data.vectorization must be sync or async")
    if spec is not None and str(spec.vector_entry_point).startswith("ale_py"):
        kwargs = {"reward_clipping": False, **kwargs}  # or the logged scores would be clipped too
    return gym.make_vec(name, num_envs, vectorization_mode="vector_entry_point", **kwargs)


def why_not_made(name: str, error: Exception) -> str:
    is_unknown = isinstance(error, gym.error.UnregisteredEnv)
    if isinstance(error, gym.error.DependencyNotInstalled | ImportError) or (is_unknown and not _is_installed(name)):
        source = f"{name} {gym.registry[name].entry_point if name in gym.registry else ''}".lower()
        for extra, words in EXTRAS.items():
            if re.search(words, source):
                return needs(extra)
    return f"No env is registered under that id.{suggestion(name, gym.registry)}" if is_unknown else one_line(error)


def _register(name: str) -> EnvSpec | None:
    module, _, key = name.rpartition(":")
    if module:
        find_modules_in_working_directory()
        with contained("its module", ImportError):
            importlib.import_module(module)
    elif key not in gym.registry and _is_installed(key):
        package = importlib.import_module(_package(key))
        if hasattr(package, "ALEInterface"):
            package.ALEInterface.setLoggerMode(package.LoggerMode.Error)  # hides its banner
    return gym.registry.get(key)


def _is_module(name: str) -> bool:
    """Return whether a file or a package has this name. An id without its version, such as CartPole, goes first."""
    if not name.isidentifier() or any(spec.name == name for spec in gym.registry.values()):
        return False
    find_modules_in_working_directory()
    # Any folder counts as a package, but has no origin.
    return name in sys.modules or getattr(importlib.util.find_spec(name), "origin", None) is not None


def _package(name: str) -> str:
    return next(package for start, package in REGISTRARS.items() if name.lower().startswith(start))


def _is_installed(name: str) -> bool:
    return importlib.util.find_spec(_package(name)) is not None
