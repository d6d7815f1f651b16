"""Splitting the steps of a game into each player's own sequence of moves.

A move's reward is all that the player gets until its next turn or the end of its game, and the move bootstraps from
that next turn. Estimators, losses, memory and replay then see an ordinary single-agent stream.
"""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from lit_ppo.algorithms.returns import discounted_returns
from lit_ppo.support.trees import concat, map_tensors, rows_where
from lit_ppo.types import Segment

Rows = dict[str, Any]  # these fields of a segment, [T, B, ...]
FIELDS = ("step", "action", "extras", "reward", "terminated", "truncated", "infos")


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
    rows = concat([waiting, {name: getattr(segment, name) for name in FIELDS}])
    rows, ending = _credit(rows)
    moved, ended = rows["step"].active, rows["terminated"] | rows["truncated"]
    count, ready = moved.sum(0), (moved.cumsum(0) * ended).amax(0)
    if not whole_games:  # only a stream's last move can lack a next turn
        ready = ready.maximum(count - (~segment.final_step.active).long())

    # `final_step` becomes one more row, and `times` lists each stream's moves and then that row.
    final = map_tensors(itemgetter(None), (segment.final_step, segment.final_memory))
    seen = [concat(pair) for pair in zip((rows["step"], rows["extras"].get("memory")), final, strict=True)]
    times = (~torch.cat([moved, torch.ones_like(moved[:1])])).long().argsort(dim=0, stable=True)

    def take(start: Tensor, stop: Tensor, length: int) -> tuple[Rows, Tensor]:
        turn = start + torch.arange(length, device=start.device)[:, None]
        return _gather(rows, ending, seen, times.gather(0, turn.minimum(stop)), is_move=turn < stop)

    own, ending_of_move = take(torch.zeros_like(ready), ready, max(int(ready.max()) + 1, min_length))
    memory = own["extras"].get("memory")
    chains = Segment(
        **own,
        ended_obs=map_tensors(itemgetter(ending_of_move[ending_of_move > 0] - 1), segment.ended_obs),
        start_memory=None if memory is None else memory[0],
        final_step=map_tensors(itemgetter(-1), own["step"]),
        final_memory=None if memory is None else memory[-1],
    )
    most_waiting = int((count - ready).max())
    return chains, take(ready, count, most_waiting)[0] if most_waiting else None


def _credit(rows: Rows) -> tuple[Rows, Tensor]:
    """Give each move the rewards and the ending that came before its player's next move.

    Also return each move's index into `ended_obs` plus 1, or 0 if no ending followed it.
    """
    moved, ended = rows["step"].active, rows["terminated"] | rows["truncated"]
    goes_on = ~ended & ~moved.roll(-1, 0)

    def total(column: Tensor) -> Tensor:
        terms = column.long() if column.dtype == torch.bool else column
        return (discounted_returns(terms, goes_on.to(terms.dtype)) * moved).to(column.dtype)

    totals = {name: total(rows[name]) for name in ("reward", "terminated", "truncated")}
    totals["infos"] = rows["infos"] | {"cost": total(rows["infos"]["cost"])}
    return rows | totals, total(ended.flatten().cumsum(0).view_as(ended) * ended)


def _gather(rows: Rows, ending: Tensor, seen: Any, time: Tensor, is_move: Tensor) -> tuple[Rows, Tensor]:
    """Take each stream's rows at `time`. Padding keeps an observation and an action, and has zeros for the rest."""
    streams = torch.arange(time.shape[1], device=time.device)
    step, memory = map_tensors(itemgetter((time, streams)), seen)
    # Padding has the action of another step, which its own mask might forbid.
    mask = None if step.action_mask is None else step.action_mask | ~is_move[..., None]
    extras = {name: part for name, part in rows["extras"].items() if name != "memory"}
    at = itemgetter((time.clamp(max=len(ending) - 1), streams))
    own: Rows = map_tensors(at, rows | {"step": None, "extras": extras})
    outcomes = {name: own[name] for name in ("reward", "terminated", "truncated", "infos")}
    own |= map_tensors(lambda part: rows_where(is_move, part, torch.zeros_like(part)), outcomes)
    own["step"] = step._replace(active=is_move, action_mask=mask)
    if "log_prob" in own["extras"]:
        own["extras"]["log_prob"] *= is_move
    if memory is not None:
        own["extras"]["memory"] = memory
    return own, at(ending) * is_move
