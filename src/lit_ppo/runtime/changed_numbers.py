"""Saving the numbers that change outside any `state_dict`, such as a `model.entropy_coef` that a callback halves."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer

from lit_ppo.core.packing import LIBRARIES
from lit_ppo.core.protocols import Plugin
from lit_ppo.support.serialization import differs

Number = bool | int | float | str | None
# Bookkeeping, which each fit does anew.
NOT_STATE = {"is_finished", "saves_all", "seed", "_is_running", "_saved_ranks", "compiled_act", "compiled_loss"}
NOT_STATE |= {*vars(LightningModule()), *vars(LightningDataModule())}


class ChangedNumbers:
    """Holds the numbers, flags and words of the model, the datamodule and the user's callbacks and layers.

    One is restored if it changed during the run, unless the resume gives it another value to start from.
    """

    def __init__(self, trainer: Trainer, model: Any, data: Any) -> None:
        self._owners = dict(_owners(trainer, model, data))
        entries = model.schedules.entries.values()  # these save their own
        self._scheduled = {(id(owner), entry.attribute) for entry in entries for owner in entry.owners}
        self._at_start = self._numbers()

    def state_dict(self) -> dict[str, tuple[Number, Number]]:
        """Return each changed number's value at the start and now, by its owner and its name."""
        pairs = {key: (self._at_start.get(key), now) for key, now in self._numbers().items()}
        return {key: pair for key, pair in pairs.items() if differs(*pair)}

    def load_state_dict(self, state: dict[str, tuple[Number, Number]]) -> None:
        for key, (at_start, saved) in state.items():
            owner, _, name = key.rpartition(".")
            if owner in self._owners and self._at_start.get(key) in (at_start, saved):
                setattr(self._owners[owner], name, saved)
                self._at_start[key] = at_start

    def drop_unfinished(self) -> None:
        """Do nothing, since these do not depend on episodes."""

    def _numbers(self) -> dict[str, Number]:
        numbers = {}
        for title, owner in self._owners.items():
            for name, value in vars(owner).items():
                value = value.item() if isinstance(value, np.generic) else value
                value = float(value) if isinstance(value, float) else value  # a learning rate is of a subclass
                is_state = name not in NOT_STATE and (id(owner), name) not in self._scheduled
                if is_state and type(value) in get_args(Number):
                    numbers[f"{title}.{name}"] = value
        return numbers


def _owners(trainer: Any, model: Any, data: Any) -> Iterator[tuple[str, object]]:
    yield from {"model": model, "model.sil": model.sil, "data": data}.items()
    if model.ewma is not None:
        yield "model.ewma", model.ewma.config
    for root, module in {"model": model, **data.collector.plugins}.items():
        for name, layer in module.named_modules(prefix=root):
            if _is_users(layer) and not isinstance(layer, Plugin):  # a plug-in saves all of its attributes
                yield name, layer
    seen = Counter[str]()
    for callback in trainer.callbacks:
        if _is_users(callback) and type(callback).state_dict is Callback.state_dict:
            seen[callback.state_key] += 1
            yield f"callback {seen[callback.state_key]} of {callback.state_key}", callback


def _is_users(owner: object) -> bool:
    return type(owner).__module__.partition(".")[0] not in LIBRARIES
