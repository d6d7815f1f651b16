"""Gymnasium ids: importing the package that registers one, and saying why one cannot be made."""

import importlib.util
import re
import sys
from dataclasses import replace
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvCreator, EnvSpec, load_env_creator

from lit_ppo.support.errors import one_line, suggestion
from lit_ppo.support.imports import arguments_of, contained, find_modules_in_working_directory, needs

# The package that registers an id, by how the id starts. Atari's older ids have no prefix.
PACKAGES = {"minigrid-": "minigrid", "babyai-": "minigrid", "popgym-": "popgym", "": "ale_py"}
# Each extra, and the words in an id or its entry point that call for it.
EXTRAS = {
    "box2d": "box2d",
    "mujoco": "mujoco",
    "atari": "ale/|noframeskip",
    "minigrid": "minigrid|babyai",
    "popgym": "^popgym-",
}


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


def explain(name: str, error: Exception) -> str:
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
    return next(package for start, package in PACKAGES.items() if name.lower().startswith(start))


def _is_installed(name: str) -> bool:
    return importlib.util.find_spec(_package(name)) is not None
