"""Running totals of unfinished episodes, and records of finished ones."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.infos import COST, SUCCESS, UNREADABLE, Info, Sums, success_of, with_default_info_keys
from lit_ppo.rollout.recording import Recorded
from lit_ppo.support.trees import map_tensors, to_serializable

SAVED_INFO_BYTES = 1024  # of the last info of each of the `recent` episodes


class Episode(NamedTuple):
    reward: float  # the undiscounted return
    length: int
    cost: float
    info: Info  # of its last step
    env: int
    ended_at: int  # the roller's `vector_steps` just after it ended
    totals: dict[str, float]  # for each info key: the last value, the sum or the mean

    @property
    def stats(self) -> dict[str, float]:
        """Return the numbers that are logged for this episode."""
        stats = {"return": self.reward, "length": self.length}
        if (success := success_of(self.info)) is not None:
            stats[SUCCESS] = success
        return stats | self.totals


class Episodes:
    """Keeps three collections of finished episodes. Clear any of them with `.clear()`.

    Attributes:
        recent: The last `window` episodes.
        per_env: Each env's episodes, by env index, if `per_env` is set.
        kept: Every episode, if `keep` is set.
        total: How many have finished.
        running: [2, B]: the return and the length so far of each env's unfinished episode.
        infos: For each info key that was seen, [3, B]: its sum, its count and its last value in those episodes.
        left_out: [B]: which of those episodes will not be recorded.
    """

    def __init__(self, num_envs: int, window: int, per_env: bool, keep: bool, info_keys: Mapping[str, str]) -> None:
        self.recent: deque[Episode] = deque(maxlen=window)
        self.per_env: dict[int, list[Episode]] = {}
        self.kept: list[Episode] = []
        self.total = 0
        self.running = np.zeros((2, num_envs))
        self.infos: dict[str, np.ndarray] = {}
        self.left_out = np.zeros(num_envs, bool)
        self._by_env, self._keep = per_env, keep
        self._info_keys = with_default_info_keys(info_keys)
        self._no_totals = {key: 0.0 for key, reduction in info_keys.items() if reduction == "total"}

    def add(self, recorded: Recorded, before: int) -> None:
        """Add the steps that follow `before` vector steps."""
        segment, given, endings = recorded
        steps = _pairs(segment.reward, segment.step.active)
        infos = {key: _pairs(values, given[key]) for key, values in segment.infos.items()}
        for key in infos.keys() - self.infos.keys():
            self.infos[key] = np.zeros((3, steps.shape[2]))
        for t, step in enumerate(steps):
            self.running += step
            for key, values in infos.items():
                self.infos[key][:2] += values[t]
                np.copyto(self.infos[key][2], values[t, 0], where=values[t, 1] > 0)
            if (ending := endings.get(t)) is not None:
                for env, info in zip(ending.envs, ending.infos, strict=True):
                    if not self.left_out[env]:
                        self._record(self.so_far(env, info, ended_at=before + t + 1))
                self.restart(ending.envs)

    def so_far(self, env: int, info: Info, ended_at: int) -> Episode:
        """Return the record that an env's episode would have if it ended now."""
        totals = dict(self._no_totals)
        for key, values in self.infos.items():
            total, count, last = values[:, env].tolist()
            if count:
                totals[key] = {"sum": total, "total": total, "mean": total / count, "last": last}[self._info_keys[key]]
        for key, flag in UNREADABLE.items():
            if totals.pop(flag, None):
                del totals[key]
        reward, length = self.running[:, env].tolist()
        return Episode(reward, int(length), totals.get(COST, 0.0), info, env, ended_at, totals)

    def restart(self, envs: Sequence[int] | slice = slice(None)) -> None:
        for totals in (self.running, *self.infos.values()):
            totals[:, envs] = 0
        self.left_out[envs] = False

    def leave_out(self, envs: Sequence[int] | slice = slice(None)) -> None:
        """Do not record these envs' unfinished episodes, since their returns will not be those of whole ones."""
        self.left_out[envs] = True

    def _record(self, episode: Episode) -> None:
        self.total += 1
        self.recent.append(episode)
        if self._by_env:
            self.per_env.setdefault(episode.env, []).append(episode)
        if self._keep:
            self.kept.append(episode)

    def state_dict(self) -> dict[str, Any]:
        names = ("per_env", "kept", "total", "running", "infos", "left_out")
        recent = [episode._replace(info=_small_part(episode.info)) for episode in self.recent]
        return to_serializable({"recent": recent} | {name: getattr(self, name) for name in names})

    def load_finished(self, state: dict[str, Any]) -> None:
        self.recent = deque(map(Episode._make, state["recent"]), self.recent.maxlen)
        self.per_env = {env: list(map(Episode._make, rows)) for env, rows in state["per_env"].items()}
        self.kept = list(map(Episode._make, state["kept"]))
        self.total = state["total"]

    def load_unfinished(self, state: dict[str, Any]) -> None:
        self.running = state["running"].numpy().copy()
        self.left_out[:] = np.asarray(state["left_out"])
        self.infos = {key: part.numpy().copy() for key, part in state["infos"].items() if key in self._info_keys}


def sum_stats(episodes: Iterable[Mapping[str, float]]) -> Sums:
    columns = defaultdict(list)
    for stats in episodes:
        for name, value in stats.items():
            columns[name].append(value)
    return {name: (math.fsum(values), len(values)) for name, values in columns.items()}


def mean_stats(*groups: Sums) -> dict[str, float]:
    """Average each statistic over the episodes that have it. An episode that reports no success counts as failed."""
    means = {}
    for name in dict.fromkeys(name for sums in groups for name in sums):
        count = sum(sums.get("return" if name == SUCCESS else name, (0, 0))[1] for sums in groups)
        means[name] = sum(sums.get(name, (0, 0))[0] for sums in groups) / count
    return means


def _pairs(values: Tensor, counts: Tensor) -> np.ndarray:
    """Return [T, 2, B], in one copy from the device to the host."""
    return torch.stack([values, counts], dim=1).numpy(force=True)


def _small_part(info: Info) -> Info:
    """Return the smallest entries that fit in `SAVED_INFO_BYTES`, so that large infos do not swell a checkpoint."""
    sizes = {key: _size({key: value}) for key, value in info.items()}
    by_size = sorted(sizes, key=sizes.__getitem__)
    totals = accumulate(sizes[key] for key in by_size)
    small = {key for key, total in zip(by_size, totals, strict=True) if total <= SAVED_INFO_BYTES}
    # A row of a batch is cloned, or the whole batch would be saved with it.
    return map_tensors(torch.clone, {key: value for key, value in info.items() if key in small})


def _size(value: Any) -> int:
    """Estimate the bytes that a value takes in a checkpoint."""
    if isinstance(value, Mapping):
        return _size([*value.items()])
    if isinstance(value, list | tuple | deque):
        return len(value) + sum(map(_size, islice(value, SAVED_INFO_BYTES)))
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype != object):
        return value.nbytes
    if isinstance(saved := to_serializable(value), dict | list):
        return _size(saved)
    return len(saved) if isinstance(saved, str) else 8
