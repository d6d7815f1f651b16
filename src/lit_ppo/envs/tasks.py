"""`data.tasks` and `evaluation.tasks`: named variants of an env, and how the envs are shared among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from lit_ppo.envs.inspection import GymEnv, spec_of
from lit_ppo.envs.spaces.layout import Layout, differences
from lit_ppo.envs.wrapper_state import Watch
from lit_ppo.support.errors import BadInput, positive, suggestion
from lit_ppo.support.imports import Choice


@dataclass(frozen=True)
class Task:
    """What differs from `data`. None leaves a setting as it is there."""

    env: str | Callable[..., Any] | None = None
    env_kwargs: dict[str, Any] | None = None
    wrappers: Sequence[Choice] | None = None
    weight: float = 1.0


Tasks = dict[str, Task]


def read_tasks(key: str, given: Mapping[Any, Any] | None) -> Tasks:
    """Return the tasks sorted by name, so that a config's order cannot decide which env has which. null is none."""
    if not isinstance(given, Mapping | None):
        raise BadInput(f"{key} must map names to settings, as in {{heavy: {{env_kwargs: {{g: 15}}}}}}, not {given!r}.")
    settings = {str(name): task for name, task in (given or {}).items() if task is not None}
    for name in settings:
        if not name.isprintable() or not name.strip() or name != name.strip():
            raise BadInput(f"{key}: the name {name!r} must be printable, with no space at either end.")
    return {name: _read_task(f"{key}.{name}", settings[name]) for name in sorted(settings)}


def _read_task(key: str, settings: Any) -> Task:
    names = vars(Task())
    if not isinstance(settings, Mapping):
        raise BadInput(f"{key} must be a mapping that may set {', '.join(names)}, not {settings!r}.")
    for name in settings.keys() - names:
        raise BadInput(f"{key} may set {', '.join(names)}, but not {name!r}.{suggestion(str(name), names)}")
    wrappers = settings.get("wrappers")
    if not isinstance(wrappers, list | tuple | None):
        wrappers = [wrappers]
    if not isinstance(kwargs := settings.get("env_kwargs"), dict | None):
        raise BadInput(f"{key}.env_kwargs must be a mapping, not {kwargs!r}.")
    return Task(settings.get("env"), kwargs, wrappers, positive(f"{key}.weight", settings.get("weight", 1.0)))


def task_of_each_env(tasks: Tasks, num_envs: int) -> list[str]:
    """Give each task one env, and the others out by weight, by Sainte-Laguë's method. With no tasks, each has ""."""
    weights = {name: task.weight for name, task in tasks.items()} or {"": 1.0}
    names = list(weights)[:num_envs]
    counts = dict.fromkeys(weights, 1)
    while len(names) < num_envs:
        names.append(neediest := max(weights, key=lambda name: weights[name] / (counts[name] + 0.5)))
        counts[neediest] += 1
    return names


def check_not_replaced(key: str, change: Task, tasks: Tasks, advice: str) -> None:
    """Refuse a change of the env that one of `data.tasks` would undo."""
    for name, task in tasks.items():
        replaced = [field for field in ("env", "wrappers") if None not in (vars(change)[field], vars(task)[field])]
        replaced += [f"env_kwargs.{entry}" for entry in change.env_kwargs or () if entry in (task.env_kwargs or ())]
        if replaced:
            raise BadInput(f"{key}.{replaced[0]} would be replaced by that of data.tasks.{name}. {advice}")


def check_can_be_mixed(name: str, env: GymEnv, first_name: str, first: GymEnv) -> None:
    """Refuse a task's env if it cannot be stepped beside the first task's, or if one policy could not serve both."""
    if not isinstance(env, gym.Env):
        raise BadInput(
            f"data.tasks.{name} gives a batch of envs, and tasks can share only single envs. Use its Gymnasium form, "
            "with data.vectorization sync or async. evaluation.tasks takes batches too."
        )
    for kind, root in (("observation", "obs"), ("action", "action")):
        ours, theirs = (Layout(getattr(spec_of(each), kind), root).leaves for each in (env, first))
        if difference := next(differences(ours, theirs, f"data.tasks.{first_name}"), None):
            raise BadInput(f"The tasks' spaces differ. In data.tasks.{name}, the {kind} {difference}")
    if stateful := Watch(env).needed():
        raise BadInput(
            f"data.tasks cannot have the wrapper {stateful[0]}: each task would give it another state, and a policy is "
            "saved with only one. To normalise observations, use model.normalize_observations."
        )
