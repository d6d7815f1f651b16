"""Saving what changes outside any `state_dict`, such as a `model.entropy_coef` that a callback halves."""

import dataclasses
import inspect
import io
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer

from lit_ppo.runs.internals import callbacks_of
from lit_ppo.seams import Plugin
from lit_ppo.support.packing import (
    CONTAINERS,
    GENERATORS,
    HANDLES,
    LIBRARIES,
    classes_near,
    first_obstacle,
    pack,
    unpack,
)
from lit_ppo.support.trees import differs
from lit_ppo.support.user_state import cannot_resume

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.module import PPO

# Bookkeeping, which each fit does anew.
NOT_STATE = {"_saves_large", "_is_running", "_saved_ranks", "_envs", "_settings", "received_arguments"}
NOT_STATE |= {*vars(LightningModule()), *vars(LightningDataModule())}
LEAVES = (type(None), bool, int, float, str, bytes, np.generic, np.random.Generator, *GENERATORS)
MAX_DEPTH = 8


class LooseState:
    """The attributes of the model, the datamodule, the layers, and the user's callbacks that have no `state_dict`."""

    def __init__(self, trainer: Trainer, model: "PPO", data: "RolloutDataModule") -> None:
        self.problems: list[str] = []  # what the last `state_dict` left out that a resume would need
        self._owners = (trainer, model, data)

    def start(self) -> None:
        trainer, model, data = self._owners
        self._holders = dict(_holders(trainer, model, data))
        self._weights = {name: (weight, weight.requires_grad) for name, weight in model.named_parameters()}

    def state_dict(self) -> dict[str, Any]:
        changed = {title: holder.changed() for title, holder in self._holders.items()}
        self.problems = [problem for holder in self._holders.values() for problem in holder.problems]
        switched = [name for name, (weight, is_trained) in self._weights.items() if weight.requires_grad != is_trained]
        return {"holders": {title: values for title, values in changed.items() if values}, "switched": switched}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for title in state["holders"].keys() & self._holders.keys():
            self._holders[title].restore(state["holders"][title])
        for name in self._weights.keys() & state["switched"]:
            weight, is_trained = self._weights[name]
            weight.requires_grad_(not is_trained)

    def drop_unfinished(self) -> None:
        """Do nothing, since these do not depend on episodes."""


class Holder:
    """One object's attributes. `borrowed` are the ids of the objects that Lightning saves, such as the layers."""

    def __init__(
        self, owner: object, device: torch.device, borrowed: set[int], left_out: set[str], only: set[str] | None = None
    ) -> None:
        self.owner = owner
        self.device = device
        self._borrowed = borrowed
        self._left_out = left_out | NOT_STATE
        self._only = only
        self.problems: list[str] = []
        self._objects = self._attributes()
        self._at_start = {name: pack(value) for name, value in self._objects.items() if _is_data(value)}

    def changed(self) -> dict[str, Any]:
        """Return the setting that each changed attribute began as, and its value. Note the `problems` too."""
        attributes = self._attributes()
        changed: dict[str, Any] = {}
        made = {}  # in mid-run, and not data
        for name, value in attributes.items():
            at_start = self._at_start.get(name)
            if not _is_data(value):
                if name in self._at_start or value is not self._objects.get(name):
                    made[name] = value
            elif not _is_same(packed := pack(value), at_start):
                if first_obstacle(packed, classes_near([self.owner])) is None:
                    changed[name] = None if isinstance(at_start, list) else at_start, packed
                else:
                    made[name] = value

        flags = [name for name in changed if isinstance(attributes[name], bool)]
        guarded = [name for name, value in made.items() if flags and isinstance(value, HANDLES)]
        lost = [name for name, value in attributes.items() if _is_iterator(value)]
        if changed:  # the data would come back without them, and could contradict what is in their place
            lost += [name for name, value in made.items() if self._has_state(value)]
        if guarded and len(flags) == len(changed):
            changed = {}  # a flag may say that a file is open, so the resume has to open it again
        else:
            lost += guarded
        owner = type(self.owner).__name__
        self.problems = [cannot_resume(f"{owner}.{name}", type(attributes[name]).__name__) for name in lost]
        return changed

    def restore(self, changed: Mapping[str, Any]) -> None:
        for name, (setting, packed) in changed.items():
            now = self._at_start.get(name)
            if isinstance(now, list) or now == setting or _is_same(now, packed):  # or the resume has a new setting
                current = getattr(self.owner, name, None)
                setattr(self.owner, name, unpack(packed, current, self.device, classes_near([self.owner])))
                if _is_same(now, packed):  # an earlier fit of the same objects has left it so
                    self._at_start[name] = setting

    def _has_state(self, value: Any, depth: int = 0) -> bool:
        """Tell an object of its own, such as a copy of the network, from a reference to the Trainer or a batch."""
        if id(value) in self._borrowed:
            return False
        if type(value) in CONTAINERS:
            parts = value.values() if isinstance(value, dict) else value
            return depth < MAX_DEPTH and any(self._has_state(part, depth + 1) for part in parts)
        return hasattr(value, "load_state_dict") or _package_of(type(value)) not in LIBRARIES

    def _attributes(self) -> dict[str, Any]:
        names = vars(self.owner).keys() - self._left_out
        return {name: vars(self.owner)[name] for name in sorted(names if self._only is None else names & self._only)}


def _holders(trainer: Trainer, model: "PPO", data: "RolloutDataModule") -> Iterator[tuple[str, Holder]]:
    callbacks = callbacks_of(trainer)
    saved = (*model.modules(), data, *callbacks, *trainer.optimizers)
    borrowed = set(map(id, saved))

    def holder(owner: object, left_out: set[str] | None = None, only: set[str] | None = None) -> Holder:
        entries = model.schedules.entries.values()  # these save their own
        scheduled = {entry.attribute for entry in entries if id(owner) in map(id, entry.owners)}
        return Holder(owner, model.device, borrowed, scheduled | (left_out or set()), only)

    keys = {
        name
        for cls in type(model).__mro__
        if _package_of(cls) == "lit_ppo"
        for name in inspect.signature(cls).parameters
    }
    yield "model's settings", holder(model, only=keys)
    yield "model", holder(model, left_out=keys)
    yield "model.sil", holder(model.sil)
    yield "data", holder(data)
    for root, module in {"model": model, **data.source_plugins}.items():
        for name, layer in module.named_modules(prefix=root):
            is_ours_to_save = _package_of(type(layer)) not in LIBRARIES - {"torch"}
            if is_ours_to_save and layer is not model and not isinstance(layer, Plugin):  # a plug-in saves its own
                yield f"layer {name}", holder(layer)
    seen = Counter[str]()
    for callback in callbacks:
        if _package_of(type(callback)) not in LIBRARIES and type(callback).state_dict is Callback.state_dict:
            seen[callback.state_key] += 1
            # A list there is mostly a record of what this fit has seen, which Lightning's users expect to start empty.
            records = {name for name, value in vars(callback).items() if isinstance(value, list)}
            yield f"callback {seen[callback.state_key]} of {callback.state_key}", holder(callback, left_out=records)


def _is_data(value: Any, depth: int = 0) -> bool:
    """Tell data from a reference to something else, such as the Trainer, a weight or a file."""
    if isinstance(value, LEAVES) or type(value) is torch.Tensor:
        return True
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if type(value) in CONTAINERS or hasattr(value, "_fields"):
        parts = [*value, *(value.values() if isinstance(value, dict) else ())]
    elif dataclasses.is_dataclass(value) and _package_of(type(value)) not in LIBRARIES:
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return False
    return depth < MAX_DEPTH and all(_is_data(part, depth + 1) for part in parts)


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _is_same(a: Any, b: Any) -> bool:
    """Compare two packed values."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return type(a) is type(b) and a.dtype == b.dtype and torch.equal(a, b)
    return not differs(a, b)


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]
