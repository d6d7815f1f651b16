"""Running totals of unfinished episodes, and records of finished ones."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, compress, islice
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
        if self.info and (success := success_of(self.info)) is not None:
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
        segment = recorded.segment
        rewards, is_active, has_ended = _on_host(segment.reward, segment.step.active, segment.ended)
        numbering = Numbering(has_ended > 0)

        running = np.array([numbering.sums(self.running[0], rewards), numbering.sums(self.running[1], is_active)])
        infos = {}
        for key in self.infos | segment.infos:
            total, count, last = self.infos.get(key, np.zeros((3, len(self.left_out))))
            is_given = values = np.zeros_like(rewards)
            if key in segment.infos:
                values, is_given = _on_host(segment.infos[key], recorded.given[key])
            sums = [numbering.sums(total, values), numbering.sums(count, is_given)]
            infos[key] = np.array([*sums, numbering.lasts(last, values, is_given > 0)])
        left_out = numbering.carried(self.left_out)

        finished = slice(len(numbering.envs))
        episodes = self._episodes(
            running[:, finished],
            {key: table[:, finished] for key, table in infos.items()},
            recorded.last_infos,
            envs=numbering.envs.tolist(),
            ended_at=(before + 1 + numbering.times).tolist(),
        )
        self._record(list(compress(episodes, (~left_out).tolist())))

        unfinished = slice(finished.stop, None)
        self.running[:] = running[:, unfinished]  # in place, since a caller may watch it
        self.infos = {key: table[:, unfinished] for key, table in infos.items()}
        self.left_out[:] = left_out[unfinished]

    def so_far(self, env: int, info: Info, ended_at: int) -> Episode:
        """Return the record that an env's episode would have if it ended now."""
        infos = {key: table[:, [env]] for key, table in self.infos.items()}
        return self._episodes(self.running[:, [env]], infos, [info], [env], [ended_at])[0]

    def restart(self, envs: Sequence[int] | slice = slice(None)) -> None:
        for totals in (self.running, *self.infos.values()):
            totals[:, envs] = 0
        self.left_out[envs] = False

    def leave_out(self, envs: Sequence[int] | slice = slice(None)) -> None:
        """Do not record these envs' unfinished episodes, since their returns will not be those of whole ones."""
        self.left_out[envs] = True

    def _episodes(
        self,
        running: np.ndarray,
        infos: dict[str, np.ndarray],
        last_infos: list[Info],
        envs: list[int],
        ended_at: list[int],
    ) -> list[Episode]:
        """Make the records of K episodes. `running` and `infos` are like the attributes, with K in the place of B."""
        all_totals = [self._no_totals.copy() for _ in envs]
        for key, (total, count, last) in infos.items():
            values = {"sum": total, "total": total, "mean": total / count.clip(min=1), "last": last}
            for totals, value in compress(zip(all_totals, values[self._info_keys[key]].tolist(), strict=True), count):
                totals[key] = value
        for key, flag in UNREADABLE.items():
            if flag in infos:
                for totals in all_totals:
                    if totals.pop(flag, None):
                        del totals[key]
        rewards, lengths = running.tolist()
        costs = [totals.get(COST, 0.0) for totals in all_totals]
        fields = zip(rewards, map(int, lengths), costs, last_infos, envs, ended_at, all_totals, strict=True)
        return list(map(Episode._make, fields))

    def _record(self, episodes: list[Episode]) -> None:
        self.total += len(episodes)
        self.recent.extend(episodes)
        if self._by_env:
            for episode in episodes:
                self.per_env.setdefault(episode.env, []).append(episode)
        if self._keep:
            self.kept.extend(episodes)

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


class Numbering:
    """Numbers the episodes of [T, B] steps: the K that end there, in that order, and then each env's unfinished one.

    The methods return a value for each of the K + B. Their `start` is [B], for the episodes that were under way.

    Attributes:
        times: [K]: the step at which each ended.
        envs: [K]: the env in which it did.
    """

    def __init__(self, ended: np.ndarray) -> None:
        self.times, self.envs = ended.nonzero()
        steps, num_envs = ended.shape
        self._count = len(self.envs) + num_envs
        numbers = np.empty((1 + steps, num_envs), int)  # the first row is for `start`
        numbers[:] = np.arange(len(self.envs), self._count)
        numbers[1 + self.times, self.envs] = np.arange(len(self.envs))
        self._numbers = np.minimum.accumulate(numbers[::-1])[::-1].copy()  # a step belongs to the next one to end

    def carried(self, start: np.ndarray) -> np.ndarray:
        """Return `start` for the episodes that were under way, and 0 for the others."""
        values = np.zeros(self._count, start.dtype)
        values[self._numbers[0]] = start
        return values

    def sums(self, start: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Add in the order of time, so that a sum does not depend on how the steps were cut into segments."""
        return np.bincount(self._numbers.ravel(), np.concatenate([start, values.ravel()]), self._count)

    def lasts(self, start: np.ndarray, values: np.ndarray, is_given: np.ndarray) -> np.ndarray:
        lasts = self.carried(start)
        lasts[self._numbers[1:][is_given]] = values[is_given]  # of repeated indices, NumPy keeps the last
        return lasts


def sum_stats(episodes: Iterable[Mapping[str, float]]) -> Sums:
    episodes = list(episodes)
    sums = {}
    for name in dict.fromkeys(chain.from_iterable(episodes)):
        values = [stats[name] for stats in episodes if name in stats]
        sums[name] = (math.fsum(values), len(values))
    return sums


def mean_stats(*groups: Sums) -> dict[str, float]:
    """Average each statistic over the episodes that have it. An episode that reports no success counts as failed."""
    means = {}
    for name in dict.fromkeys(name for sums in groups for name in sums):
        count = sum(sums.get("return" if name == SUCCESS else name, (0, 0))[1] for sums in groups)
        means[name] = sum(sums.get(name, (0, 0))[0] for sums in groups) / count
    return means


def _on_host(*columns: Tensor) -> np.ndarray:
    """Stack them in one dtype, so that one copy brings them from the device."""
    return torch.stack(columns).numpy(force=True)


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
