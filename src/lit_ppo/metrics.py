"""From the terms of each gradient step to one row of metrics an epoch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from statistics import fmean

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lit_ppo.distributed import gather, stack_ranks
from lit_ppo.errors import TrainingError
from lit_ppo.spaces import Spec

Row = dict[str, float | None]  # None is a column with no value this epoch

ACTOR_TERMS = {"loss/policy", "loss/entropy", "ppo/approx_kl", "ppo/clip_fraction"}
CRITIC_TERMS = {"loss/value"}


def of_team(name: str, team: str) -> str:
    return f"{name}/{team}" if team else name


def by_team(rows: Mapping[str, Mapping[str, float | None]], pools: Mapping[str, Callable] | None = None) -> Row:
    """Each team's columns under its name. The plain name has their mean, or what its entry in `pools` gives."""
    pooled: Row = {}
    for name in dict.fromkeys(name for row in rows.values() for name in row):
        values = [value for row in rows.values() if (value := row.get(name)) is not None]
        pooled[name] = (pools or {}).get(name, fmean)(values) if values else None
    return pooled | {of_team(name, team): value for team, row in rows.items() if team for name, value in row.items()}


def team_means(name: str, episodes: Sequence[Mapping[str, float]]) -> Row:
    teams = episodes[0] if episodes else ()
    return {of_team(name, team): fmean(episode[team] for episode in episodes) for team in teams}


class Means(Metric):
    """Several means at once, so that the ranks meet once for all of them."""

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

    terms: dict[str, Tensor]  # of the current step

    def __init__(self) -> None:
        self.published: set[str] = set()
        self.clear()

    def start_step(self, team: str, spec: Spec) -> None:
        """What is recorded next is that team's. One with no actor, or no critic, gets no columns for it."""
        self.terms = {}
        meaningless = ACTOR_TERMS if spec.action is None else set() if spec.has_critic else CRITIC_TERMS
        self._steps.append((team, self.terms, meaningless))

    def record(self, terms: Mapping[str, Tensor]) -> None:
        """Note scalar terms, each once a step. Each becomes a column. Every rank must record the same names."""
        for name, value in terms.items():
            self.terms[name] = value.detach() if value.requires_grad else value

    def clear(self) -> None:
        self.terms = {}
        self._steps = [("", self.terms, set[str]())]

    def recent_mean(self, name: str, steps: int) -> float:
        """Over the current team's last `steps` gradient steps, on all ranks. 0 if it has no such term."""
        values = [terms[name] for _, terms, unused in self._steps[-steps:] if name in terms and name not in unused]
        return stack_ranks(torch.stack(values)).mean().item() if values else 0.0

    def checked_means(self, model: nn.Module, epoch: int) -> Row:
        """Each term's mean over the epoch and the ranks. Raises on every rank if a term or a weight is not finite."""
        series, weights = self._series(), [weight.detach() for weight in model.parameters()]
        metric = _means(len(series), weights[0].device)
        metric.reset()
        metric.update(list(series.values()))
        means = dict(zip(series, metric.compute().reshape(-1).tolist(), strict=True))
        if not all(map(math.isfinite, means.values())):
            raise TrainingError(f"{self._first_fault(means)} in epoch {epoch}. That epoch was not saved.")
        if not torch.cat([weight.flatten() for weight in weights]).isfinite().all():
            raise TrainingError(f"The weights became NaN or inf in epoch {epoch}. That epoch was not saved.")
        rows: dict[str, Row] = defaultdict(dict)
        for (name, team), mean in means.items():
            rows[team][name] = mean
        return by_team(dict(sorted(rows.items())))  # sorted, since HAPPO's order changes

    def _records(self) -> Iterator[tuple[tuple[str, str], Tensor]]:
        """By term and team, in order."""
        for team, terms, meaningless in self._steps:
            yield from (((name, team), value) for name, value in terms.items() if name not in meaningless)

    def _series(self) -> dict[tuple[str, str], list[Tensor]]:
        series = defaultdict(list)
        for name, value in self._records():
            series[name].append(value)
        return series

    def _first_fault(self, means: dict[tuple[str, str], float]) -> str:
        """One NaN spreads to every term through the weights, so only the earliest names the cause."""
        faults = ((index, of_team(*key), value.item()) for index, (key, value) in enumerate(self._records()))
        by_rank = gather(next((fault for fault in faults if not math.isfinite(fault[2])), None))
        found = [(*fault, rank) for rank, fault in enumerate(by_rank) if fault is not None]
        if not found:
            return f"{next(of_team(*key) for key, mean in means.items() if not math.isfinite(mean))} overflowed"
        _, name, value, rank = min(found, key=lambda fault: fault[0])
        return f"{name} became {'NaN' if math.isnan(value) else value}" + (f" on rank {rank}" * (len(by_rank) > 1))


def publish(trainer: Trainer, row: Row, published: set[str]) -> None:
    """Send an epoch's row, with whatever went through `self.log`, to the loggers and to callbacks that monitor.

    `published` gathers the names of the rows so far. Lightning still has their old values, which must not be repeated.
    """
    monitored = trainer.callback_metrics
    published |= row.keys()
    row = row | {name: value.item() for name, value in monitored.items() if name not in published}
    values = {name: value for name, value in row.items() if value is not None}
    monitored.update(zip(values, torch.tensor(list(values.values()), dtype=torch.float32).unbind(), strict=True))
    for logger in trainer.loggers:
        logger.log_metrics(values, step=int(values["env_steps"]))
