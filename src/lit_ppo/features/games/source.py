"""The rollout source of a turn-based game."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_ppo.features.games.chains import Rows, own_moves
from lit_ppo.rollout.collector import collect_from
from lit_ppo.seams import RolloutSource
from lit_ppo.support.distributed import gather
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.support.trees import as_tensors, map_tensors
from lit_ppo.toolkit import Plan
from lit_ppo.types import Batch, Segment


def collect_game(source: RolloutSource, actor: Callable, steps: int) -> Segment:
    segment, *others = collect_from(source, actor, steps)
    if others or segment.step.team:
        raise BadInput("In a turn-based game, data.rollout_source must return the roller's one segment from collect.")
    return segment


class Turns(RolloutSource):
    """Wraps another source, and turns its segment into the players' own moves, with a segment for each team.

    Args:
        whole_games: Whether a move waits for its game's end, rather than for the player's next turn.
    """

    def __init__(self, source: RolloutSource, whole_games: bool, run_plan: Plan) -> None:
        super().__init__()
        self._collect, self._select = partial(collect_game, source), source.select  # the source is saved on its own
        self.whole_games = whole_games
        self.longest = run_plan.longest_episode
        self._targets_for = run_plan.targets_for
        self.waiting: dict[str, Rows | None] = {}
        self.lengths: dict[str, int] = {}

    def collect(self, actor: Callable, steps: int) -> list[Segment]:
        """Collect until some move is ready to train on. Ranks may loop unequally often, so use no collective here."""
        while True:
            joint = self._collect(actor, steps)
            parts, length = self.policy.split({"": joint}), self.policy.spec.steps_per_stream(steps)
            segments = [self._own_moves(parts[team], joint.step.first[0], length) for team in self.policy.teams]
            if any(own.step.active.any() for own in segments):
                return segments

    def select(self, rollouts: dict[str, Batch]) -> dict[str, Batch]:
        """Repeat the last row, which is padding, up to the longest rollout of any rank so far.

        All ranks need the same number of minibatches, and each new shape would make a compiled loss compile again.
        """
        lengths = gather({team: max(len(own.loss_weight), self.lengths.get(team, 0)) for team, own in rollouts.items()})
        for team, rollout in rollouts.items():
            self.lengths[team] = longest = max(own[team] for own in lengths)
            if longest > (length := len(rollout.loss_weight)):
                rows = torch.arange(longest, device=rollout.loss_weight.device).clamp(max=length - 1)
                rollouts[team] = map_tensors(itemgetter(rows), rollout)
        return self._select(rollouts)

    def drop_unfinished(self) -> None:
        self.waiting, self.lengths = {}, {}

    def _own_moves(self, segment: Segment, is_new_game: Tensor, min_length: int) -> Segment:
        team = segment.step.team
        segment = segment._replace(extras=segment.extras | {"log_prob": self._log_prob(segment)})
        waiting = as_tensors(self.waiting.get(team), self.policy.device)
        if waiting is not None:
            # A game that a source has dropped by resetting the envs has no next turn to wait for.
            goes_on = ~is_new_game.repeat_interleave(self.policy.indices[team].size)
            zeros = torch.zeros_like(waiting["reward"])  # after a resume, the plug-ins may ask for other infos
            waiting["step"] = waiting["step"]._replace(active=waiting["step"].active & goes_on)
            waiting["infos"] = {key: waiting["infos"].get(key, zeros) for key in segment.infos}
        segment, waiting = own_moves(segment, waiting, min_length, self.whole_games)
        self.waiting[team] = waiting
        if self.whole_games and waiting is not None and len(waiting["reward"]) > self.longest:
            raise TrainingError(
                f"A game has not ended after {self.longest:,} moves of one player, the most that data.whole_episodes "
                "holds. Give the env a time limit, or turn data.whole_episodes off."
            )
        return segment

    @torch.no_grad()
    def _log_prob(self, segment: Segment) -> Tensor:
        """Compute the moves' log-probabilities now, since the policy changes before a waiting move is trained on."""
        policy: Any = self.policy.teams[segment.step.team]
        log_prob = torch.zeros_like(segment.reward)
        for index in segment.step.active.nonzero().split(self._targets_for(self.policy).value_batch_size):
            if len(index):
                at = itemgetter(tuple(index.T))
                step, memory, sample = map_tensors(at, (segment.step, segment.extras.get("memory"), segment.sample))
                log_prob[tuple(index.T)] = policy(step, memory, with_critic=False).distribution.log_prob(sample).float()
        return log_prob
