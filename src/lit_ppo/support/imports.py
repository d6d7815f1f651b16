"""Finding the classes and functions that a config names, and keeping their code from ending the process."""

import importlib
import importlib.util
import inspect
import pkgutil
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from lit_ppo.support.errors import BadInput, TrainingError, one_line

Tree = TypeVar("Tree")
Choice = str | dict[str, Any] | Callable[..., Any]

PACKAGE = Path(__file__).resolve().parents[1]
# The extra that installs each optional package whose classes a config may name, such as its envs and wrappers.
EXTRA_OF_PACKAGE = {
    "ale_py": "atari",
    "envpool": "envpool",
    "mani_skill": "maniskill",
    "minigrid": "minigrid",
    "mjlab": "mjlab",
    "mpe2": "multiagent",
    "mujoco": "mujoco",
    "pettingzoo": "multiagent",
    "popgym": "popgym",
    "pyspiel": "openspiel",
    "rsl_rl": "rsl-rl",
    "vmas": "vmas",
}
# Where the classes are now that a released config could name, by the module that each was in then.
MOVED = {
    "callbacks.checkpoint": "runs.callbacks.checkpoint",
    "callbacks.evaluation": "runs.callbacks.evaluation",
    "callbacks.progress": "runs.callbacks.progress",
    "callbacks.shutdown": "runs.callbacks.shutdown",
    "core.protocols": "seams",
    "extensions.adaptive_kl": "features.adaptive_kl",
    "extensions.attention": "features.attention",
    "extensions.beta_head": "features.heads",
    "extensions.board": "features.board",
    "extensions.cost_limit": "features.cost_limit",
    "extensions.count": "features.exploration",
    "extensions.distill": "features.distill",
    "extensions.gsde_head": "features.heads",
    "extensions.magnet": "features.magnet",
    "extensions.rnd": "features.exploration",
    "extensions.squashed_head": "features.heads",
    "extensions.stagger": "features.stagger",
    "extensions.symmetry": "features.symmetry",
    "multiagent.turns.self_play": "features.games.self_play",
    "multiagent.turns.source": "features.games.source",
    "replay.demonstrations": "features.imitation.demonstrations",
    "replay.ranked": "features.imitation.ranked",
    "replay.sil_buffer": "features.imitation.sil_buffer",
    "rollout.whole_episodes": "features.whole_episodes",
    "runtime.callbacks.checkpoint": "runs.callbacks.checkpoint",
    "runtime.callbacks.evaluation": "runs.callbacks.evaluation",
    "runtime.callbacks.progress": "runs.callbacks.progress",
    "runtime.callbacks.shutdown": "runs.callbacks.shutdown",
}
# A whole value, or one that a text quotes. A sweep's folder may be named after a path too, and keeps that name.
OUR_PATH = re.compile(r"""(?<![^'"])lit_ppo\.([\w.]+)\.(\w+)(?![^'"])""")


@contextmanager
def contained(name: str, error: type[Exception] = TrainingError) -> Iterator[None]:
    """Run a user's code. Turn its `sys.exit` into an error, and then undo any filter that makes warnings raise."""
    before = list(warnings.filters)
    try:
        yield
    except SystemExit as stop:
        raise error(describe_exit(name, stop)) from None
    finally:
        if warnings.filters != before:  # filters that only hide warnings are kept
            kept = [entry for entry in warnings.filters if entry[0] != "error" or entry in before]
            warnings.filters[:] = kept  # type: ignore[index]


def describe_exit(name: str, stop: SystemExit) -> str:
    frames = traceback.extract_tb(stop.__traceback__)
    place = next(frame for frame in reversed(frames) if frame.name != "exit")  # W&B puts its own in place of sys.exit
    return f"{name} called sys.exit({stop.code!r}), in {place.filename} at line {place.lineno}."


def find_modules_in_working_directory() -> None:
    """Add the working directory to the import path, as `python -m` does and a console script does not."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    importlib.invalidate_caches()


def needs(extra: str) -> str:
    return f'It needs the {extra} extra: pip install ".[{extra}]", with lit_ppo\'s checkout or wheel for the dot.'


def require(extra: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise BadInput(f"{package} is not installed. {needs(extra)}")


def resolve(key: str, path: str) -> Any:
    """Import `package.module.name`, which the config gives under `key`."""
    find_modules_in_working_directory()
    module, _, name = with_current_paths(path).rpartition(".")  # Lightning builds before a checkpoint is migrated
    try:
        # As `from module import name` does, this finds a submodule too, and reports an error inside the module.
        with contained("its module", ImportError):
            return getattr(__import__(module, fromlist=[name]), name) if module else pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        extra = EXTRA_OF_PACKAGE.get(error.name or "") if isinstance(error, ModuleNotFoundError) else None
        advice = f" {needs(extra)}" if extra else ""
        raise BadInput(f"{key}: cannot import {path!r} ({one_line(error)}).{advice}") from error


def with_current_paths(settings: Tree) -> Tree:
    """Return a copy of a config or a text, in which each class of an earlier release has the path that it has now."""
    node: Any = settings
    if isinstance(node, str) and "lit_ppo." in node:
        node = OUR_PATH.sub(lambda path: f"lit_ppo.{MOVED.get(path[1], path[1])}.{path[2]}", node)
    elif type(node) is dict:
        node = {with_current_paths(key): with_current_paths(child) for key, child in node.items()}
    elif type(node) in (list, tuple):
        node = type(node)(map(with_current_paths, node))
    return node


def class_and_arguments(key: str, choice: Choice, default_package: str = "") -> tuple[Any, dict[str, Any]]:
    """Resolve a class or function, its path, or {"class_path": ..., "init_args": {...}}. The arguments are a copy."""
    factory: Any = choice
    arguments: dict[str, Any] = {}
    if isinstance(choice, dict):
        arguments = dict(choice)
        factory = arguments.pop("class_path", None)
        if not isinstance(init_args := arguments.pop("init_args", None) or {}, dict):
            raise BadInput(f"{key}.init_args must be a mapping, not {init_args!r}.")
        arguments |= init_args
    if isinstance(factory, str):
        factory = resolve(key, factory if "." in factory or not default_package else f"{default_package}.{factory}")
    if not callable(factory):
        raise BadInput(f"{key} takes a class path, or {{class_path: ..., init_args: {{...}}}}, not {choice!r}.")
    from lit_ppo.support.trees import own_copy  # it imports torch, which `--help` does not wait for

    return factory, own_copy(arguments)


def arguments_of(factory: Any) -> set[str]:
    """Return the names of its parameters, with "**" if it takes any keyword."""
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):  # compiled classes have no signature
        return set()
    return {"**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name for parameter in parameters}
