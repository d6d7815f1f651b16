"""The seams: subclass one, and name your class in the config. `types.py` says what the letters in shapes mean."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from types import MappingProxyType
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import TransformedDistribution

from lit_ppo.core.actions import ActionScaler
from lit_ppo.core.plugin_state import fit_buffers
from lit_ppo.core.trees import map_tensors, tensors_in, tensors_like
from lit_ppo.core.types import Batch, Output, Row, Segment
from lit_ppo.support.errors import BadInput


class Plugin(nn.Module):
    """The base of all seams. Parameters are trained with the policy's. Buffers, and attributes that hold data, are
    saved and restored on each rank."""

    name: str  # from the config
    policy: Any  # the networks that it serves, from `setup` on. Heads and memories are part of them, and have none
    columns: tuple[str, ...] = ()  # to put in `batch.extras`: reward, terminated, truncated, next_obs or an info key
    info_keys: tuple[str, ...] = ()  # entries of the envs' `info` to put in `segment.infos`
    reductions: Mapping[str, Callable] = MappingProxyType({})  # how to pool a metric over ranks, if not by its mean

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(fit_buffers)

    def setup(self) -> None:
        """Build whatever depends on the spaces or on the networks, which are in `self.policy`."""

    def update(self, stats: Mapping[str, float]) -> None:
        """React to a rollout, before it is trained on. `stats` are the same on all ranks."""

    def metrics(self) -> Row:
        """Return numbers to log at the epoch's end."""
        return {}

    def drop_unfinished(self) -> None:
        """Forget the episodes that were under way, because a resume has to start new ones."""


class ActionHead(Plugin):
    """Turns features into a distribution over one part of the action, and a sample into what the env takes."""

    spaces: tuple[type[Space], ...] = ()  # the kinds that it serves; by default every part of the action
    noise_steps: int = 128  # the most steps that one call of `noise` is asked for

    def __init__(self, space: Any, features: int) -> None:
        super().__init__()
        self.space, self.scaler = space, ActionScaler(space)

    def forward(self, features: Tensor, mask: Tensor | None) -> Any:
        """Map [..., F] features and a [..., choices] mask to a distribution, such as any of `torch.distributions`."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(features, mask).")

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draw [*shape, ...] noise for `sample`, many steps ahead. That is faster than a draw at each step."""
        return torch.empty(*shape, 0)

    def sample(self, distribution: Any, noise: Tensor) -> Tensor:
        return distribution.sample()

    def greedy(self, distribution: Any) -> Tensor:
        if type(distribution) is TransformedDistribution:  # it has no mode, so transform that of its base
            return reduce(
                lambda x, transform: transform(x), distribution.transforms, self.greedy(distribution.base_dist)
            )
        return distribution.mode

    def to_env(self, sample: Tensor) -> Any:
        """Rescale [-1, 1] to a Box and clip to its bounds, or add a discrete space's `start` to a choice."""
        return self.scaler.to_env(sample)

    def from_env(self, action: Tensor) -> Tensor:
        """Undo `to_env` for [L, M, ...] actions."""
        if isinstance(action, dict):
            raise BadInput(f"{type(self).__name__} serves the whole action, so it must define its own from_env.")
        return self.scaler.from_env(action)


class Memory(Plugin):
    """A recurrent layer with `size` outputs. Its state goes in and comes out, and is any tree of tensors."""

    is_large: bool = False  # whether to store the state once a chunk, at the cost of computing it a second time

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size

    def initial_state(self) -> Any:
        """Return one stream's state at the start of an episode, with no batch dimension."""
        return torch.zeros(self.size)

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Map [M, inputs] and a state of [M, ...] to [M, size] and the next state."""
        raise NotImplementedError(f"{type(self).__name__} must define step(x, state) or forward(x, first, state).")

    def forward(self, x: Tensor, first: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Map a chunk of [L, M, inputs] to [L, M, size] and its last state. Reset the state where `first` is true."""
        starts, outputs = map_tensors(lambda part: part.to(x.device), self.initial_state()), []
        for inputs, is_first in zip(x, first, strict=True):
            pairs = zip(tensors_in(starts), tensors_like(starts, state), strict=True)
            kept = iter([torch.where(is_first.view(-1, *[1] * start.dim()), start, part) for start, part in pairs])
            output, state = self.step(inputs, map_tensors(lambda _: next(kept), starts))  # noqa: B023
            outputs.append(output)
        return torch.stack(outputs), state


class RewardSignal(Plugin):
    """A further reward, for training only. It never counts in a logged return, an evaluation or a replay."""

    weight: float = 1.0  # of its reward in the one that is trained on, or with a value head, of its advantage
    value_head: bool = False  # whether the critic predicts its return separately
    gamma: float | None = None  # that head's discount; by default `data.gamma`
    episodic: bool = True  # whether that head's return ends with the episode
    shared: bool = False  # whether one instance serves all actor-critics, rather than one each
    limits: Mapping[str, float] = MappingProxyType({})  # the most that an episode may total, by info key

    def reward(self, segment: Segment) -> Tensor:
        """Return the reward of each step, [T, B]. It is called once for each rollout, without gradients."""
        raise NotImplementedError(f"{type(self).__name__} must define reward(segment).")

    def adjust_advantage(self, rollout: Batch) -> Tensor:
        """Return the [T, B] advantage to train on. `rollout.advantage` and `rollout.signals` are standardised."""
        return rollout.advantage

    def loss(self, batch: Batch, output: Output) -> Tensor | None:
        """Return a term to add to PPO's loss: a scalar, or [L, M] with a value for each step."""
        return None


class LossTerm(Plugin):
    """A term to add to PPO's loss. A function or a plain module with the arguments of `forward` works too."""

    def add_columns(self, segment: Segment) -> dict[str, Tensor]:
        """Return [T, B, ...] tensors for `batch.extras`. It is called once for each rollout, without gradients."""
        return {}

    def forward(self, batch: Batch, output: Output, policy: Any) -> Tensor:
        """Return a scalar, or [L, M] with a value for each step."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(batch, output, policy).")


class Estimator(Plugin):
    """Computes advantages and value targets. It is called for the reward, and for each signal with a value head."""

    gae_lambda: float = 0.95  # `data.gae_lambda` is put here when a fit starts
    has_own_lambda: bool = False  # true if the subclass or its constructor has set it, and then it stays
    each_pass: bool = False  # whether to estimate again before each later pass, with the weights as they then are

    def forward(self, reward: Tensor, value: Tensor, discount: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        """Return the advantage and the target, both [T, B].

        Args:
            reward: [T, B]. On truncation it includes the bootstrap, gamma * V(final observation).
            value: [T + 1, B], in the reward's units. The last row is the value of the step after the rollout.
            discount: [T, B]: gamma, or 0 at an episode's last step, or 1 at an inactive step.
            log_ratio: [T, B]: the action's log-probability now, minus that under the policy that acted.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(reward, value, discount, log_ratio).")


class Schedule(Plugin):
    """Sets the learning rate, or any other number of the model, as training goes on."""

    interval: str = "pass"  # `observe` and `forward` are called after each "pass", or after each "step"

    def forward(self, initial: float, progress: float) -> float:
        """Return the value to use, given the configured one and the share of `data.total_steps` before this epoch."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(initial, progress).")

    def observe(self, stats: Mapping[str, float]) -> None:
        """Take in the interval's mean of each recorded term over all ranks, such as `ppo/approx_kl`."""


class RolloutSource(Plugin):
    """Collects each epoch's experience. This base class takes a fixed number of steps in each env."""

    roller: Any  # this rank's `Roller`, from `setup` on

    @property
    def env_steps(self) -> int:
        """A running count of this rank's steps, for `data.total_steps`."""
        return self.roller.env_steps

    def collect(self, actor: Callable, steps: int) -> list[Segment]:
        """Step the envs with `actor`, the policy for the roller. Return one segment, or one for each actor-critic."""
        self.roller.policy = actor
        return [self.roller.roll(steps)]

    def select(self, rollouts: dict[str, Batch]) -> dict[str, Batch]:
        """Choose what to train on, from the segments with their advantages, by actor-critic."""
        return rollouts


class BatchSource(Plugin):
    """Yields further batches after PPO's passes. Each actor-critic has an instance of its own."""

    max_batches: int = 0  # the most that it yields in an epoch, which Lightning must know beforehand
    is_large: bool = False  # whether to leave its state out of `best.ckpt`

    def add(self, segment: Segment) -> None:
        """Take in the epoch's segment, before any update."""

    def batches(self, rollout: Batch, generator: torch.Generator) -> Iterator[Any]:
        """Yield the same number of batches on every rank. Each is trained on before the next is asked for."""
        raise NotImplementedError(f"{type(self).__name__} must define batches(rollout, generator).")

    def loss(self, batch: Any) -> Tensor:
        """Return a scalar loss. Without this method, a `Batch` gets PPO's loss and a `ReplayBatch` self-imitation's."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(batch), or yield a Batch or a ReplayBatch.")
