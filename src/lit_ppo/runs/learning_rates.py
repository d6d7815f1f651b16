"""The parameter groups' learning rates: annealing them, stepping their schedulers, and logging and saving them."""

from statistics import fmean
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_ppo.algorithms.rates import ScaledRate, base_of, with_plain_rates
from lit_ppo.support.errors import BadInput
from lit_ppo.types import Row


class LearningRates:
    """Sets the rates of all optimisers' groups.

    Each parameter group trains at its own rate times `model.learning_rate / reference`. The reference is the value that
    `model.learning_rate` had when the optimisers were made. So annealing and schedules scale the rates that a user gave
    the groups, rather than overwrite them.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.monitors: dict[Any, tuple[str, bool]] = {}  # by scheduler: its metric, and whether that must exist
        self.saved_reference: float | None = None

    def take_monitors(self, made: Any) -> Any:
        """Remove and keep the schedulers' `monitor` entries, which Lightning ignores under manual optimisation."""
        if isinstance(made, list | tuple):
            return type(made)(map(self.take_monitors, made))
        if not isinstance(made, dict):
            return made
        made = {key: self.take_monitors(value) for key, value in made.items() if key != "reduce_on_plateau"}
        if monitor := made.pop("monitor", None):
            self.monitors[made.get("scheduler", made.get("lr_scheduler"))] = (monitor, made.pop("strict", True))
        return made

    def start(self) -> None:
        self.reference = base_of(self.model.learning_rate) if self.saved_reference is None else self.saved_reference
        self.trainer, self.saved_reference = self.model.trainer, None
        self._used: list[list[float]] = []  # the groups' rates at each step of this epoch

    def scale(self) -> None:
        """Set each group's learning rate from its base rate and the current `model.learning_rate`."""
        now = float(self.model.learning_rate)
        for group in self.groups():
            base = base_of(group["lr"])
            group["lr"] = ScaledRate.of(now * (base / self.reference) if self.reference else base + now, base)

    def record(self) -> None:
        self._used.append([group["lr"] for group in self.groups()])

    def step_schedulers(self, interval: str, count: int) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if config.interval != interval or count % config.frequency:
                continue
            monitor, is_strict = self.monitors.get(config.scheduler, (None, True))
            logged = self.trainer.callback_metrics | self.model.epoch_log.row
            value = None if monitor is None else logged.get(monitor, ...)
            if (value is ... and is_strict) or (monitor is None and isinstance(config.scheduler, ReduceLROnPlateau)):
                raise BadInput(f"{type(config.scheduler).__name__} needs a monitor that is logged, not {monitor!r}.")
            if monitor is None or value not in (None, ...):
                for group in config.scheduler.optimizer.param_groups:
                    group["lr"] = base_of(group["lr"])
                self.model.lr_scheduler_step(config.scheduler, value)

    def means(self) -> Row:
        """Return the first group's mean learning rate in this epoch, and each group's if they differ."""
        groups = self.groups()
        used, self._used = self._used or [[group["lr"] for group in groups]], []
        means = [fmean(rates) for rates in zip(*used, strict=False)]
        each = {
            f"ppo/learning_rate/{own.get('name', index)}": mean
            for index, (own, mean) in enumerate(zip(groups, means, strict=False))
        }
        return {"ppo/learning_rate": means[0], **(each if len(set(means)) > 1 else {})}

    def save(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update({key: with_plain_rates(entry) for key, entry in checkpoint.items() if key != "data"})
        if checkpoint.get("optimizer_states"):
            checkpoint["reference_rate"] = self.reference

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
