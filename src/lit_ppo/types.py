"""The records that flow from the envs to the loss: `Step` -> `Segment` -> `Batch`.

Time comes first in every shape:

    T  steps in a rollout        B  streams: one for each env, and for each agent that shares the policy
    L  steps in a chunk          M  chunks in a minibatch

Observations and actions are dicts of tensors by path (see `envs/spaces/layout.py`), in the env's dtypes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lit_ppo.networks.distributions import Joint
    from lit_ppo.seams import BatchSource

Tensors = dict[str, Tensor]
Row = dict[str, float | None]  # metrics by name; None is a column with no value in this epoch


class Step(NamedTuple):
    """What a policy sees: [B] while acting, [T, B] in a segment, and [L, M] in a batch."""

    obs: Tensors
    first: Tensor  # true at an episode's first step
    active: Tensor  # false in padding, and at the step that a next-step autoreset spends on resetting
    action_mask: Tensor | None = None  # [..., choices], true where legal (see `masks.py`); None if there is no mask
    team: str = ""  # the name of the actor-critic that it is for, if there are several

    def with_mask(self, choices: int) -> "Step":
        """Return the step with a mask that allows every choice, unless it has one."""
        if self.action_mask is not None or not choices:
            return self
        return self._replace(action_mask=self.first.new_ones(*self.first.shape, choices))


class Segment(NamedTuple):
    """T steps of B envs. Index t holds an observation, the action taken there, and the reward for that action."""

    step: Step
    action: Tensors  # as it went to the env
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    infos: Tensors  # the entries of `info` that were asked for, and 0 where an env gave none
    extras: Tensors  # what else the policy returned, by path: {"a": {"b": x}} is under "a/b"
    ended_obs: Tensors  # [K, ...]: the final observation of each episode that ended, in the order of `ended.nonzero()`
    start_memory: Any
    final_step: Step  # [B]: where the next segment starts
    final_memory: Any
    # [T, B]: where an episode was truncated and the env did not show all of its final observation. None if nowhere
    unseen_end: Tensor | None = None

    @property
    def ended(self) -> Tensor:
        return self.terminated | self.truncated

    @property
    def cost(self) -> Tensor:
        return self.infos["cost"]

    @property
    def sample(self) -> Tensors:
        """The actions as they were drawn, before rescaling and clipping. They become `Batch.action`."""
        return {name.removeprefix("sample/"): part for name, part in self.extras.items() if name.startswith("sample/")}

    @property
    def next_obs(self) -> Tensors:
        """The observation that each action led to, [T, B, ...]. After an episode's last step, it is its final one."""
        flat = self.next_obs_at(torch.ones_like(self.terminated), self.step.obs)
        return {name: part.unflatten(0, self.reward.shape) for name, part in flat.items()}

    def next_obs_at(self, where: Tensor, names: Iterable[str]) -> Tensors:
        """Return some entries of `next_obs[where]`, without building the rest."""
        time, env = where.nonzero().unbind(1)
        is_last = time == len(where) - 1
        # Use indices, since each use of a boolean mask would make the host wait for the GPU.
        last = is_last.nonzero()[:, 0]
        ending = self.ended[where].nonzero()[:, 0]
        wanted = where[self.ended].nonzero()[:, 0]
        found = {name: self.step.obs[name][time + ~is_last, env] for name in names}
        for name, part in found.items():
            part[last] = self.final_step.obs[name][env[last]]
            part[ending] = self.ended_obs[name][wanted]
        return found


class SignalTargets(NamedTuple):
    """The value, target and advantage of a reward signal that has its own value head, as in `Batch`."""

    value: Tensor
    target: Tensor
    advantage: Tensor


class Batch(NamedTuple):
    """Steps with their targets: [T, B] for a whole rollout, and [L, M] for a minibatch."""

    step: Step
    memory: Tensor | None  # in a rollout, from before each step; in a minibatch, [M, ...] from before each chunk
    action: Tensors  # as it was drawn, before rescaling and clipping
    log_prob: Tensor  # under the policy that acted
    value: Tensor  # the critic's output when the advantage was computed
    target: Tensor  # what the critic should output
    advantage: Tensor
    loss_weight: Tensor  # each step's weight in `mean`
    signals: dict[str, SignalTargets] = {}  # noqa: RUF012 (never changed in place)
    extras: dict[str, Any] = {}  # noqa: RUF012 (the columns that plug-ins ask for)
    memory_every: int = 1  # the steps between a rollout's stored memories; above 1 only for a large memory
    is_last: bool = False  # whether it ends its team's passes, so that accumulated gradients wait no longer

    def mean(self, per_step: Tensor) -> Tensor:
        """Average over the active steps. Once DDP has averaged the gradients, that is the mean over all ranks."""
        return (per_step * self.loss_weight).sum()


class ReplayBatch(NamedTuple):
    """[L, M] steps of past episodes, for the self-imitation loss."""

    step: Step
    memory: Tensor | None  # [M, ...], from before each chunk
    action: Tensors
    returns: Tensor  # the discounted return that followed, in the critic's units
    weight: Tensor  # the importance weight
    set_priorities: Callable[[Tensor], None]  # takes the new priorities back to the replay
    is_full: bool = True  # false while the replay holds less than a batch
    scale: Tensor | float = 1.0  # the largest absolute return so far, in the critic's units
    min_advantage: float = 0.0  # if above 0, even steps that do not beat the critic are imitated
    is_last: bool = False  # as in `Batch`


class SourceBatch(NamedTuple):
    """A batch from a `BatchSource` that has a loss of its own, together with that source."""

    source: "BatchSource"
    data: Any
    is_last: bool = False  # as in `Batch`


class EarlyEnd:
    """Takes a batch's place if gradients are still accumulated when `target_kl` or a source stops the updates early."""


AnyBatch = Batch | ReplayBatch | SourceBatch


@dataclass
class Output:
    """A policy's output for [...] steps."""

    distribution: "Joint"  # with `log_prob(action)`, `entropy()` and `kl(other)`, all [...], and its `parts` by path
    value: Tensor  # [...], in the critic's units
    features: Tensor  # [..., F]: the actor's last hidden layer, which is also the critic's in a shared network
    signal_values: Tensors  # the output of each reward signal's value head, by name
    prediction: Tensor  # [..., K]: the value head's output, from which `value` is read

    @property
    def cost_value(self) -> Tensor | None:
        return self.signal_values.get("cost")


def with_suffix(name: str, suffix: str) -> str:
    """Name a metric or a saved part for one of several actor-critics. With only one, there is no suffix."""
    return f"{name}/{suffix}" if suffix else name
