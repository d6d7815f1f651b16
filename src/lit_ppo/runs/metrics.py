"""From the terms of each gradient step to one row of metrics an epoch."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LearningRateMonitor
from torch import Tensor, nn
from torchmetrics import Metric

from lit_ppo.algorithms.schedules import Schedules
from lit_ppo.networks.policy import Policy
from lit_ppo.runs.internals import callbacks_of
from lit_ppo.seams import Plugin
from lit_ppo.support.distributed import gather, stack_ranks
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.types import AnyBatch, ReplayBatch, Row, SourceBatch, Tensors, with_suffix

CPU = torch.device("cpu")
ACTOR_TERMS = {"loss/policy", "loss/entropy", "ppo/approx_kl", "ppo/clip_fraction"}
CRITIC_TERMS = {"loss/value"}


def by_team(rows: Mapping[str, Mapping[str, float | None]], pools: Mapping[str, Callable] | None = None) -> Row:
    """Add the team's name to each column. The plain name gets the teams' mean, or the reduction in `pools`."""
    named = {with_suffix(name, team): value for team, row in rows.items() if team for name, value in row.items()}
    return _pooled(rows.values(), pools or {}) | named


def plugin_metrics(plugins: Iterable[Plugin], policy: Policy) -> Row:
    """Pool what the plug-ins report over the ranks, and then over the actor-critics that they serve."""
    teams: dict[object, str] = {networks: team for team, networks in policy.actor_critics.items()}
    pools: dict[str, Callable] = {}
    local: list[tuple[str, Row]] = []
    for plugin in plugins:
        pools |= plugin.reductions
        row = {name: None if value is None else float(value) for name, value in plugin.metrics().items()}
        local.append((teams.get(getattr(plugin, "policy", None), ""), row))
    rows = defaultdict(list)
    for team, row in chain(*gather(local)):
        rows[team].append(row)
    return by_team({team: _pooled(of_team, pools) for team, of_team in rows.items()}, pools)


def _pooled(rows: Collection[Mapping[str, float | None]], pools: Mapping[str, Callable]) -> Row:
    """Reduce each column to one value, skipping None."""
    columns = {name: [row[name] for row in rows if row.get(name) is not None] for name in dict.fromkeys(chain(*rows))}
    return {name: pools.get(name, fmean)(values) if values else None for name, values in columns.items()}


class Means(Metric):
    """Computes several means with one all-reduce."""

    full_state_update = False
    sums: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(size, 2), dist_reduce_fx="sum")

    def update(self, series: list[Tensor]) -> None:
        sums = torch.stack([values.sum(dtype=torch.float32) for values in series])
        self.sums += torch.stack([sums, sums.new_tensor([len(values) for values in series])], dim=1)

    def compute(self) -> Tensor:
        return self.sums[:, 0] / self.sums[:, 1]


@cache
def _means(size: int, device: torch.device) -> Means:
    """Reuse the metric, since making one takes longer than using it."""
    return Means(size).to(device)


class Steps(NamedTuple):
    """The record of one gradient step, or of a compiled loop's."""

    team: str
    terms: Tensors  # scalars, or [size]
    skipped: set[str]  # the terms that do not apply to this team
    scheduled: dict[str, float]
    size: int


class EpochLog:
    """Holds an epoch's terms on their device. `self.log` at each step would cost more than the step."""

    def __init__(self, device: torch.device = CPU) -> None:
        self.row: Row = {}  # of the last epoch that ended
        self._published: set[str] = set()  # the names in all rows so far
        self._is_due: dict[str, bool] = {}  # for each name given to `self.log`, whether it belongs in the next row
        self.clear(device)

    def clear(self, device: torch.device) -> None:
        self.terms: Tensors = {}  # of the current step
        self.steps = [Steps("", self.terms, set(), {}, 0)]
        self._notes: dict[str, Row] = {}
        self._device = device
        self._norm_name = "ppo/grad_norm"
        self._pass_start = 0

    def start_pass(self) -> None:
        self._pass_start = len(self.steps)

    def start_step(self, batch: AnyBatch, policy: Policy, scheduled: Mapping[str, float], size: int = 1) -> None:
        """Start recording this batch's terms. A network with no actor or no critic skips the terms of that part."""
        team = "" if isinstance(batch, SourceBatch) else batch.step.team
        kind = "sil" if isinstance(batch, ReplayBatch) else "ppo"
        spec = policy.actor_critics[team].spec if team else policy.spec.env_spec
        has_critic = team not in policy.actor_critics or policy.actor_critics[team].has_critic
        self.terms = {}
        self._norm_name = f"{batch.source.name if isinstance(batch, SourceBatch) else kind}/grad_norm"
        skipped = ACTOR_TERMS if spec.action is None else set() if has_critic else CRITIC_TERMS
        self.steps.append(Steps(team, self.terms, skipped, dict(scheduled), size))

    def record_steps(self, terms: Tensors) -> None:
        """Note the terms of `size` steps at once."""
        self.terms.update(terms)

    def record(self, terms: Mapping[str, Tensor | float]) -> None:
        """Note scalar terms, each once a step. Each becomes a column. Every rank must record the same names."""
        for name, value in terms.items():
            if not isinstance(value, Tensor):
                value = torch.full((), float(value), device=self._device)
            elif value.dim():
                if value.numel() != 1:
                    raise BadInput(f"The term {name!r} has shape {list(value.shape)}. Reduce it with batch.mean.")
                value = value.reshape(())
            self.terms[name] = value.detach() if value.requires_grad else value

    @contextmanager
    def recording_apart(self) -> Iterator[dict[str, Tensor]]:
        """Within the block, `record` writes to a new dict, and so leaves the log as it was."""
        of_step = self.terms
        self.terms = {}
        try:
            yield self.terms
        finally:
            self.terms = of_step

    def record_norm(self, norm: Tensor | None) -> None:
        if norm is not None:
            self.terms[self._norm_name] = norm

    def note(self, team: str, row: Row) -> None:
        """Add columns that have one value for the epoch, which is the same on all ranks."""
        self._notes.setdefault(team, {}).update(row)

    def pass_means(self) -> dict[str, float]:
        return {name: mean for (name, _), mean in self._means_since(self._pass_start).items()}

    def step_means(self) -> dict[str, float]:
        """Return the last step's terms, averaged over the ranks. A torchmetrics call at each step would be slow."""
        if not (terms := {name: value.to(self._device) for (name, _), value in self._records(-1)}):
            return {}
        return dict(zip(terms, stack_ranks(torch.hstack([*terms.values()]).float()).mean(0).tolist(), strict=True))

    def scheduled(self, schedules: Schedules) -> Row:
        """Return the mean value that each of `model.schedules` had in the epoch's steps."""
        steps = self.steps[1:]
        sizes = [step.size for step in steps]
        keys = (key for key, entry in schedules.entries.items() if entry.is_logged and steps)
        return {f"schedule/{key}": fmean([step.scheduled[key] for step in steps], sizes) for key in keys}

    def checked_means(self, model: nn.Module, epoch: int) -> Row:
        """Return each term's mean over the epoch and the ranks. All ranks raise if a term or weight is not finite."""
        means = self._means_since(0)
        if not all(map(math.isfinite, means.values())):
            raise TrainingError(f"{self._first_fault(means)} in epoch {epoch}. That epoch was not saved.")
        if not torch.cat([weight.detach().flatten() for weight in model.parameters()]).isfinite().all():
            raise TrainingError(f"The weights became NaN or inf in epoch {epoch}. That epoch was not saved.")
        rows = defaultdict(dict, {team: dict(row) for team, row in self._notes.items()})
        for (name, team), mean in means.items():
            rows[team][name] = mean
        return by_team(dict(sorted(rows.items())))  # sorted, since HAPPO's order changes

    def note_logged(self, name: str, is_due: bool) -> None:
        """Note a name that was given to `self.log`, and whether it belongs in the next row."""
        self._is_due[name] = is_due

    def show(self, trainer: Trainer, row: Row) -> None:
        """Keep the epoch's row, and show it to the callbacks."""
        self.row = row
        self._published |= row.keys()
        values = {name: value for name, value in row.items() if value is not None}
        trainer.callback_metrics.update(zip(values, torch.tensor([*values.values()]).float().unbind(), strict=True))

    def send(self, trainer: Trainer) -> None:
        """Send the epoch's row to the loggers, with whatever went through `self.log`."""
        # Lightning keeps a value in `callback_metrics` for ever, but only the epoch that logged it should send it.
        is_due = {name + end: due for name, due in self._is_due.items() for end in ("_step", "_epoch")}
        is_due |= self._is_due | dict.fromkeys(self._published, False)
        logged = {name: value for name, value in trainer.callback_metrics.items() if is_due.get(name, True)}
        self._is_due = dict.fromkeys(self._is_due, False)
        trainer.logged_metrics.update(logged)
        row = {name: value for name, value in self.row.items() if value is not None}
        row |= {name: float(value) for name, value in logged.items()}
        # `LearningRateMonitor` has already written these to Lightning's loggers. Ours take only whole rows.
        monitors = [callback for callback in callbacks_of(trainer) if isinstance(callback, LearningRateMonitor)]
        sent = tuple(name for monitor in monitors for name in monitor.lrs)
        for logger in trainer.loggers:
            skipped = () if getattr(logger, "takes_only_rows", False) else sent
            logger.log_metrics({name: row[name] for name in row if not name.startswith(skipped)}, int(row["env_steps"]))

    def _means_since(self, start: int) -> dict[tuple[str, str], float]:
        """Return each term's mean over the steps from `start` on and over the ranks, by its name and its team."""
        series = defaultdict(list)
        for key, value in self._records(start):
            series[key].append(value.to(self._device))
        if not series:
            return {}
        metric = _means(len(series), self._device)
        metric.reset()
        metric.update([torch.hstack(values) for values in series.values()])
        return dict(zip(series, metric.compute().reshape(-1).tolist(), strict=True))

    def _records(self, start: int = 0) -> Iterator[tuple[tuple[str, str], Tensor]]:
        """Yield the values in order, each with its term's name and its team."""
        for team, terms, skipped, *_ in self.steps[start:]:
            yield from (((name, team), value) for name, value in terms.items() if name not in skipped)

    def _first_fault(self, means: dict[tuple[str, str], float]) -> str:
        """Name the earliest term that is not finite. It is the cause, since a NaN spreads through the weights."""
        in_order = (
            (with_suffix(name, steps.team), values.flatten()[step].item())
            for steps in self.steps
            for step in range(steps.size or 1)
            for name, values in steps.terms.items()
            if name not in steps.skipped
        )
        faults = ((index, *term) for index, term in enumerate(in_order))
        by_rank = gather(next((fault for fault in faults if not math.isfinite(fault[2])), None))
        found = [(*fault, rank) for rank, fault in enumerate(by_rank) if fault is not None]
        if not found:
            return f"{next(with_suffix(*key) for key, mean in means.items() if not math.isfinite(mean))} overflowed"
        _, name, value, rank = min(found, key=lambda fault: fault[0])
        where = f" on rank {rank}" if len(by_rank) > 1 else ""
        return f"{name} became {'NaN' if math.isnan(value) else value}{where}"
