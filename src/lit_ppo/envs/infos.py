"""Reading what an env returns: its results, the entries of its info, and the numbers that a simulator logs."""

import math
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Number, Real
from typing import Any, SupportsFloat

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.arrays import Array, Convert, as_array, does_not_fit, has_many_levels
from lit_ppo.envs.spaces.layout import Layout
from lit_ppo.support.errors import BadInput, choice

Info = Mapping[str, Any]
Options = dict[str, Any]  # of a reset
# What `reset` and `step` return, from one env or from a batch. The observation comes first.
ResetResult = tuple[Any, dict[str, Any]]
StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
BatchStepResult = tuple[Any, Any, Any, Any, dict[str, Any]]

SUM_REDUCTIONS = ("sum", "total")  # an episode that never gives the entry has no sum, and a total of 0
COST = "cost"  # also the key of the third of six values from a step, as in Safety-Gymnasium
DEFAULT_INFO_KEYS = {COST: "total"}  # the keys that are recorded without being asked for, each with its one reduction
# For each of them, the entry that says that its value was not one number. That is an error only if it was asked for.
UNREADABLE = {key: f"lit_ppo/bad_{key}" for key in DEFAULT_INFO_KEYS}
SUCCESS = "success"
LAST_INFO = "lit_ppo/last_info"  # where `Adapter` puts an episode's last info, inside a tuple so that it is not stacked
UNDER_WAY = "lit_ppo/under_way"  # in a reset's info, the envs whose episodes could not be started anew
OTHER_INFO_KEYS = "lit_ppo/other_keys"  # in an episode's last info: the keys of entries that were not passed on
FOR_ALL_ENVS = ("log", "final_obs", "final_observation")  # entries that are no part of one episode's last info
SEVERAL_AGENTS = (
    "If it is for several agents, write the env as a PettingZoo ParallelEnv. For one policy that controls them all, "
    "give a single number."
)
DARK_IMAGES = 64  # in a row, from the start. Fewer may be a scene that fades in
SMALLEST_SIDE = 3  # of an image

Sums = dict[str, tuple[float, int]]  # by name, the sum over the steps or episodes that gave a value, and their number


def infos_of(info: Info, envs: Array, size: int) -> list[Info]:
    """Return `info_of` for each of `envs`, an array of indices. A device's tensors are copied to the host just once."""
    if LAST_INFO in info:
        return [info[LAST_INFO][index][0] for index in envs.tolist()]
    rows = _rows_of({key: info[key] for key in info if str(key).removeprefix("_") not in FOR_ALL_ENVS}, envs, size)
    return [info_of(rows, row) if rows else {} for row in range(len(envs))]


def _rows_of(values: Any, envs: Array, size: int) -> Any:
    if isinstance(values, dict):
        return {key: _rows_of(part, envs, size) for key, part in values.items()}
    if not (isinstance(values, np.ndarray | Tensor) and values.shape[:1] == (size,)):
        return None if getattr(values, "ndim", 0) else values  # such an array belongs to no one env
    if isinstance(values, np.ndarray):
        return values[envs.tolist()]
    return values.detach()[envs if getattr(envs, "device", None) == values.device else envs.tolist()].cpu()


def info_of(info: Info, index: int) -> Info:
    """Return one env's part of a vector env's info, where the mask `_key` says which envs gave `key`."""
    row: dict[str, Any] = {}
    for key, values in info.items():
        is_mask = str(key).startswith("_") and str(key)[1:] in info
        if is_mask or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        if isinstance(values, dict):
            row[key] = info_of(values, index)
        else:
            row[key] = values[index] if isinstance(values, np.ndarray | Tensor) and values.ndim else values
    return row


def check_info_keys(keys: Iterable[str] | None) -> dict[str, str]:
    """Return how each entry is reduced over an episode, from a list of keys or from such a mapping."""
    keys = [keys] if isinstance(keys, str) else keys or ()
    reductions = dict(keys) if isinstance(keys, Mapping) else dict.fromkeys(keys, "last")
    for key, reduction in reductions.items():
        if not isinstance(key, str) or key in ("return", "length", "action_mask"):
            raise BadInput(f"data.info_keys cannot hold {key!r}: keys are text, and not return, length or action_mask.")
        reductions[key] = choice(f"data.info_keys.{key}", reduction or "last", ("last", "mean", *SUM_REDUCTIONS))
    return {key: DEFAULT_INFO_KEYS.get(key, reduction) for key, reduction in reductions.items()}


def with_default_info_keys(keys: Mapping[str, str]) -> dict[str, str]:
    """Return all that an env passes on of its infos if it is asked for these keys, and how each is reduced."""
    return {**keys, **DEFAULT_INFO_KEYS, **dict.fromkeys(UNREADABLE.values(), "sum")}


def as_info(info: Any) -> Info:
    """Return an env's info as a mapping. None stands for an empty one."""
    if type(info) is dict or isinstance(info, Mapping):
        return info
    if info is None or (isinstance(info, list | tuple) and not any(info)):
        return {}
    raise BadInput(f"data.env: info must be a dict, not a {type(info).__name__}.")


def numbers_in(info: Info, keys: Iterable[str], whose: int | str) -> dict[str, Any]:
    numbers = {}
    for key in keys:
        if (value := info.get(key)) is not None:
            try:
                numbers[key] = one_number(value, key, whose)
            except BadInput:
                if key not in UNREADABLE:
                    raise
                numbers[UNREADABLE[key]] = 1.0
    return numbers


def one_number(value: Any, name: str, whose: int | str) -> float:
    """Return the value as a float, or refuse it. `whose` is an env's index, or an agent's name."""
    try:
        return float(value if isinstance(value, (float, int)) else as_array(value).item())
    except (TypeError, ValueError, OverflowError) as error:
        source = f"env {whose}" if isinstance(whose, int) else f"the agent {whose!r}"
        has_parts = isinstance(value, Mapping | list | tuple) or getattr(value, "ndim", 0) > 0
        is_by_agent = has_parts and isinstance(whose, int) and (name == "reward" or name.endswith(" flag"))
        hint = f" {SEVERAL_AGENTS}" if is_by_agent else ""
        raise BadInput(
            f"data.env: {source} gave the {name} {reprlib.repr(value)}, which is not one number.{hint}"
        ) from error


def one_flag(value: Any, name: str, whose: int | str) -> bool:
    """Return `terminated` or `truncated` as a bool. Python's own `bool` would take [False] for true."""
    return value if type(value) is bool else value is not None and one_number(value, name, whose) != 0


def keys_in(last_info: Info) -> set[str]:
    """Return the keys under which the env gave something in an episode's last info."""
    keys = {str(key) for key, value in last_info.items() if value is not None}
    return {key for key in keys.union(last_info.get(OTHER_INFO_KEYS, ())) if not key.startswith("lit_ppo/")}


def success_of(info: Info) -> float | None:
    """Read `is_success` or `success`. These are logged by default, so a value that is not a number is ignored."""
    for key in ("is_success", SUCCESS):
        value = info.get(key)
        if isinstance(value, np.ndarray | np.generic | Tensor) and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, int | float) and math.isfinite(value):
            return float(value)
    return None


def observation_and_info(result: Any) -> tuple[Any, Info]:
    """Return a reset's result as an observation and an info."""
    if not (isinstance(result, tuple | list) and len(result) == 2) or isinstance(result[1], Number):
        raise BadInput("data.env: reset must return (observation, info).")
    return result[0], as_info(result[1])


def five_values(result: Any) -> tuple:
    """Return a step's result as five values. The cost of a six-value result moves into the info."""
    if type(result) is tuple and len(result) == 5 and type(result[4]) is dict:
        return result
    if not (is_sequence := isinstance(result, tuple | list)) or len(result) not in (5, 6):
        given = f"{len(result)} values" if is_sequence else reprlib.repr(result)
        raise BadInput(f"data.env: step must return (observation, reward, terminated, truncated, info), not {given}.")
    obs, reward, *cost, terminated, truncated, info = result
    return obs, reward, terminated, truncated, {**as_info(info), **({COST: cost[0]} if cost else {})}


class EnvLogs:
    """Keeps each step's mean of each entry. Tensors stay on their device until `sums`."""

    def __init__(self) -> None:
        self._steps: dict[tuple[str, torch.device | None], list] = defaultdict(list)  # by name and device

    def add(self, log: Any, envs: Array | None = None, prefix: str = "") -> None:
        """Add a mapping's numbers, arrays and tensors, or only their rows for some `envs`. The rest is ignored."""
        for key, value in log.items() if isinstance(log, Mapping) else ():
            if str(key).startswith("_") and key[1:] in log:  # Gymnasium's mask of the envs that gave an entry
                continue
            name = prefix + str(key).strip("/")
            rows = log.get(f"_{key}") if envs is None else envs
            if isinstance(value, Tensor | np.ndarray) and rows is not None and value.ndim:
                value = value[rows]
            if isinstance(value, Tensor) and value.numel():
                self._steps[name, value.device].append(value.detach().float().nan_to_num(*[math.nan] * 3).nanmean())
            elif isinstance(value, np.ndarray | np.generic) and value.size and value.dtype.kind in "biuf":
                finite = np.asarray(value)[np.isfinite(value)]
                self._steps[name, None].append(float(finite.mean()) if finite.size else math.nan)
            elif isinstance(value, Real):
                self._steps[name, None].append(float(value))
            else:
                self.add(value, envs, f"{name}/")

    def clear(self) -> None:
        self._steps.clear()

    def sums(self) -> Sums:
        finite: dict[str, list[float]] = defaultdict(list)
        for (name, device), means in self._steps.items():
            finite[name] += filter(math.isfinite, means if device is None else torch.stack(means).tolist())
        return {name: (math.fsum(means), len(means)) for name, means in finite.items() if means}


def mean_logs(ranks: Iterable[Sums]) -> dict[str, float]:
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for sums in ranks:
        for name, pair in sums.items():
            totals[name] += pair
    return {f"env/{name}": float(total / count) for name, (total, count) in totals.items()}


class FractionCheck:
    """An image that was resized to floats loses nothing. One that was scaled to [0, 1] does, as may other entries."""

    def __init__(self, layout: Layout, is_on: bool) -> None:
        self._layout = layout
        # For each entry that is still in doubt, how many of its values have had fractions.
        self._doubts = {name: 0 for name, leaf in layout.leaves.items() if is_on and has_many_levels(leaf)}

    def check(self, obs: Any, convert: Convert = as_array) -> None:
        """Check an observation or a batch of them, as the env gave it."""
        for name in [*self._doubts]:
            leaf = self._layout.leaves[name]
            given = convert(self._layout.entry(obs, name), None)
            if given.dtype is leaf.dtype or "float" not in str(given.dtype):
                continue
            is_image = sum(side >= SMALLEST_SIDE for side in leaf.shape or ()) >= 2 and leaf.dtype == "uint8"
            if is_image and given.max() > 1:
                del self._doubts[name]
            elif len(fractions := given[given % 1 > 0]):
                self._doubts[name] += 1
                if not is_image:
                    raise does_not_fit(name, fractions[0], leaf)
                if self._doubts[name] >= DARK_IMAGES:
                    raise BadInput(
                        f"the image {name!r} holds fractions from 0 to 1, which its space's dtype uint8 would turn "
                        "into 0. Multiply it by 255, or declare it as Box(0, 1) of float32 in observation_space."
                    )
