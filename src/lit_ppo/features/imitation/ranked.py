"""`data.replay.admit: ranked`: cloning the best episodes so far, before any has succeeded (RAPID, Zha et al. 2021)."""

from typing import Any

import torch
from torch import Tensor

from lit_ppo import Segment, VisitCounter
from lit_ppo.features.imitation.buffer import Columns
from lit_ppo.features.imitation.sil_buffer import SILBuffer
from lit_ppo.toolkit import Plan, ReplayConfig, index_tensors

DISTINCT_WEIGHT, RARITY_WEIGHT = 0.1, 0.001  # as in the paper


class RankedBuffer(SILBuffer):
    """Keeps the steps of the highest-scoring episodes, and gives them all the same weight in the imitation loss.

    An episode's score is its return, plus 0.1 times the fraction of its observations that are distinct, plus 0.001
    times its mean of 1 / sqrt(visits in the whole run).
    """

    min_advantage = 1.0
    keeps_episodes_apart = True  # or a failed episode could be kept for sharing a row with a good one

    def __init__(self, config: ReplayConfig, run_plan: Plan) -> None:
        self.counter = VisitCounter()
        super().__init__(config, run_plan)
        self.settings |= {"data.replay.admit": "ranked"}

    def drop_unfinished(self) -> None:
        super().drop_unfinished()
        self.counter.drop_unfinished()

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"counter": self.counter.state_dict()}

    def _load(self, state: dict[str, Any]) -> None:
        super()._load(state)
        self.counter.load_state_dict(state["counter"])
        if len(state["replay"]["priorities"]) > self.replay.capacity:  # keep the best steps, rather than the newest
            self.replay.clear()
            self._store(state["replay"]["steps"])

    def _columns(self, segment: Segment) -> Columns:
        is_new, visits = self.counter.visit(segment)
        return super()._columns(segment) | {"novelty": DISTINCT_WEIGHT * is_new + RARITY_WEIGHT * visits.rsqrt()}

    def _finish(self, steps: Columns, episode: Tensor) -> Columns:
        """Give each step its episode's return and mean novelty."""
        columns = super()._finish(steps, episode)
        novelty = torch.zeros(int(steps["ended"].sum())).index_add(0, episode, columns["novelty"]) / episode.bincount()
        # These are the rewards that are trained on, and so in the units of `largest_return`.
        earned = torch.zeros_like(novelty).index_add(0, episode, steps["reward"].float())
        return columns | {"novelty": novelty[episode], "episode_return": earned[episode]}

    def _store(self, steps: Columns) -> None:
        """Fill the empty slots, and then put the new steps in place of any that score lower."""
        size, capacity = len(self.replay), self.replay.capacity
        parts = [self.replay.steps, steps] if size else [steps]
        # Returns count in units of the largest, so that the reward's scale does not matter.
        unit = self.largest_return.value or 1.0
        scores = torch.cat([part["episode_return"] / unit + part["novelty"] for part in parts])
        scores = scores.view(len(scores), -1)[:, 0]  # a row may hold several steps of its episode
        is_kept = torch.zeros_like(scores, dtype=torch.bool)
        is_kept[scores.argsort(stable=True)[-capacity:]] = True  # of equal scores, the newer steps stay
        entering = is_kept[size:].nonzero()[:, 0]
        slots = (~is_kept[:size]).nonzero()[:, 0]
        self.replay.replace(slots, index_tensors(steps, entering[: len(slots)]))
        self.replay.add(index_tensors(steps, entering[len(slots) :]))
