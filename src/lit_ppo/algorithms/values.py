"""Running the networks over a whole segment, without gradients.

Steps are evaluated independently if their memory was recorded while acting, and otherwise in chunks. At most `size`
steps go through the network at once. K is the number of the critic's outputs: one for the env's reward, and one for
each reward signal with a value head.
"""

from collections.abc import Callable, Iterator
from operator import call, itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.support.trees import Tree, map_tensors, rows_where
from lit_ppo.types import Batch, Output, Segment, Step, Tensors


class Evaluated(NamedTuple):
    log_prob: Tensor  # [T, B], of each sample
    outputs: Tensor  # [T, B, K], of the critic
    memory: Tensor | None  # from before each step if that was recorded, and otherwise from before each chunk


@torch.no_grad()
def evaluate(
    policy: ActorCritic,
    segment: Segment,
    size: int,
    chunk_length: int,
    with_critic: bool = True,
    call: Callable[..., tuple[Tensor, Tensor]] = call,
) -> Evaluated:
    # Write in place: small results kept between the slices' large activations would fragment the heap.
    results = (torch.empty_like(segment.reward), _zeros(policy, segment))
    columns = (segment.step, segment.sample, results)
    if is_recorded(segment):
        memory = segment.extras.get("memory")
        flat = map_tensors(lambda tensor: tensor.flatten(0, 1), (columns, memory))
        pieces = _slices(flat, segment.reward.numel(), size)
    else:
        memory = policy.chunk_memory(segment.step, segment.start_memory, chunk_length)
        pieces = _chunks(columns, memory, chunk_length, max(size // chunk_length, 1))
    for (step, sample, (log_prob, outputs)), state in pieces:
        log_prob[:], outputs[:] = call(_evaluate_piece, policy, step, state, sample, with_critic)
    return Evaluated(*results, memory)


def _evaluate_piece(
    policy: ActorCritic, step: Step, memory: Tensor | None, sample: Tensors, with_critic: bool
) -> tuple[Tensor, Tensor]:
    output = policy(step, memory, with_critic)
    return output.distribution.log_prob(sample), _stacked(output)


@torch.no_grad()
def value_of(policy: ActorCritic, step: Step, memory: Tensor | None, size: int) -> Tensor:
    """Return the values of [N] steps, as [N, K] in the units of the rewards that are trained on."""
    outputs = [_stacked(policy(*piece)) for piece in _slices((step, memory), len(step.first), size)]
    return denormalize(policy, torch.cat(outputs))


@torch.no_grad()
def truncation_bootstrap_value(policy: ActorCritic, segment: Segment, size: int) -> Tensor:
    """Return [T, B, K]: the value of the final observation where an episode was truncated, and 0 elsewhere."""
    value = _zeros(policy, segment)
    truncated = segment.truncated & ~segment.terminated
    if truncated.any():
        obs = map_tensors(itemgetter(truncated[segment.ended]), segment.ended_obs)
        active = truncated[truncated]
        final_step = Step(obs, first=~active, active=active)
        value[truncated] = value_of(policy, final_step, _memory_after(policy, segment, truncated, size), size)
    return value


def is_recorded(segment: Segment) -> bool:
    """Return whether the segment has each step's memory, or needs none."""
    return "memory" in segment.extras or segment.start_memory is None


def denormalize(policy: ActorCritic, outputs: Tensor) -> Tensor:
    pairs = zip([policy.value_normalizer, *policy.signal_normalizers.values()], outputs.unbind(-1), strict=True)
    return torch.stack([normalizer.inverse(output) for normalizer, output in pairs], dim=-1)


def rebuild_segment(policy: ActorCritic, rollout: Batch) -> Segment:
    """Turn a rollout back into as much of a segment as its targets need, for an estimator that runs at each pass."""
    step, columns, memory = rollout.step, rollout.extras, rollout.memory
    ended = columns["terminated"] | columns["truncated"]
    last = map_tensors(itemgetter(-1), step)
    extras = {f"sample/{name}": part for name, part in rollout.action.items()} | {"log_prob": rollout.log_prob}
    # After a termination, the observation may be outside its space.
    is_terminal = columns["terminated"][-1]
    final_obs = {name: rows_where(is_terminal, last.obs[name], part[-1]) for name, part in columns["next_obs"].items()}
    # Inactive steps at the end either follow an episode's end, or are copies of the step that comes next.
    is_over = ended.gather(0, step.active.cumsum(0).argmax(0, keepdim=True))[0]
    if memory is None:
        final_memory = None
    elif rollout.memory_every == 1:
        extras["memory"] = memory
        final_memory = rows_where(last.active, policy.remember(last, memory[-1]), memory[-1])
    else:
        last_chunk = map_tensors(itemgetter(slice((len(memory) - 1) * rollout.memory_every, None)), step)
        final_memory = next(policy.memory_at(last_chunk, memory[-1], [len(last_chunk.first)]))
    return Segment(
        step=step,
        action={},
        reward=columns["reward"],
        terminated=columns["terminated"],
        truncated=columns["truncated"],
        infos=columns,
        extras=extras,
        ended_obs=map_tensors(itemgetter(ended), columns["next_obs"]),
        start_memory=None if memory is None else memory[0],
        final_step=Step(final_obs, first=is_over & ~last.active, active=last.active),
        final_memory=final_memory,
    )


def _memory_after(policy: ActorCritic, segment: Segment, where: Tensor, size: int) -> Tensor | None:
    """Return the memory after the steps at which `where` is true, in the order of `where.nonzero()`."""
    if "memory" in segment.extras:
        steps = map_tensors(itemgetter(where), (segment.step, segment.extras["memory"]))
        return torch.cat([policy.remember(*piece) for piece in _slices(steps, int(where.sum()), size)])
    if segment.start_memory is None:
        return None
    times = where.any(1).nonzero()[:, 0].tolist()
    states = policy.memory_at(segment.step, segment.start_memory, [time + 1 for time in times])
    return torch.cat([state[where[time]] for time, state in zip(times, states, strict=True)])


def _chunks(columns: Tree, memory: Tensor, length: int, width: int) -> Iterator[tuple[Tree, Tensor | None]]:
    """Yield views of up to [length, width] steps, each with its memory."""
    for index, states in enumerate(memory):
        time = slice(index * length, (index + 1) * length)
        for start in range(0, len(states), width):
            streams = slice(start, start + width)
            yield map_tensors(itemgetter((time, streams)), columns), states[streams]


def _slices(tree: Tree, length: int, size: int) -> Iterator[Tree]:
    for start in range(0, length, size):
        yield tree if length <= size else map_tensors(itemgetter(slice(start, start + size)), tree)


def _stacked(output: Output) -> Tensor:
    return torch.stack([output.value, *output.signal_values.values()], dim=-1)


def _zeros(policy: ActorCritic, segment: Segment) -> Tensor:
    return segment.reward.new_zeros(*segment.reward.shape, 1 + len(policy.signal_normalizers))
