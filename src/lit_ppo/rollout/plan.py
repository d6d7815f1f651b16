"""What a fit reads from the datamodule when it starts, the sizes that follow from it, and the limits on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lit_ppo.algorithms.targets import TargetConfig
from lit_ppo.envs.spaces.layout import Layout, Spec, choices_of, shape_of, width_of
from lit_ppo.networks.policy import Policy, PolicySpec
from lit_ppo.support.errors import BadInput
from lit_ppo.support.memory_limit import memory_limit

BYTES_PER_STEP = 128  # flags, rewards, values, targets and indices, beside the observation and the action
VALUED_AT_ONCE = 2**22  # the input numbers in one call of the critic, when `value_batch_size` is auto
LONGEST_EPISODE = 50_000  # that is held until it ends
COPIES_WHILE_QUEUEING = 4
BYTES_PER_SLOT = 24  # a priority, and its place in the tree
COPIES_WHILE_SAVING = 3
MINIBATCH_STEPS, FEWEST_MINIBATCHES, MOST_MINIBATCHES = 128, 4, 16  # when `num_minibatches` is auto


@dataclass(frozen=True)
class Plan:
    """The settings of one fit, on one rank. A source whose constructor has an argument `run_plan` gets it.

    Attributes:
        minibatches: The number in a pass, by team.
        has_fixed_size: Whether every rollout has the same size, which a game's do not.
        fixed_order: Whether teams that are updated in turn keep their order.
        value_batch_size: The key of that name, or None for `auto`. `targets_for` resolves it.
        longest_episode: The most steps of an unfinished episode that each env could hold in memory.
        limits: The reward signals' limits on an episode's sum of an info key.
        task: The keys that an episode's returns depend on, with their values.
    """

    total_steps: int
    num_envs: int
    rollout_steps: int
    passes: int
    targets: TargetConfig
    minibatches: Mapping[str, int] = field(default_factory=dict)
    has_fixed_size: bool = True
    fixed_order: bool = False
    value_batch_size: int | None = None
    longest_episode: int = LONGEST_EPISODE
    limits: Mapping[str, float] = field(default_factory=dict)
    task: Mapping[str, Any] = field(default_factory=dict)

    @property
    def chunk_length(self) -> int:
        return self.targets.chunk_length

    def targets_for(self, policy: Policy) -> TargetConfig:
        size = self.value_batch_size or steps_valued_at_once(policy.spec.env_spec)
        return replace(self.targets, value_batch_size=size)


def bytes_per_step(spec: PolicySpec, policy: Policy | None = None, chunk_length: int = 1) -> int:
    """Count the bytes of one env's step. With several actor-critics, that includes the copy for each."""
    streams = ({"": (spec.env_spec, 1)} | spec.streams).values()
    memory = 0 if policy is None else 2 * _memory_bytes(policy, chunk_length)
    return sum(n * (BYTES_PER_STEP + _bytes(spaces, action_copies=3)) for spaces, n in streams) + memory


def check_rollout_fits(step_bytes: int, num_envs: int, rollout_steps: int) -> None:
    memory, whose = memory_limit()
    if (needed := step_bytes * num_envs * rollout_steps) > memory // 2:
        raise BadInput(
            f"data.num_envs x data.rollout_steps = {num_envs:,} x {rollout_steps:,} needs about "
            f"{needed / 2**30:,.1f} GiB a rollout. The limit is half of {whose}: {memory / 2 / 2**30:.1f} GiB."
        )


def bytes_per_replayed_step(policy: Policy, chunk_length: int) -> int:
    flag_and_returns = 9
    return _bytes(policy.spec.env_spec, action_copies=1) + _memory_bytes(policy, chunk_length) + flag_and_returns


def check_replay_fits(key: str, capacity: int, step_bytes: int, replays: int = 1) -> None:
    """Refuse a replay that would not fit in memory. All ranks' `replays` count, since rank 0 gathers them to save."""
    memory, whose = memory_limit()
    size = (step_bytes + BYTES_PER_SLOT) * capacity * replays
    limit = memory // COPIES_WHILE_SAVING
    if size > limit:
        where = f" over {replays} ranks" if replays > 1 else ""
        raise BadInput(
            f"{key} = {capacity:,} needs {size / 2**30:,.1f} GiB{where}. The limit is a third of {whose}, "
            f"since saving makes copies: {limit / 2**30:.1f} GiB."
        )


def longest_episode(step_bytes: int, num_envs: int) -> int:
    return min(LONGEST_EPISODE, memory_limit()[0] // 2 // (COPIES_WHILE_QUEUEING * step_bytes * num_envs))


def steps_valued_at_once(spec: Spec) -> int:
    actions = {} if spec.action is None else Layout(spec.action, "action").leaves  # the actor is evaluated with it
    width = max(sum(map(width_of, leaves.values())) for leaves in (spec.leaves, actions))
    return min(max(VALUED_AT_ONCE // max(width, 1), 1), 4096)


def default_minibatches(rollout_size: int, chunk_length: int) -> int:
    """Many small updates learn the most from a rollout, until they get too noisy."""
    wanted = rollout_size // max(MINIBATCH_STEPS, chunk_length)
    return min(max(wanted, FEWEST_MINIBATCHES), MOST_MINIBATCHES)


def count_minibatches(steps: int, streams: int, length: int, count: int, size: int | None) -> int:
    """Return the number of minibatches in a pass: `count`, or as many as are needed for at most `size` steps each."""
    chunks = math.ceil(steps / length) * streams
    if size is not None:
        if size < length:
            raise BadInput(f"data.minibatch_size is {size}, less than one chunk of data.chunk_length = {length}.")
        return math.ceil(chunks / (size // length))
    if count > chunks:
        what = "steps" if length == 1 else f"chunks of data.chunk_length = {length}"
        raise BadInput(
            f"data.num_minibatches is {count}, but data.num_envs x data.rollout_steps gives only {chunks} {what} "
            "a rollout."
        )
    return count


def _memory_bytes(policy: Policy, chunk_length: int) -> int:
    """Count a step's share of the stored memory."""
    return 4 * math.prod(policy.memory_shape or [0]) // (1 if policy.records_memory else chunk_length)


def _bytes(spec: Spec, action_copies: int) -> int:
    """Count the bytes of the observation, the action and its mask."""
    actions = [] if spec.action is None else list(Layout(spec.action, "action").leaves.values())
    seen, action = (
        sum(math.prod(shape_of(leaf)) * Layout(leaf, "obs").dtypes["obs"].itemsize for leaf in leaves)
        for leaves in (spec.leaves.values(), actions)
    )
    return seen + action_copies * action + sum(sum(choices_of(leaf)) for leaf in actions)
