"""Exploration bonuses: `count`, for each new observation in an episode, and `rnd`, for those that never repeat."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_ppo import Batch, Output, RewardSignal, RunningMoments, Segment
from lit_ppo.toolkit import Tensors, accumulate, count, number

MAX_NUMBERS = 250_000_000  # in the hyperplanes, or in the first layer of each of RND's networks
FADE = 0.8  # the fraction by which `relative_weight` is reduced once every episode succeeds
DECAY = 0.95  # of the success rate, for each episode
MAX_IN_EPISODE = 10_000  # a stream's set of seen observations is cleared when it reaches this size
PERIOD = 6.0  # the distance at which each hyperplane repeats, in standard deviations
ROWS_AT_ONCE = 4096  # that are hashed
NUMBERS_AT_ONCE = 2**24  # in a hidden layer of RND, when a rollout is rewarded
CLIP = 5.0  # of RND's standardised inputs


class CountBonus(RewardSignal):
    """Gives N^-`power` for an observation's first visit in an episode, where N counts its visits in the whole run.

    Args:
        weight: Multiplies the bonus, which is added to the env's reward.
        relative_weight: If set, it replaces `weight`, and the reward's scale no longer matters. The bonus gets a value
            head, and its standardised advantage times this is added to the reward's. That factor falls to a fifth as
            more episodes earn a positive reward. While all the env's rewards have been equal, only the bonus's
            advantage is used, unless there is another signal.
        power: The exponent of the count. 0 gives every first visit the same bonus.
        bits: The number of hyperplanes that hash float observations. By default 32, or more for fewer than four floats.
        table_size: The size of each rank's hash table of counts.
    """

    def __init__(
        self,
        weight: float = 0.005,
        relative_weight: float | None = None,
        power: float = 0.5,
        bits: int | None = None,
        table_size: int = 2**20,
    ) -> None:
        super().__init__()
        self.value_head = relative_weight is not None
        number("The count signal's relative_weight", relative_weight or 0)
        number("The count signal's weight", weight)
        self.weight = 0.0 if self.value_head else weight
        self.relative_weight = relative_weight
        self.power = number("The count signal's power", power)
        self.counter = VisitCounter(bits, table_size)
        self.lowest, self.highest = math.inf, -math.inf  # of the env's rewards so far
        self.success_rate = 0.0
        self.is_only_signal = True

    def setup(self) -> None:
        count("The count signal's bits", self.counter.bits or 1, high=MAX_NUMBERS // self.policy.observation_size)

    def reward(self, segment: Segment) -> Tensor:
        if self.value_head:
            self._watch_rewards(segment)
        is_new, visits = self.counter.visit(segment)
        return is_new * visits**-self.power

    def update(self, stats: Mapping[str, float]) -> None:
        self.is_only_signal = [key for key in stats if key.startswith("signal/")] == [f"signal/{self.name}"]

    def adjust_advantage(self, rollout: Batch) -> Tensor:
        if self.relative_weight is None:
            return rollout.advantage
        bonus = rollout.signals[self.name].advantage
        if self.is_only_signal and self.lowest >= self.highest:  # the env's advantage is still only noise
            return bonus
        return rollout.advantage + self.relative_weight * (1 - FADE * self.success_rate) * bonus

    def drop_unfinished(self) -> None:
        self.counter.drop_unfinished()

    def _watch_rewards(self, segment: Segment) -> None:
        """Update the range of the rewards, and the success rate, which is positive rewards per episode, up to 1."""
        # A termination counts as a reward of 0: even with a constant reward, it makes some actions better than others.
        earned = torch.cat([segment.reward[segment.step.active], 0 * segment.reward[segment.terminated]]).tolist()
        self.lowest, self.highest = min([self.lowest, *earned]), max([self.highest, *earned])
        if episodes := int(segment.ended.sum()):
            rate = min(sum(reward > 0 for reward in earned) / episodes, 1)
            self.success_rate += (1 - DECAY**episodes) * (rate - self.success_rate)


class RND(RewardSignal):
    """Random network distillation (Burda et al. 2018).

    It rewards a predictor's error on a fixed random network, divided by the standard deviation of that error's return.

    Args:
        weight: The weight of the bonus's advantage, beside that of the env's reward.
        gamma: The bonus's discount.
        hidden_size: The width of both networks.
    """

    value_head = True
    episodic = False  # otherwise an episode's end would lose bonus, and the agent would avoid all risk
    columns = ("next_obs",)

    def __init__(self, weight: float = 0.5, gamma: float = 0.99, hidden_size: int = 64) -> None:
        super().__init__()
        self.weight = number("The rnd signal's weight", weight)
        self.gamma: float = number("The rnd signal's gamma", gamma, high=1)
        self.hidden_size = count("The rnd signal's hidden_size", hidden_size, high=4096)
        self.rollouts = 0

    def setup(self) -> None:
        count("The rnd signal's hidden_size", self.hidden_size, high=MAX_NUMBERS // self.policy.observation_size)
        inputs, size = self.policy.observation_size, self.hidden_size
        self.target = nn.Sequential(nn.Linear(inputs, size), nn.ReLU(), nn.Linear(size, size)).requires_grad_(False)
        self.predictor = nn.Sequential(
            nn.Linear(inputs, size), nn.ReLU(), nn.Linear(size, size), nn.ReLU(), nn.Linear(size, size)
        )
        self._start_statistics()

    def drop_unfinished(self) -> None:
        self.return_so_far = torch.zeros(1)

    def reward(self, segment: Segment) -> Tensor:
        active = segment.step.active
        if not active.any():
            return torch.zeros_like(segment.reward)
        inputs = self._inputs(segment.next_obs)
        self.rollouts += 1
        if self.rollouts == 2:  # restart: the first rollout's observations were not yet normalised
            self._start_statistics()
        self.inputs.observe(inputs[active])
        self.mean_and_scale = torch.stack([self.inputs.mean, self.inputs.scale()]).float().to(inputs.device)
        pieces = inputs.flatten(0, 1).split(NUMBERS_AT_ONCE // self.hidden_size)
        error = torch.cat([self._error(piece) for piece in pieces]).view_as(active)
        discount = torch.where(active, self.gamma, 1.0)
        returns = accumulate(error.where(active, 0.0), discount, start=self.return_so_far.to(error.device))
        self.return_so_far = returns[-1].clone()
        self.returns.observe(returns[active])
        return error / self.returns.scale().item()

    def loss(self, batch: Batch, output: Output) -> Tensor:
        return self._error(self._inputs(batch.extras["next_obs"]))

    def _start_statistics(self) -> None:
        self.inputs, self.returns = RunningMoments((self.policy.observation_size,)), RunningMoments()
        self.mean_and_scale = torch.tensor([0.0, 1.0])  # of the inputs, kept on their device
        self.drop_unfinished()

    def _inputs(self, obs: dict[str, Tensor]) -> Tensor:
        return self.policy.flatten_observation(obs).nan_to_num(0.0, 0.0, 0.0)  # a final observation may be invalid

    def _error(self, inputs: Tensor) -> Tensor:
        """Standardise each input, since the fixed network cannot adapt to their scales."""
        mean, scale = self.mean_and_scale.to(inputs.device)
        inputs = ((inputs - mean) / scale).clamp(-CLIP, CLIP)
        return (self.predictor(inputs).float() - self.target(inputs).float()).square().mean(-1)


class VisitCounter:
    """Counts this rank's visits to each observation, in bounded memory.

    Integers are compared exactly. Floats are divided by their standard deviation and hashed with random hyperplanes, as
    in SimHash (Tang et al. 2017). Each hyperplane is repeated at even intervals, so that rare observations far from the
    mean are told apart as finely as common ones.

    Args:
        bits: The number of hyperplanes. More of them tell closer observations apart. The default is 32, or more for an
            observation with fewer than four floats, which the same hyperplanes would cut into fewer cells.
        table_size: The size of the hash table. Observations whose hashes collide share a count.
    """

    def __init__(self, bits: int | None = None, table_size: int = 2**20) -> None:
        self.bits = None if bits is None else count("bits", bits, high=4096)
        self.table = np.zeros(count("table_size", table_size, high=2**28), np.float32)
        self.planes: np.ndarray | None = None  # [numbers + 1, bits]: unit normals, and then offsets
        self.statistics = RunningMoments()  # of the real numbers, once it is known how many there are
        self.drop_unfinished()

    def drop_unfinished(self) -> None:
        self.seen: list[set[int]] = []  # the hashes in each stream's episode so far

    def visit(self, segment: Segment) -> tuple[Tensor, Tensor]:
        """Count the observation that each step led to.

        Returns two [T, B] tensors: whether the observation is new in its episode, and how often the run has visited it,
        including in this segment.
        """
        step = segment.step
        active = step.active.numpy(force=True)
        is_new, visits = np.zeros(active.shape, bool), np.ones(active.shape, np.float32)
        if active.any():
            self._observe(_rows(step.obs, step.active)[1])
            starts = iter(self._hash(step.obs, step.first & step.active))
            hashes = self._hash(segment.next_obs, step.active)
            if len(self.seen) != active.shape[1]:
                self.seen = [set() for _ in range(active.shape[1])]
            firsts, streams = step.first.numpy(force=True)[active].tolist(), active.nonzero()[1].tolist()
            found = []
            for key, is_first, stream in zip(hashes, firsts, streams, strict=True):
                if is_first or len(self.seen[stream]) >= MAX_IN_EPISODE:
                    self.seen[stream] = {next(starts)} if is_first else set()
                found.append(key not in self.seen[stream])
                self.seen[stream].add(key)
            slots = np.array(hashes) % len(self.table)
            np.add.at(self.table, slots, 1)
            is_new[active], visits[active] = found, self.table[slots]
        return torch.from_numpy(is_new).to(step.first.device), torch.from_numpy(visits).to(step.first.device)

    def state_dict(self) -> dict[str, Any]:
        """Return plain data. Only the counts above 0 are listed, since most of the table stays empty."""
        (slots,) = self.table.nonzero()
        return {
            "table": (len(self.table), torch.from_numpy(slots).int(), torch.from_numpy(self.table[slots])),
            "planes": None if self.planes is None else torch.from_numpy(self.planes),
            "statistics": self.statistics.state_dict(),
            "seen": [torch.tensor(sorted(hashes), dtype=torch.int64) for hashes in self.seen],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the counts, together with the `bits` and `table_size` that they were taken under."""
        table_size, slots, counts = state["table"]
        self.table = np.zeros(table_size, np.float32)
        self.table[slots.numpy(force=True)] = counts.numpy(force=True)
        self.planes = None if state["planes"] is None else state["planes"].numpy(force=True)
        self.statistics.load_state_dict(state["statistics"])
        self.seen = [set(hashes.tolist()) for hashes in state["seen"]]

    def _observe(self, reals: np.ndarray) -> None:
        """Add [N, numbers] floats to the running moments. The first call draws the hyperplanes."""
        if self.planes is None:
            self.statistics = RunningMoments(reals.shape[1:])
            bits = self.bits or max(32, 512 // max(reals.shape[1], 1) ** 2)
            normals = torch.nn.functional.normalize(torch.randn(reals.shape[1], bits), dim=0)
            # No offset is the negative of another, or two hyperplanes with opposite normals would be the same.
            offsets = PERIOD * (torch.arange(bits) + 0.25) / bits
            self.planes = torch.cat([normals, offsets[None]]).numpy()
        if reals.size:
            self.statistics.observe(torch.from_numpy(reals))

    def _hash(self, obs: Tensors, where: Tensor) -> list[int]:
        """Work in pieces, since each row takes a number for each hyperplane."""
        assert self.planes is not None
        exact, reals = _rows(obs, where)
        # Round the standard deviation to a power of 2, or its drift would keep giving old observations new hashes.
        unit = np.exp2(np.round(np.log2(self.statistics.scale(torch.float64).numpy())))
        hashes: list[int] = []
        for start in range(0, len(reals), ROWS_AT_ONCE):
            parts = [part[start : start + ROWS_AT_ONCE] for part in exact]
            if reals.shape[1]:
                scaled = np.nan_to_num(reals[start : start + ROWS_AT_ONCE] / unit, posinf=0, neginf=0)
                parts.append(np.floor((scaled @ self.planes[:-1] - self.planes[-1]) / PERIOD).view(np.uint8))
            hashes += map(zlib.crc32, np.concatenate(parts, axis=1))
        return hashes


def _rows(obs: Tensors, where: Tensor) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the observations at `where`: the bytes of each entry of integers, and all floats as [N, numbers]."""
    rows = [obs[name].reshape(*where.shape, -1)[where].numpy(force=True) for name in sorted(obs)]
    reals = [np.empty((len(rows[0]), 0), "f4"), *(part for part in rows if part.dtype.kind == "f")]
    return [part.view(np.uint8) for part in rows if part.dtype.kind != "f"], np.concatenate(reals, axis=1)
