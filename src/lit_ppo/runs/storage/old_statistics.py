"""Formats 1 and 2 kept plain means and variances, with fixed floors. Their runs go on with those."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lit_ppo.support.imports import with_current_paths
from lit_ppo.support.moments import Moments
from lit_ppo.support.packing import pack, unpack
from lit_ppo.support.running_moments import RunningMoments

FLOOR = 1e-4  # of a standard deviation, for all but these:
VALUE_FLOOR = 0.1
SIGNAL_FLOOR = 1e-6
BONUS_FLOOR = 1e-8
STATE = "._extra_state"


def migrate_statistics(checkpoint: dict[str, Any]) -> None:
    """Change the checkpoint in place, with the past policies and the plug-ins' counters that it holds."""
    for node in list(_dicts_in(checkpoint)):
        for prefix in [key.removesuffix("value_normalizer.std") for key in node if _ends(key, "value_normalizer.std")]:
            _migrate_policy(node, prefix)
        if node.keys() >= {"table", "planes", "moments", "seen"}:
            _migrate_counter(node)
        if node.keys() >= {"task", "replay", "largest"}:
            node.update(peaks=_plain((0, 0, 0), FLOOR), has_seen_positive=True, row_length=node.get("row_length", 1))
        for packed in node.values():
            if isinstance(packed, list) and packed[:1] == ["unchecked"]:
                packed = packed[2]
            if isinstance(packed, list) and packed[:2] == ["object", "VisitCounter"]:
                _migrate_counter(counter := unpack(packed[2]))
                packed[2] = pack(counter)
    state = checkpoint["state_dict"]
    for key in [key for key in state if re.fullmatch(rf"ewma\.averages\.\d+\.\w*advantages{STATE}", key)]:
        state[key] = _plain(state[key], FLOOR)
    for attributes in _rnd_attributes(checkpoint):
        for name in attributes.keys() & {"inputs", "returns"}:
            fields = unpack(attributes[name][2][2])  # inside "unchecked" and "fields"
            floor = FLOOR if name == "inputs" else BONUS_FLOOR
            statistics = _plain((fields["count"], fields["mean"], fields["variance"]), floor)
            attributes[name] = ["object", RunningMoments.__name__, pack(statistics)]


def _migrate_policy(state: dict[str, Any], prefix: str) -> None:
    state[f"{prefix}inputs{STATE}"] = torch.zeros(0, dtype=torch.float64)  # images go by their bounds
    for key in state:
        if re.fullmatch(rf"{re.escape(prefix)}inputs\.parts\.\d+\.normalizer{STATE}", key):
            state[key] = _plain(state[key], FLOOR)
        elif found := re.fullmatch(rf"{re.escape(prefix)}([^.]+)_normalizer{STATE}", key):
            floor = {"value": VALUE_FLOOR, "reward": FLOOR}.get(found[1], SIGNAL_FLOOR)
            state[key] = torch.stack([_plain(state[key], floor), RunningMoments().state_dict()])


def _migrate_counter(state: dict[str, Any]) -> None:
    state["statistics"] = _plain(state.pop("moments"), BONUS_FLOOR)


def _rnd_attributes(checkpoint: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the saved attributes of each built-in RND. A user's copy of it has its own class of statistics."""
    signals = checkpoint.get("hyper_parameters", {}).get("signals") or {}
    for name, choice in signals.items():
        path = (choice.get("class_path") if isinstance(choice, dict) else choice) or name
        if path in ("rnd", with_current_paths("lit_ppo.extensions.rnd.RND")):
            for parts in checkpoint.get("data", {}).get("ranks") or ():
                yield from (part["attributes"] for key, part in parts.items() if f".signal_{name}." in key)


def _plain(moments: Iterable[Tensor | float], floor: float) -> Tensor:
    count, mean, variance = (torch.as_tensor(part, dtype=torch.float64).cpu() for part in moments)
    statistics = RunningMoments(mean.shape)
    statistics.moments = Moments(torch.stack([count.expand_as(mean), mean, variance.sqrt()]))
    statistics.fixed_floor = floor
    return statistics.state_dict()


def _dicts_in(node: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ():
        yield from _dicts_in(child)


def _ends(key: Any, suffix: str) -> bool:
    return isinstance(key, str) and (key == suffix or key.endswith(f".{suffix}"))
