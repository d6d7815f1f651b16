"""From the terms of each gradient step to one row of metrics an epoch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from statistics import fmean
from typing import Any

import torch
from pytorch_lightning.callbacks import LearningRateMonitor
from torch import Tensor, nn
from torchmetrics import Metric

from lit_ppo.core.protocols import Plugin
from lit_ppo.core.types import AnyBatch, ReplayBatch, Row, SourceBatch, with_suffix
from lit_ppo.networks.policy import Policy
from lit_ppo.support.distributed import gather, stack_ranks
from lit_ppo.support.errors import TrainingError

ACTOR_TERMS = {"loss/policy", "loss/entropy", "ppo/approx_kl", "ppo/clip_fraction"}
CRITIC_TERMS = {"loss/value"}


def by_team(rows: Mapping[str, Mapping[str, float | None]], pools: Mapping[str, Callable] | None = None) -> Row:
    """Put each team's columns under its name, and their mean, or what `pools` gives, under the plain name."""
    pooled: Row = {}
    for name in dict.fromkeys(name for row in rows.values() for name in row):
        values = [value for row in rows.values() if (value := row.get(name)) is not None]
        pooled[name] = (pools or {}).get(name, fmean)(values) if values else None
    return pooled | {
        with_suffix(name, team): value for team, row in rows.items() if team for name, value in row.items()
    }


def plugin_metrics(plugins: Iterable[Plugin], policy: Policy) -> Row:
    """Pool what the plug-ins report over the ranks, and then over the actor-critics that they serve."""
    teams, mine, pools = {own: name for name, own in policy.actor_critics.items()}, [], dict[str, Callable]()
    for plugin in plugins:
        pools |= plugin.reductions
        team = teams.get(getattr(plugin, "policy", None), "")
        mine += [(team, name, None if value is None else float(value)) for name, value in plugin.metrics().items()]
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for team, name, value in (entry for entries in gather(mine) for entry in entries):
        values[team][name] += [] if value is None else [value]
    rows = {
        team: {name: pools.get(name, fmean)(own) if own else None for name, own in columns.items()}
        for team, columns in values.items()
    }
    return by_team(rows, pools)


class Means(Metric):
    """Computes several means with one all-reduce."""

    full_state_update = False
    sums: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(size, 2), dist_reduce_fx="sum")

    def update(self, series: list[list[Tensor]]) -> None:
        sums = torch.stack([torch.stack(values).sum(dtype=torch.float32) for values in series])
        self.sums += torch.stack([sums, sums.new_tensor([len(values) for values in series])], dim=1)

    def compute(self) -> Tensor:
        return self.sums[:, 0] / self.sums[:, 1]


@cache
def _means(size: int, device: torch.device) -> Means:
    """Making one takes longer than using it."""
    return Means(size).to(device)


class EpochLog:
    """Holds an epoch's terms on their device. `self.log` at each step would cost more than the step."""

    def __init__(self) -> None:
        self.row: Row = {}  # of the last epoch that ended
        self.published: set[str] = set()  # the names in all rows so far
        self.clear(torch.device("cpu"))

    def clear(self, device: torch.device) -> None:
        self.terms: dict[str, Tensor] = {}  # of the current step
        self._steps = [("", self.terms, set[str]())]
        self._notes: dict[str, Row] = defaultdict(dict)
        self._scheduled: list[dict[str, float]] = []
        self._device, self._norm_name, self._pass_start = device, "ppo/grad_norm", 0

    def start_pass(self) -> None:
        self._pass_start = len(self._steps)

    def start_step(self, batch: AnyBatch, policy: Policy, scheduled: Mapping[str, float]) -> None:
        """Attribute what is recorded next to this batch. One with no actor, or no critic, gets no columns for it."""
        if isinstance(batch, SourceBatch):
            team, kind = "", batch.source.name
        else:
            team, kind = batch.step.team, "sil" if isinstance(batch, ReplayBatch) else "ppo"
        spec = policy.actor_critics[team].spec if team else policy.spec.env_spec
        self.terms, self._norm_name = {}, f"{kind}/grad_norm"
        self._steps.append(
            (team, self.terms, ACTOR_TERMS if spec.action is None else set() if spec.has_critic else CRITIC_TERMS)
        )
        self._scheduled.append(dict(scheduled))

    def record(self, terms: Mapping[str, Tensor | float]) -> None:
        """Note scalar terms, each once a step. Each becomes a column. Every rank must record the same names."""
        for name, value in terms.items():
            if not isinstance(value, Tensor):
                value = torch.full((), float(value), device=self._device)
            self.terms[name] = value.detach() if value.requires_grad else value

    def record_norm(self, norm: Tensor | None) -> None:
        if norm is not None:
            self.terms[self._norm_name] = norm

    def note(self, team: str, row: Row) -> None:
        """Add columns that have one value for the epoch, which is the same on all ranks."""
        self._notes[team] |= row

    def pass_means(self) -> dict[str, float]:
        return self._means_since(self._pass_start)

    def step_means(self) -> dict[str, float]:
        return self._means_since(-1)

    def scheduled(self, schedules: Any) -> Row:
        """Return the mean value that each of `model.schedules` had in the epoch's steps."""
        keys = (key for key, entry in schedules.entries.items() if entry.is_logged and self._scheduled)
        return {f"schedule/{key}": fmean(values[key] for values in self._scheduled) for key in keys}

    def checked_means(self, model: nn.Module, epoch: int) -> Row:
        """Return each term's mean over the epoch and the ranks. Raise on all if a term or a weight is not finite."""
        series, weights = self._series(), [weight.detach() for weight in model.parameters()]
        metric = _means(len(series), weights[0].device)
        metric.reset()
        metric.update(list(series.values()))
        means = dict(zip(series, metric.compute().reshape(-1).tolist(), strict=True))
        if not all(map(math.isfinite, means.values())):
            raise TrainingError(f"{self._first_fault(means)} in epoch {epoch}. That epoch was not saved.")
        if not torch.cat([weight.flatten() for weight in weights]).isfinite().all():
            raise TrainingError(f"The weights became NaN or inf in epoch {epoch}. That epoch was not saved.")
        rows = defaultdict(dict, {team: dict(row) for team, row in self._notes.items()})
        for (name, team), mean in means.items():
            rows[team][name] = mean
        return by_team(dict(sorted(rows.items())))  # sorted, since HAPPO's order changes

    def _means_since(self, start: int) -> dict[str, float]:
        """Return each term's mean over the steps from `start` on, and over the ranks."""
        if not (series := self._series(start)):
            return {}
        means = stack_ranks(torch.stack([torch.stack(values).float().mean() for values in series.values()])).mean(0)
        return {name: mean for (name, _), mean in zip(series, means.tolist(), strict=True)}

    def _records(self, start: int = 0) -> Iterator[tuple[tuple[str, str], Tensor]]:
        """Yield the values in order, each with its term's name and its team."""
        for team, terms, meaningless in self._steps[start:]:
            yield from (((name, team), value) for name, value in terms.items() if name not in meaningless)

    def _series(self, start: int = 0) -> dict[tuple[str, str], list[Tensor]]:
        series = defaultdict(list)
        for name, value in self._records(start):
            series[name].append(value)
        return series

    def _first_fault(self, means: dict[tuple[str, str], float]) -> str:
        """One NaN spreads to every term through the weights, so only the earliest names the cause."""
        faults = ((index, with_suffix(*key), value.item()) for index, (key, value) in enumerate(self._records()))
        by_rank = gather(next((fault for fault in faults if not math.isfinite(fault[2])), None))
        found = [(*fault, rank) for rank, fault in enumerate(by_rank) if fault is not None]
        if not found:
            return f"{next(with_suffix(*key) for key, mean in means.items() if not math.isfinite(mean))} overflowed"
        _, name, value, rank = min(found, key=lambda fault: fault[0])
        return f"{name} became {'NaN' if math.isnan(value) else value}" + (f" on rank {rank}" * (len(by_rank) > 1))


def show_to_callbacks(trainer: Any, epoch_log: EpochLog) -> None:
    epoch_log.published |= epoch_log.row.keys()
    values = {name: value for name, value in epoch_log.row.items() if value is not None}
    trainer.callback_metrics.update(zip(values, torch.tensor(list(values.values())).float().unbind(), strict=True))


def send_row(trainer: Any, epoch_log: EpochLog) -> None:
    """Send the epoch's row to the loggers, with whatever went through `self.log`."""
    logged = {name: float(value) for name, value in trainer.callback_metrics.items() if name not in epoch_log.published}
    row = {name: value for name, value in (epoch_log.row | logged).items() if value is not None}
    # `LearningRateMonitor` has already written these to Lightning's loggers. Ours take only whole rows.
    sent = tuple(name for own in trainer.callbacks if isinstance(own, LearningRateMonitor) for name in own.lrs)
    for logger in trainer.loggers:
        skipped = () if getattr(logger, "takes_only_rows", False) else sent
        logger.log_metrics({name: row[name] for name in row if not name.startswith(skipped)}, int(row["env_steps"]))
