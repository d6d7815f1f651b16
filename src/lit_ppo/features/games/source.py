"""The rollout source of a turn-based game, which splits its steps into each player's own sequence of moves.

A move's reward is all that the player gets until its next turn or the end of its game, and the move bootstraps from
that next turn. Estimators, losses, memory and replay then see an ordinary single-agent stream.
"""

from functools import partial
from operator import itemgetter
from typing import TypedDict

import torch
from torch import Tensor

from lit_ppo import BadInput, Batch, RolloutSource, Segment, Step
from lit_ppo.features.agents.policy import MultiAgentPolicy
from lit_ppo.toolkit import (
    Act,
    Plan,
    Tensors,
    TrainingError,
    as_tensors,
    collect_from,
    concat,
    discounted_returns,
    evaluate,
    gather,
    index_tensors,
    map_tensors,
    rows_where,
)


class Rows(TypedDict):
    """The fields of a segment that have a row for each step, [T, B, ...]."""

    step: Step
    action: Tensors
    extras: Tensors
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    infos: Tensors


class GameSource(RolloutSource):
    """Wraps another source, which collects the game's steps."""

    policy: MultiAgentPolicy

    def __init__(self, source: RolloutSource) -> None:
        super().__init__()
        # The source is saved on its own, so it must not become a submodule.
        self._collect = partial(collect_from, source)
        self._select = source.select

    def collect_game(self, actor: Act, steps: int) -> Segment:
        segment, *others = self._collect(actor, steps)
        if others or segment.step.team:
            raise BadInput(
                "In a turn-based game, data.rollout_source must return the roller's one segment from collect."
            )
        return segment

    def select(self, rollouts: dict[str, Batch]) -> dict[str, Batch]:
        return self._select(rollouts)


class Turns(GameSource):
    """Turns the game's steps into the players' own moves, with a segment for each team.

    Attributes:
        whole_games: Whether a move waits for its game's end, rather than for the player's next turn.
        waiting: Each team's moves whose outcome is not known yet.
    """

    def __init__(self, source: RolloutSource, whole_games: bool, run_plan: Plan) -> None:
        super().__init__(source)
        self.whole_games = whole_games
        self.longest = run_plan.longest_episode
        self._targets_for = run_plan.targets_for
        self.drop_unfinished()

    def collect(self, actor: Act, steps: int) -> list[Segment]:
        """Collect until some move is ready to train on. Ranks may loop unequally often, so use no collective here."""
        while True:
            joint = self.collect_game(actor, steps)
            parts = self.policy.split({"": joint})
            length = self.policy.spec.steps_per_stream(steps)
            segments = [self._own_moves(parts[team], joint.step.first[0], length) for team in self.policy.teams]
            if any(segment.step.active.any() for segment in segments):
                return segments

    def select(self, rollouts: dict[str, Batch]) -> dict[str, Batch]:
        """Repeat the last row, which is padding, up to the longest rollout of any rank so far.

        All ranks need the same number of minibatches, and each new shape would have to be compiled.
        """
        lengths = gather({team: max(len(rollouts[team].loss_weight), self.lengths.get(team, 0)) for team in rollouts})
        for team, rollout in rollouts.items():
            self.lengths[team] = longest = max(of_rank[team] for of_rank in lengths)
            if longest > (length := len(rollout.loss_weight)):
                rows = torch.arange(longest, device=rollout.loss_weight.device).clamp(max=length - 1)
                rollouts[team] = index_tensors(rollout, rows)
        return super().select(rollouts)

    def drop_unfinished(self) -> None:
        self.waiting: dict[str, Rows | None] = {}
        self.lengths: dict[str, int] = {}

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

    def _log_prob(self, segment: Segment) -> Tensor:
        """Compute the moves' log-probabilities now, since the policy changes before a waiting move is trained on."""
        where = segment.step.active.nonzero(as_tuple=True)
        step, extras, reward = map_tensors(
            lambda part: part[where][None], (segment.step, segment.extras, segment.reward)
        )
        moves = segment._replace(step=step, extras=extras, reward=reward)  # as one row
        size = self._targets_for(self.policy).value_batch_size
        log_prob = evaluate(self.policy.teams[step.team], moves, size, chunk_length=1, with_critic=False).log_prob
        return torch.zeros_like(segment.reward).index_put(where, log_prob[0])


def own_moves(
    segment: Segment, waiting: Rows | None = None, min_length: int = 1, whole_games: bool = False
) -> tuple[Segment, Rows | None]:
    """Return a segment of each stream's moves, and the moves whose outcome is not known yet.

    Streams differ in their number of moves. Each is padded at its end with inactive copies of its next turn, so its
    last move bootstraps from that. The last row is always padding.

    Args:
        segment: One row for each step of the env. A stream is active where its player moved, but it may get a reward,
            or end, at any row.
        waiting: What the call for the previous segment returned.
        whole_games: Whether a move waits for its game's end, rather than for the player's next turn.
    """
    rows, ending = _credit(concat([waiting, {name: getattr(segment, name) for name in Rows.__annotations__}]))
    moved = rows["step"].active
    count = moved.sum(0)
    ready = (moved.cumsum(0) * (ending > 0)).amax(0)
    if not whole_games:  # only a stream's last move can lack a next turn
        ready = ready.maximum(count - (~segment.final_step.active).long())

    # `final_step` becomes one more row, and `times` lists each stream's moves and then that row.
    final_step, final_memory = index_tensors((segment.final_step, segment.final_memory), None)
    seen = (concat([rows["step"], final_step]), concat([rows["extras"].get("memory"), final_memory]))
    times = (~torch.cat([moved, torch.ones_like(moved[:1])])).long().argsort(dim=0, stable=True)

    def take(start: Tensor, stop: Tensor, length: int) -> tuple[Rows, Tensor]:
        turn = start + torch.arange(length, device=start.device)[:, None]
        return _gather(rows, ending, seen, times.gather(0, turn.minimum(stop)), is_move=turn < stop)

    moves, ending_of_move = take(torch.zeros_like(ready), ready, max(int(ready.max()) + 1, min_length))
    memory = moves["extras"].get("memory")
    chains = Segment(
        **moves,
        ended_obs=index_tensors(segment.ended_obs, ending_of_move[ending_of_move > 0] - 1),
        start_memory=None if memory is None else memory[0],
        final_step=index_tensors(moves["step"], -1),
        final_memory=None if memory is None else memory[-1],
    )
    most_waiting = int((count - ready).max())
    return chains, take(ready, count, most_waiting)[0] if most_waiting else None


def _credit(rows: Rows) -> tuple[Rows, Tensor]:
    """Give each move the rewards and the ending that came before its player's next move.

    Also return each move's index into `ended_obs` plus 1, or 0 if no ending followed it.
    """
    moved = rows["step"].active
    ended = rows["terminated"] | rows["truncated"]
    goes_on = ~ended & ~moved.roll(-1, 0)

    def total(column: Tensor) -> Tensor:
        terms = column.long() if column.dtype == torch.bool else column
        return (discounted_returns(terms, goes_on.to(terms.dtype)) * moved).to(column.dtype)

    credited = rows | {
        "reward": total(rows["reward"]),
        "terminated": total(rows["terminated"]),
        "truncated": total(rows["truncated"]),
        "infos": rows["infos"] | {"cost": total(rows["infos"]["cost"])},
    }
    return credited, total(ended.flatten().cumsum(0).view_as(ended) * ended)


def _gather(
    rows: Rows, ending: Tensor, seen: tuple[Step, Tensor | None], time: Tensor, is_move: Tensor
) -> tuple[Rows, Tensor]:
    """Take each stream's rows at `time`. Padding keeps an observation and an action, and has zeros for the rest."""
    streams = torch.arange(time.shape[1], device=time.device)
    step, memory = index_tensors(seen, (time, streams))
    # Padding has the action of another step, which its own mask might forbid.
    mask = None if step.action_mask is None else step.action_mask | ~is_move[..., None]
    at = itemgetter((time.clamp(max=len(ending) - 1), streams))

    def of_moves(column: Tensor) -> Tensor:
        taken = at(column)
        return rows_where(is_move, taken, torch.zeros_like(taken))

    extras = {name: at(part) for name, part in rows["extras"].items() if name != "memory"}
    if "log_prob" in extras:
        extras["log_prob"] *= is_move
    moves = Rows(
        step=step._replace(active=is_move, action_mask=mask),
        action=map_tensors(at, rows["action"]),
        extras=extras if memory is None else extras | {"memory": memory},
        reward=of_moves(rows["reward"]),
        terminated=of_moves(rows["terminated"]),
        truncated=of_moves(rows["truncated"]),
        infos=map_tensors(of_moves, rows["infos"]),
    )
    return moves, of_moves(ending)
