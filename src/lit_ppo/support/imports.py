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
from functools import cache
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
# The classes that a released config could name, by the module that each was in then. Stored runs hold these paths.
RELEASED_CLASSES = {
    "algorithms.returns": "GAE",
    "algorithms.schedules": "Linear",
    "callbacks.checkpoint": "AtomicIO",
    "callbacks.evaluation": "Evaluation",
    "callbacks.progress": "Progress",
    "callbacks.shutdown": "TimeLimit",
    "core.protocols": "BatchSource LossTerm RolloutSource Schedule",
    "extensions.adaptive_kl": "AdaptiveKL",
    "extensions.attention": "Attention",
    "extensions.beta_head": "BetaHead",
    "extensions.board": "Board",
    "extensions.cost_limit": "CostLimit",
    "extensions.count": "CountBonus",
    "extensions.distill": "Distill",
    "extensions.gsde_head": "GSDEHead",
    "extensions.magnet": "Magnet",
    "extensions.rnd": "RND",
    "extensions.squashed_head": "SquashedHead",
    "extensions.stagger": "Staggered",
    "extensions.symmetry": "Symmetry",
    "multiagent.turns.self_play": "SelfPlay",
    "multiagent.turns.source": "Turns",
    "networks.encoders": "Flat OneHot",
    "networks.heads": "CategoricalHead GaussianHead MultiCategoricalHead",
    "networks.memory": "GRU LSTM",
    "replay.demonstrations": "Demonstrations",
    "replay.ranked": "RankedBuffer",
    "replay.sil_buffer": "SILBuffer",
    "rollout.whole_episodes": "WholeEpisodes",
    "runtime.callbacks.checkpoint": "AtomicIO",
    "runtime.callbacks.evaluation": "Evaluation",
    "runtime.callbacks.progress": "Progress",
    "runtime.callbacks.shutdown": "TimeLimit",
    "tools.experiments.pruning": "Pruning",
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
        node = OUR_PATH.sub(lambda match: _current_path(*match.groups()), node)
    elif type(node) is dict:
        node = {with_current_paths(key): with_current_paths(child) for key, child in node.items()}
    elif type(node) in (list, tuple):
        node = type(node)(map(with_current_paths, node))
    return node


@cache
def _current_path(module: str, name: str) -> str:
    """Find the class by its name, so that it may move again. This reads the source, since `report` imports no torch."""
    if name in RELEASED_CLASSES.get(module, "").split():
        definition = re.compile(rf"^class {name}\b".encode(), re.MULTILINE)
        files = [file for file in PACKAGE.rglob("*.py") if definition.search(file.read_bytes())]
        if len(files) == 1:
            module = ".".join(files[0].relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")
    return f"lit_ppo.{module}.{name}"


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
