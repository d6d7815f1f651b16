"""What `tune` searches: for each key, a list of choices or a range."""

import math
from collections.abc import Container, Iterator
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from lit_ppo.support.errors import BadInput, number, positive, suggestion
from lit_ppo.tools.experiments.grid import Variant, as_option, check_distinct

Distribution = CategoricalDistribution | FloatDistribution | IntDistribution
Space = dict[str, Distribution]

DEFAULT_SPACE = {
    "model.learning_rate": {"low": 2e-4, "high": 4e-3, "log": True},
    "model.entropy_coef": {"low": 1e-3, "high": 0.05, "log": True},
    "model.clip_range": {"low": 0.1, "high": 0.3},
    "data.gamma": [0.9, 0.95, 0.98, 0.99, 0.995],
    "data.gae_lambda": {"low": 0.8, "high": 0.98},
    "data.passes": {"low": 4, "high": 15},
    "data.num_minibatches": [2, 4, 8, 16],
}
RANGE_KEYS = ("low", "high", "log", "step")


def read_space(tree: dict[str, Any], text_keys: Container[str], float_keys: Container[str]) -> Space:
    """Read a space whose keys are dotted or nested. A range with int ends is of ints, unless its key takes floats."""
    entries = list(_entries(tree))
    check_distinct("The space", (key for key, _ in entries))
    if not entries:
        raise BadInput("The space has no key to search.")
    return {
        key: _choices(key, entry, key in text_keys)
        if isinstance(entry, list)
        else _range(key, entry, key in float_keys)
        for key, entry in entries
    }


def extremes(space: Space) -> list[Variant]:
    """Return a few variants that between them hold every choice, and both ends of every range."""
    values = {key: _ends(distribution) for key, distribution in space.items()}
    indices = range(max(map(len, values.values())))
    return [{key: ends[min(index, len(ends) - 1)] for key, ends in values.items()} for index in indices]


def describe_space(space: Space) -> str:
    """Return a line for each key, which also shows whether a range was taken for whole numbers."""
    return "\n".join(f"  {key}: {_describe(distribution)}" for key, distribution in space.items())


def _describe(distribution: Distribution) -> str:
    if isinstance(distribution, CategoricalDistribution):
        return ", ".join(_ends(distribution))
    kind = "whole numbers " if isinstance(distribution, IntDistribution) else ""
    return f"{kind}{distribution.low:g} to {distribution.high:g}"


def _entries(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, node in tree.items():
        key = f"{prefix}{name}"
        if isinstance(node, dict) and node and all(isinstance(child, dict | list) for child in node.values()):
            yield from _entries(node, f"{key}.")
        else:
            yield key, node


def _choices(key: str, values: list[Any], is_text: bool) -> CategoricalDistribution:
    if not values:
        raise BadInput(f"{key} has an empty list of choices.")
    check_distinct(key, choices := [as_option(value, is_text) for value in values])  # Optuna cannot store a list
    return CategoricalDistribution(choices)


def _range(key: str, entry: Any, is_float: bool) -> Distribution:
    if not isinstance(entry, dict) or not {"low", "high"} <= entry.keys():
        raise BadInput(f"{key} takes a list of choices, or a range such as {{low: 0.1, high: 0.4}}, not {entry!r}.")
    for name in entry.keys() - set(RANGE_KEYS):
        raise BadInput(f"{key}: a range has no {name!r}.{suggestion(str(name), RANGE_KEYS)}")
    low, high = (number(f"{key}.{end}", entry[end], -math.inf) for end in ("low", "high"))
    log = entry.get("log", False)
    step = entry.get("step")
    if low >= high:
        raise BadInput(f"{key} has an empty range: low ({low:g}) must be below high ({high:g}).")
    if not isinstance(log, bool):
        raise BadInput(f"{key}.log must be true or false, not {log!r}.")
    if log and (low <= 0 or step is not None):
        raise BadInput(f"{key} is on a log scale, so it needs a low above 0, and takes no step.")
    if step is not None and positive(f"{key}.step", step) > high - low:
        raise BadInput(f"{key}.step ({step:g}) is wider than its range.")
    if is_float or any(isinstance(value, float) for value in entry.values()):
        return FloatDistribution(low, high, log=log, step=step)
    if high - low == 1 and step is None:  # a plug-in's or an env's argument has no type that would tell
        raise BadInput(
            f"{key} would only ever be {low:g} or {high:g}. For that, write [{low:g}, {high:g}]. "
            f"For the numbers between, write low: {low}."
        )
    return IntDistribution(entry["low"], entry["high"], log=log, step=step or 1)


def _ends(distribution: Distribution) -> list[str]:
    if isinstance(distribution, CategoricalDistribution):
        return [str(choice) for choice in distribution.choices]
    return [str(distribution.low), str(distribution.high)]
