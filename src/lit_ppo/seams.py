"""The base classes of plug-ins. Subclass one, and name it in the config. `types.py` explains the letters in shapes."""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import reduce
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import TransformedDistribution
from torch.optim import Optimizer

from lit_ppo.envs.spaces.actions import ActionScaler
from lit_ppo.support.errors import BadInput
from lit_ppo.support.moments import Moments
from lit_ppo.support.trees import map_tensors, tensors_in, tensors_like
from lit_ppo.support.user_state import change_setting, fit_buffers, remember_settings
from lit_ppo.types import Batch, Output, Row, Segment, Tensors

if TYPE_CHECKING:
    from lit_ppo.networks.actor_critic import ActorCritic
    from lit_ppo.networks.policy import Policy
    from lit_ppo.rollout.plan import Plan
    from lit_ppo.rollout.roller import Roller


class Plugin(nn.Module):
    """The base class of all plug-ins.

    Its parameters are trained with the policy's. Its buffers, and attributes that hold data, are saved and restored on
    each rank.
    """

    name: str  # from the config
    policy: "ActorCritic"  # from `setup` on. The network's parts are inside it, and have no `policy`
    columns: tuple[str, ...] = ()  # to put in `batch.extras`: reward, terminated, truncated, next_obs or an info key
    info_keys: tuple[str, ...] = ()  # entries of the envs' `info` to put in `segment.infos`
    reductions: Mapping[str, Callable] = MappingProxyType({})  # how to pool a metric over ranks, if not by its mean

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(fit_buffers)

    def attach(self, name: str, policy: "Policy") -> None:
        """Take a name and a policy, and set up. A plug-in is made before the spaces, and so the policy, are known."""
        self.name = name
        object.__setattr__(self, "policy", policy)  # a plain assignment would make it a submodule, saved twice
        self.setup()
        remember_settings(self)

    def setup(self) -> None:
        """Build whatever depends on the spaces or on the networks, which are in `self.policy`."""

    def update(self, stats: Mapping[str, float]) -> None:
        """Update any state from a new rollout's statistics, before it is trained on. All ranks get the same `stats`."""

    def metrics(self) -> Row:
        """Return numbers to log at the epoch's end."""
        return {}

    def drop_unfinished(self) -> None:
        """Forget the unfinished episodes. It is called when a resume has to start new ones."""


class ActionHead(Plugin):
    """Turns features into a distribution over one part of the action, and a sample into what the env takes."""

    spaces: tuple[type[Space], ...] = ()  # the kinds of space that it is used for; by default all
    noise_steps: int = 128  # the largest number of steps that one call of `noise` draws for

    def __init__(self, space: Any, features: int) -> None:
        super().__init__()
        self.space = space
        self.scaler = ActionScaler(space)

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
    """A recurrent layer with `size` outputs. Its state, any tree of tensors, is passed in and returned."""

    is_large: bool = False  # store the state once a chunk, not at each step; it is then computed twice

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
        starts = map_tensors(lambda part: part.to(x.device), self.initial_state())
        outputs = []
        for inputs, is_first in zip(x, first, strict=True):
            pairs = zip(tensors_in(starts), tensors_like(starts, state), strict=True)
            kept = iter([torch.where(is_first.view(-1, *[1] * start.dim()), start, part) for start, part in pairs])
            output, state = self.step(inputs, map_tensors(lambda _: next(kept), starts))  # noqa: B023
            outputs.append(output)
        return torch.stack(outputs), state


class Body(Plugin):
    """The layers after the encoder and the memory. The constructor's first argument is the number of their inputs."""

    def forward(self, x: Tensor) -> Tensor:
        """Map [N, inputs] to [N, F] features, for the heads."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(x).")


class ValueHead(Plugin):
    """The critic's output and its loss. The constructor's first argument is F, the number of features.

    Values and targets are in the critic's units: standardised returns, unless `model.normalize_values` is false.
    """

    def forward(self, features: Tensor) -> Tensor:
        """Map [N, F] features to a prediction of [N, K], such as K quantiles or logits."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(features).")

    def value(self, prediction: Tensor) -> Tensor:
        """Map a prediction of [..., K] to the expected return, [...]."""
        return prediction.mean(-1)

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Map a prediction, [..., K], and its target, [...], to each step's loss. By default, the squared error."""
        raise NotImplementedError(f"{type(self).__name__} has no loss of its own.")


class RewardSignal(Plugin):
    """An extra reward, for training only. It never counts in a logged return, an evaluation or a replay."""

    weight: float = 1.0  # multiplies its reward, or with a value head, its advantage
    value_head: bool = False  # whether the critic predicts its return separately
    gamma: float | None = None  # the value head's discount; by default `data.gamma`
    episodic: bool = True  # whether the value head's return ends with the episode
    shared: bool = False  # whether one instance serves all actor-critics, rather than one each
    limits: Mapping[str, float] = MappingProxyType({})  # limits on an episode's sum of info keys, such as {"cost": 25}

    def follow_plan(self, plan: "Plan") -> None:
        """Read a fit's settings before it starts, such as its discount, `plan.targets.gamma`."""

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

    needs_actions: bool = False  # whether to leave it out for a central critic, which has none

    def add_columns(self, segment: Segment) -> dict[str, Tensor]:
        """Return [T, B, ...] tensors for `batch.extras`. It is called once for each rollout, without gradients."""
        return {}

    def forward(self, batch: Batch, output: Output, policy: "ActorCritic") -> Tensor:
        """Return a scalar, or [L, M] with a value for each step."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(batch, output, policy).")


class Estimator(Plugin):
    """Computes advantages and value targets. It is called for the reward, and for each signal with a value head."""

    gae_lambda: float = 0.95  # `data.gae_lambda`, unless the subclass sets its own
    _has_own_lambda: bool | None = None
    each_pass: bool = False  # whether to recompute the advantages with the current weights before each pass

    def default_to(self, gae_lambda: float) -> None:
        if self._has_own_lambda is None:
            is_own = "gae_lambda" in vars(self) or self.gae_lambda != Estimator.gae_lambda
            change_setting(self, "_has_own_lambda", is_own)
        if not self._has_own_lambda:
            change_setting(self, "gae_lambda", gae_lambda)

    def forward(self, reward: Tensor, value: Tensor, discount: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        """Return the advantage and the target, both [T, B].

        Args:
            reward: [T, B]. On truncation it includes the bootstrap, gamma * V(final observation).
            value: [T + 1, B], in the reward's units. The last row is the value of the step after the rollout.
            discount: [T, B]. It is gamma, or 0 at an episode's last step. At an inactive step, such as padding, it is
                1, because no time passes there.
            log_ratio: [T, B]: the action's log-probability now, minus that under the policy that acted.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(reward, value, discount, log_ratio).")


class Proximal(Plugin):
    """The policy that PPO's clipping keeps the updates near. In this base class, it is the one that acted."""

    policy: "Policy"  # type: ignore[assignment]  # of all teams

    def log_prob(self, batch: Batch, current: Tensor) -> Tensor:
        """Return the [L, M] log-probabilities of the batch's actions. `current` has those of the policy in training."""
        return batch.log_prob

    def weigh_advantage(self, batch: Batch, current: Tensor, proximal: Tensor) -> Tensor:
        """Return the [L, M] advantage, corrected for the steps having been taken by another policy than this one."""
        return batch.advantage

    def advantage_moments(self, team: str, signal: str, advantages: Tensor) -> Moments:
        """Return the moments to standardise this epoch's [N] advantages with. `signal` is "" for the env's reward."""
        return Moments.of(advantages)

    def after_step(self, stepped: Set[Tensor]) -> None:
        """React to an optimiser step, which has changed these weights."""


class Schedule(Plugin):
    """Sets the learning rate, or any other number of the model, as training goes on."""

    interval: str = "pass"  # `observe` and `forward` are called after each "pass", or after each "step"

    def forward(self, initial: float, progress: float) -> float:
        """Return the value to use. `initial` is the configured one, and `progress` goes from 0 to 1 over the run."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(initial, progress).")

    def observe(self, stats: Mapping[str, float]) -> None:
        """Receive the means of the last pass or step over all ranks, such as `ppo/approx_kl` and `loss/value`."""

    def adapt(self, value: Tensor, stats: Mapping[str, Tensor]) -> Tensor:
        """Return what `observe` and then `forward` would make of `value`, as a pure function of float64 scalars.

        With it, a schedule of the learning rate that observes each step can be inside the compiled loop.
        """
        raise NotImplementedError(f"{type(self).__name__} has no pure form.")


class RolloutSource(Plugin):
    """Collects each epoch's experience. This base class takes a fixed number of steps in each env."""

    policy: "Policy"  # type: ignore[assignment]  # of all agents
    roller: "Roller"  # this rank's, from `setup` on

    def attach_to(self, roller: "Roller", name: str, policy: "Policy") -> None:
        self.roller = roller
        self.attach(name, policy)

    @property
    def env_steps(self) -> int:
        """A running count of this rank's steps, for `data.total_steps`."""
        return self.roller.env_steps

    def collect(self, actor: Callable, steps: int) -> list[Segment]:
        """Step the envs with `actor` as the roller's policy. Return one segment, or one for each actor-critic."""
        self.roller.policy = actor
        return [self.roller.roll(steps)]

    def select(self, rollouts: dict[str, Batch]) -> dict[str, Batch]:
        """Choose what to train on. `rollouts` has each actor-critic's steps with their advantages."""
        return rollouts


class BatchSource(Plugin):
    """Yields further batches after PPO's passes. Each actor-critic has an instance of its own."""

    max_batches: int = 0  # the largest number of batches in an epoch, which Lightning must know beforehand
    is_large: bool = False  # whether to leave its state out of `best.ckpt`

    def add(self, segment: Segment) -> None:
        """Receive the epoch's segment, before any update."""

    def batches(self, rollout: Batch | None, generator: torch.Generator) -> Iterator[Any]:
        """Yield the same number of batches on every rank. Each is trained on before the next is asked for."""
        raise NotImplementedError(f"{type(self).__name__} must define batches(rollout, generator).")

    def loss(self, batch: Any) -> Tensor:
        """Return a scalar loss. Without this method, a `Batch` gets PPO's loss and a `ReplayBatch` self-imitation's."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(batch), or yield a Batch or a ReplayBatch.")


class UpdateRule(Optimizer):
    """An optimiser that changes each weight by itself. Unlike other optimisers of your own, it can be compiled."""

    state_names: tuple[str, ...] = ()  # the tensors that it keeps for each weight. They start as zeros of its shape

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Tensors, group: dict) -> None:
        """Change `weight` and `state` in place. `group` has the settings, of which "lr" may be a tensor."""
        raise NotImplementedError("An UpdateRule must define update(weight, gradient, state, group).")

    def state_of(self, weight: Tensor) -> Tensors:
        if not self.state[weight]:
            self.state[weight] = {name: torch.zeros_like(weight) for name in self.state_names}
        return self.state[weight]

    def step(self, closure: Callable | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self.update(weight, weight.grad, self.state_of(weight), group)
        return loss
