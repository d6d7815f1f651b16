"""Turning a rollout back into a segment, for an estimator that runs again at each pass."""

from operator import itemgetter

from lit_ppo.networks.chunk_memory import memory_after
from lit_ppo.networks.policy import Policy
from lit_ppo.support.trees import map_tensors, rows_where
from lit_ppo.types import Batch, Segment, Step


def rebuild_segment(policy: Policy, rollout: Batch) -> Segment:
    """Rebuild as much of a segment as `Targets.estimate` reads."""
    step, columns, memory = rollout.step, rollout.extras, rollout.memory
    ended, last = columns["terminated"] | columns["truncated"], map_tensors(itemgetter(-1), step)
    extras = {f"sample/{name}": part for name, part in rollout.action.items()} | {"log_prob": rollout.log_prob}
    final_obs = {name: part[-1].clone() for name, part in columns["next_obs"].items()}
    for name, part in final_obs.items():  # after a termination, the observation may be outside its space
        part[columns["terminated"][-1]] = last.obs[name][columns["terminated"][-1]]
    # Inactive steps at the end either follow an episode's end, or are copies of the step that comes next.
    is_over = ended.gather(0, step.active.cumsum(0).argmax(0, keepdim=True))[0]
    if memory is None:
        after = None
    elif rollout.memory_every == 1:
        extras["memory"] = memory
        after = rows_where(last.active, policy.remember(last, memory[-1]), memory[-1])
    else:
        last_chunk = slice((len(memory) - 1) * rollout.memory_every, None)
        after = memory_after(policy, map_tensors(itemgetter(last_chunk), step), memory[-1])
    return Segment(
        step=step,
        action={},
        **{name: columns[name] for name in ("reward", "terminated", "truncated")},
        infos=columns,
        extras=extras,
        ended_obs=map_tensors(itemgetter(ended), columns["next_obs"]),
        start_memory=None if memory is None else memory[0],
        final_step=Step(final_obs, is_over & ~last.active, last.active),
        final_memory=after,
    )
