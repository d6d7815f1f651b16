"""Running compiled and eager code from the same state, and telling whether they agree within rounding."""

import random
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lit_ppo.runs import internals
from lit_ppo.support.trees import tensors_in, tensors_like
from lit_ppo.support.user_state import packed_attributes, restore_attributes
from lit_ppo.types import Tensors

if TYPE_CHECKING:
    from lit_ppo.module import PPO

TOLERANCE = 1e-3  # of a result
CHANGE_TOLERANCE = 0.02  # of what steps of Adam change, since it magnifies the rounding of a small gradient
OUTLIERS = 0.01  # the share of results that may differ, as where rounding tips the choice between two actions
MIXED_PRECISION = 20  # multiplies all three


class Snapshot:
    """The values of some tensors, and the states of the random number generators."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self.values = {tensor: tensor.detach().clone() for tensor in tensors}
        self._device = device
        self._python_random = random.getstate()
        self._numpy_random = np.random.get_state()
        self._torch_random = torch.get_rng_state()
        self._gpu_random = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, value in self.values.items():
            tensor.copy_(value)
        random.setstate(self._python_random)
        np.random.set_state(self._numpy_random)
        torch.set_rng_state(self._torch_random)
        if self._gpu_random is not None:
            torch.cuda.set_rng_state(self._gpu_random, self._device)

    def has_changed(self, tensor: Tensor) -> bool:
        return tensor not in self.values or not torch.allclose(tensor, self.values[tensor], 0, 0, equal_nan=True)

    def agrees(self, other: "Snapshot", before: "Snapshot") -> bool:
        """Return whether the same has happened in both since `before`. A graph draws from Python only once a call."""
        if self._python_random != other._python_random or repr(self._numpy_random) != repr(other._numpy_random):
            return False
        for tensor, expected in other.values.items():
            ours, theirs = self.values.get(tensor, tensor).double(), expected.double()
            change = theirs - before.values.get(tensor, torch.zeros(())).double()
            rounding = 1e-6 * (theirs.norm() + theirs.numel() ** 0.5)
            if (ours - theirs).norm() > CHANGE_TOLERANCE * _coarseness(tensor) * change.norm() + rounding:
                return False
        return True


class TrainingSnapshot(Snapshot):
    """All that gradient steps change, so that they can be undone."""

    def __init__(self, model: "PPO") -> None:
        self.model = model
        super().__init__([*model.parameters(), *model.buffers(), *self._optimizer_state()], model.device)
        self._steps = list(model.epoch_log.steps)
        self._rates = list(model.optimization.rates.used)
        self._schedules = {schedule: packed_attributes(schedule) for schedule in model.schedules.observers["step"]}
        self._attributes = {name: value for name, value in vars(model).items() if name not in model.schedules.entries}
        self._global_step = model.trainer.global_step
        self._batch_index = model.trainer.fit_loop.batch_idx

    def restore(self) -> None:
        model, trainer = self.model, self.model.trainer
        for tensor in self._optimizer_state():
            tensor.zero_()  # which is how Adam starts, if it has made its state since
        super().restore()
        model.epoch_log.steps[:] = self._steps
        model.optimization.rates.used[:] = self._rates
        for schedule, attributes in self._schedules.items():
            for name in packed_attributes(schedule).keys() - attributes.keys():
                delattr(schedule, name)
            restore_attributes(schedule, attributes, model.device)
        model.schedules.apply_values()
        internals.count_steps(trainer, self._global_step - trainer.global_step)
        internals.count_batches(trainer, self._batch_index - trainer.fit_loop.batch_idx)

    def attributes_set_since(self, before: "TrainingSnapshot") -> list[str]:
        return [name for name, value in self._attributes.items() if before._attributes.get(name, ...) is not value]

    def first_terms(self, before: "TrainingSnapshot") -> Tensors:
        """Return the terms of the first step since `before`."""
        return {name: values.flatten()[0] for name, values in self._steps[len(before._steps)].terms.items()}

    def _optimizer_state(self) -> list[Tensor]:
        return tensors_in([[*optimizer.state.values()] for optimizer in self.model.trainer.optimizers])


def are_close(ours: object, theirs: object) -> bool:
    """Compare two trees of tensors."""
    for part, expected in zip(tensors_like(theirs, ours), tensors_in(theirs), strict=True):
        tolerance = TOLERANCE * _coarseness(part)
        differs = ~torch.isclose(part.double(), expected.double(), tolerance, tolerance, equal_nan=True)
        if differs.sum() > OUTLIERS * _coarseness(part) * differs.numel():
            return False
    return True


def _coarseness(tensor: Tensor) -> float:
    return MIXED_PRECISION if torch.is_autocast_enabled(tensor.device.type) else 1
