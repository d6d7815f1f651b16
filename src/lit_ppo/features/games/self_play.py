"""`data.self_play`: some games are played against past policies, so that the present one does not forget them."""

from collections.abc import Mapping
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from lit_ppo import BadInput, RolloutSource, Segment, Step
from lit_ppo.features.agents.joint import ACTIVE, TURN
from lit_ppo.features.games.source import GameSource
from lit_ppo.toolkit import (
    Act,
    Acted,
    Plan,
    Policy,
    Row,
    SelfPlayConfig,
    index_tensors,
)

ALL_SEATS = -1
SEAT = "self_play/seat"  # the extra that records `SelfPlay.seats` at each step
COPIES_IN_A_RUN = 20  # unless `every_steps` is set


class SelfPlay(GameSource):
    """The past policies' moves are made inactive, so they are not trained on.

    The games that start in one rollout share a past policy, so that it acts for them in one batch.

    Attributes:
        pool: The past policies, by the env steps at which they were copied.
        seats: [B]: the index of the player that the policy moves for in each env's game, or `ALL_SEATS`.
        opponents: [B]: the key of the past policy in the other seats.
    """

    def __init__(self, source: RolloutSource, config: SelfPlayConfig, run_plan: Plan) -> None:
        super().__init__(source)
        self.config = config
        self.every_steps = config.every_steps or max(run_plan.total_steps // COPIES_IN_A_RUN, 1)
        self.pool: dict[int, Policy] = {}
        self._returns: list[float] = []  # against past policies, in this epoch

    def setup(self) -> None:
        if not (self.policy.spec.is_turn_based and len(self.policy.spec.agents) > 1):
            raise BadInput("data.self_play needs a turn-based game with two or more players, but data.env is not one.")
        self.drop_unfinished()

    def drop_unfinished(self) -> None:
        self.seats, self.opponents = torch.full((2, self.roller.num_envs), ALL_SEATS)

    def collect(self, actor: Act, steps: int) -> list[Segment]:
        # All draws in this class use torch's global generator, which is seeded for each rank and epoch.
        opponent = list(self.pool)[int(torch.randint(len(self.pool), ()))] if self.pool else None
        steps_before = self.roller.vector_steps
        episodes_before = len(self.roller.episodes.kept)
        segment = self.collect_game(partial(self._act, actor, opponent), steps)
        seats = segment.extras.pop(SEAT)
        first_row = max(steps_before, self.roller.vector_steps - len(seats))
        for episode in self.roller.episodes.kept[episodes_before:]:
            row = episode.ended_at - first_row - 1
            if row >= 0 and (seat := int(seats[row, episode.env])) != ALL_SEATS:
                self._returns.append(self.policy.spec.agent_returns(episode.info)[seat])
        is_theirs = _is_theirs(seats.to(segment.reward.device), segment.step.obs[TURN])
        obs = segment.step.obs | {ACTIVE: segment.step.obs[ACTIVE] & ~is_theirs[..., None]}
        return [segment._replace(step=segment.step._replace(obs=obs))]

    def update(self, stats: Mapping[str, float]) -> None:
        """Copy the policy if that is due, and keep the newest copies."""
        steps = int(stats["env_steps"])
        if not self.pool or steps // self.every_steps > max(self.pool) // self.every_steps:
            self.pool[steps] = self.policy.frozen_copy()
        self.pool = dict(list(self.pool.items())[-self.config.pool_size :])

    def metrics(self) -> Row:
        returns, self._returns = self._returns, []
        return {"self_play/return": fmean(returns) if returns else None, "self_play/pool_size": len(self.pool)}

    def get_extra_state(self) -> dict[str, Any]:
        pool = {steps: policy.snapshot() for steps, policy in self.pool.items()}
        return {"pool": pool, "seats": self.seats.clone(), "opponents": self.opponents.clone()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.seats, self.opponents = (state[name].to("cpu", copy=True) for name in ("seats", "opponents"))
        self.pool = {steps: self.policy.frozen_copy(saved) for steps, saved in state["pool"].items()}

    def _act(self, actor: Act, opponent: int | None, step: Step, memory: Tensor | None) -> Acted:
        if opponent is not None:  # draw the seats of the new games
            is_new = step.first.cpu()
            seats = torch.randint(len(self.policy.spec.agents), is_new.shape)
            seats = seats.where(torch.rand(is_new.shape) < self.config.share, ALL_SEATS)
            self.seats = seats.where(is_new, self.seats)
            self.opponents = self.opponents.where(~is_new, opponent)
        action, after, extras = actor(step, memory)
        is_theirs = _is_theirs(self.seats, step.obs[TURN].cpu())
        for key in self.opponents[is_theirs].unique().tolist():
            past = self.pool.get(key) or self.pool[min(self.pool)]  # it may have been dropped in mid-game
            games = (is_theirs & (self.opponents == key)).nonzero()[:, 0].to(step.first.device)
            noise = past.noise((len(games),), torch.default_generator)
            theirs, their_memory, _ = past.act(*index_tensors((step, memory), games), noise)
            action = {name: part.index_put((games,), theirs[name]) for name, part in action.items()}
            if after is not None and their_memory is not None:
                after = after.index_put((games,), their_memory)
        return action, after, extras | {SEAT: self.seats}


def _is_theirs(seats: Tensor, turn: Tensor) -> Tensor:
    return (seats != ALL_SEATS) & (turn != seats)
