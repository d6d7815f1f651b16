"""The parameter groups' learning rates: annealing them, stepping their schedulers, and logging and saving them."""

from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_ppo.algorithms.schedules import RATE, ScaledRate, base_of
from lit_ppo.support.errors import BadInput
from lit_ppo.types import Row

if TYPE_CHECKING:
    from lit_ppo.module import PPO

Monitors = dict[object, tuple[str, bool]]  # by scheduler: its metric, and whether that must exist


def take_monitors(made: Any, monitors: Monitors) -> Any:
    """Move the `monitor` entries out of what `configure_optimizers` made: under manual optimisation they do nothing."""
    if isinstance(made, list | tuple):
        return type(made)(take_monitors(part, monitors) for part in made)
    if not isinstance(made, dict):
        return made
    made = {key: take_monitors(value, monitors) for key, value in made.items() if key != "reduce_on_plateau"}
    if monitor := made.pop("monitor", None):
        monitors[made.get("scheduler", made.get("lr_scheduler"))] = (monitor, made.pop("strict", True))
    return made


def with_plain_rates(tree: Any, key: object = None) -> Any:
    """Turn rates into floats for a checkpoint. A parameter group gets its base, since a resume anneals it again."""
    if type(tree) is dict:
        return {name: with_plain_rates(node, name) for name, node in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map(with_plain_rates, tree))
    if isinstance(tree, ScaledRate):
        return tree.base if key == "lr" else float(tree)
    return tree


class LearningRates:
    """Sets the rates of all optimisers' groups during one fit.

    Each parameter group trains at its own rate times `model.learning_rate / reference`. So annealing and schedules
    scale the rates that a user gave the groups, rather than overwrite them.

    Args:
        reference: The value that `model.learning_rate` had when the optimisers were made.
    """

    def __init__(self, model: "PPO", reference: float, monitors: Monitors) -> None:
        self.model = model
        self.trainer = model.trainer
        self.schedules = model.schedules
        self.reference = reference
        self.monitors = monitors
        self.used: list[list[float]] = []  # the groups' rates at each step of this epoch

    def scale(self) -> None:
        """Set each group's learning rate from its base rate and the current `model.learning_rate`."""
        now = float(self.model.learning_rate)
        for group in self.groups():
            base = base_of(group["lr"])
            group["lr"] = ScaledRate.of(now * (base / self.reference) if self.reference else base + now, base)

    def refresh(self) -> None:
        rate = self.model.learning_rate
        if rate != self.schedules.values.get(RATE, rate):  # a callback has set it in mid-epoch
            self.schedules.apply_values()
        self.scale()

    def before_step(self, steps: int = 1) -> None:
        self.refresh()
        self.used += [[group["lr"] for group in self.groups()]] * steps

    def after_step(self) -> None:
        self._step_schedulers("step", self.trainer.global_step // len(self.trainer.optimizers))

    def after_epoch(self) -> None:
        self._step_schedulers("epoch", self.trainer.current_epoch + 1)

    def means(self) -> Row:
        """Return the first group's mean learning rate in this epoch, and each group's if they differ."""
        groups = self.groups()
        used = self.used or [[group["lr"] for group in groups]]
        self.used = []
        means = [fmean(rates) for rates in zip(*used, strict=False)]
        row: Row = {"ppo/learning_rate": means[0]}
        if len(set(means)) > 1:
            for index, (group, mean) in enumerate(zip(groups, means, strict=False)):
                row[f"ppo/learning_rate/{group.get('name', index)}"] = mean
        return row

    def _step_schedulers(self, interval: str, count: int) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if config.interval != interval or count % config.frequency:
                continue
            monitor, is_strict = self.monitors.get(
                config.scheduler, ("", isinstance(config.scheduler, ReduceLROnPlateau))
            )
            logged = {**self.trainer.callback_metrics, **self.model.epoch_log.row}
            if is_strict and monitor not in logged:
                raise BadInput(
                    f"{type(config.scheduler).__name__} needs a monitor that is logged, not {monitor or None!r}."
                )
            if not monitor or logged.get(monitor) is not None:
                for group in config.scheduler.optimizer.param_groups:
                    group["lr"] = base_of(group["lr"])
                self.model.lr_scheduler_step(config.scheduler, logged.get(monitor))

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
