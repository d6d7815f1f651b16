"""From the terms of each gradient step to one row of metrics an epoch."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lit_ppo.distributed import gather, stack_ranks
from lit_ppo.errors import TrainingError

Row = dict[str, float | None]  # None is a column with no value this epoch


class Means(Metric):
    """Several means at once, so that the ranks meet once for all of them."""

    full_state_update = False
    sums: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(size, 2), dist_reduce_fx="sum")

    def update(self, series: list[Tensor]) -> None:
        self.sums += torch.stack([torch.stack([values.sum(), values.new_tensor(len(values))]) for values in series])

    def compute(self) -> Tensor:
        return self.sums[:, 0] / self.sums[:, 1]


class EpochLog:
    """Holds an epoch's terms on their device. `self.log` at each step would cost more than the step."""

    def __init__(self) -> None:
        self._records: list[tuple[str, Tensor]] = []

    def record(self, terms: Mapping[str, Tensor]) -> None:
        """Note scalar terms; each becomes a column. Every rank must record the same names."""
        self._records.extend((name, value.detach()) for name, value in terms.items())

    def clear(self) -> None:
        self._records.clear()

    def recent_mean(self, name: str, steps: int) -> float:
        """Over the last `steps` gradient steps of all ranks."""
        return stack_ranks(torch.stack(self._series()[name][-steps:])).mean().item()

    def means(self, model: nn.Module, epoch: int) -> dict[str, float]:
        """Each term's mean over the epoch and the ranks. Raises on every rank if a term or a weight is not finite."""
        series = {name: torch.stack(values).float() for name, values in self._series().items()}
        metric = Means(len(series)).to(next(model.parameters()).device)
        metric.update(list(series.values()))
        means = dict(zip(series, metric.compute().reshape(-1).tolist(), strict=True))
        if not all(map(math.isfinite, means.values())):
            raise TrainingError(f"{self._first_fault(means)} in epoch {epoch}. That epoch was not saved.")
        if not torch.stack([weight.isfinite().all() for weight in model.parameters()]).all():
            raise TrainingError(f"The weights became NaN or inf in epoch {epoch}. That epoch was not saved.")
        return means

    def check_finite(self, model: nn.Module, epoch: int) -> None:
        self.means(model, epoch)

    def _series(self) -> dict[str, list[Tensor]]:
        series = defaultdict(list)
        for name, value in self._records:
            series[name].append(value)
        return series

    def _first_fault(self, means: dict[str, float]) -> str:
        """One NaN spreads to every term through the weights, so only the earliest names the cause."""
        faults = ((index, name, value.item()) for index, (name, value) in enumerate(self._records))
        by_rank = gather(next((fault for fault in faults if not math.isfinite(fault[2])), None))
        found = [(*fault, rank) for rank, fault in enumerate(by_rank) if fault is not None]
        if not found:
            return f"{next(name for name, mean in means.items() if not math.isfinite(mean))} overflowed"
        _, name, value, rank = min(found, key=lambda fault: fault[0])
        return f"{name} became {'NaN' if math.isnan(value) else value}" + (f" on rank {rank}" * (len(by_rank) > 1))


def publish(trainer: Trainer, row: Row) -> None:
    """Send an epoch's row, with whatever went through `self.log`, to the loggers and to callbacks that monitor."""
    monitored = trainer.callback_metrics
    row = row | {name: value.item() for name, value in monitored.items() if name not in row}
    values = {name: value for name, value in row.items() if value is not None}
    monitored.update({name: torch.tensor(float(value)) for name, value in values.items()})
    for logger in trainer.loggers:
        logger.log_metrics(values, step=int(values["env_steps"]))
