"""PPO (Schulman et al. 2017), with self-imitation (Oh et al. 2018) if the datamodule has a replay.

One Lightning epoch is one rollout, and one `training_step` is one gradient step. The methods below are in the order in
which an iteration uses them; `RolloutDataset.iteration` is the loop. The ties to Lightning are in `runtime/`.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

from torch import Generator, Tensor

from lit_ppo.algorithms.extra_losses import ExtraLosses
from lit_ppo.algorithms.losses import (
    approx_kl,
    clipped_surrogate,
    decoupled_surrogate,
    is_clipped,
    value_error,
    weighted,
)
from lit_ppo.algorithms.optim import OptimizerChoice, make_optimizers
from lit_ppo.algorithms.returns import build_estimator
from lit_ppo.algorithms.schedules import Schedules
from lit_ppo.algorithms.signals import Signals
from lit_ppo.algorithms.sil import SILConfig, imitation_error, loss_weights, shortfall_error
from lit_ppo.algorithms.targets import TargetConfig, Targets
from lit_ppo.features.ewma import EWMA
from lit_ppo.networks.config import NetworkConfig, PolicyConfig
from lit_ppo.networks.value_heads import has_own_loss
from lit_ppo.rollout.actor import Actor
from lit_ppo.runs.base import BaseModule
from lit_ppo.runs.building import build_policy
from lit_ppo.runs.settings import EWMAConfig, LagrangianConfig
from lit_ppo.seams import Estimator
from lit_ppo.support.errors import BadInput, number, positive, positive_or_none, section
from lit_ppo.support.moments import Moments
from lit_ppo.support.plugins import attach
from lit_ppo.types import AnyBatch, Batch, Output, ReplayBatch, Segment, SourceBatch


class PPO(BaseModule):
    """The actor-critic, its losses and its optimiser.

    Args:
        learning_rate: The learning rate at the start.
        anneal: Decay the learning rate linearly to 0 over `data.total_steps`.
        optimizer: The class path of a torch optimiser, or of a function that builds optimisers from the named
            parameters.
        clip_range: How far the probability ratio may move from 1 before the objective stops rewarding it.
        anneal_clip: Decay the clip range like the learning rate.
        value_clip: Clip the value loss: how far the critic's output may move from its value at the rollout before the
            loss stops rewarding the move.
        huber_delta: Use the Huber loss for the critic: errors larger than this count linearly rather than squared.
        entropy_coef: The weight of the entropy bonus.
        value_coef: The weight of the value loss.
        max_grad_norm: The gradient is scaled down if its norm is above this.
        target_kl: Stop the epoch's updates after a pass whose mean approximate KL divergence is above this.
        normalize_observations: Standardise Box observations, other than images, with running statistics.
        normalize_values: Have the critic predict standardised returns.
        network: The actor's and the critic's network. In Python, also a dict.
        sil: The self-imitation loss. In Python, also a dict.
        ewma: PPO-EWMA, which clips against a moving average of the policy. In Python, also a dict.
        lagrangian: PPO-Lagrangian, which keeps the mean cost of an episode under a limit. In Python, also a dict.
        extra_losses: Extra loss terms, by name. Each is `distill`, `magnet`, `symmetry`, a class path, or `{class_path:
            ..., init_args: {...}}`.
        compile: Compile acting, the advantages and the loss. It takes about a minute to start, and is then faster.
        signals: Extra rewards for training, by name. Each is `count`, `rnd`, or your own `RewardSignal`.
        estimator: The advantage estimator: `gae`, or your own `Estimator`.
        schedules: Schedules for the learning rate or any other number under `model`, by its key. Each is `{end: ...}`
            for a linear one, `adaptive_kl`, or your own `Schedule`.
    """

    columns: tuple[str, ...] = ()  # what a subclass wants in `batch.extras`, as in `Plugin.columns`

    def __init__(
        self,
        learning_rate: float = 1e-3,
        anneal: bool = True,
        optimizer: OptimizerChoice = "torch.optim.Adam",
        clip_range: float = 0.2,
        anneal_clip: bool = False,
        value_clip: float | None = None,
        huber_delta: float | None = None,
        entropy_coef: float = 0.0,
        value_coef: float = 0.5,
        max_grad_norm: float | None = 0.5,
        target_kl: float | None = None,
        normalize_observations: bool = True,
        normalize_values: bool = True,
        network: NetworkConfig = NetworkConfig(),  # noqa: B008 (never changed)
        sil: SILConfig = SILConfig(),  # noqa: B008
        ewma: EWMAConfig | None = None,
        lagrangian: LagrangianConfig | None = None,
        extra_losses: dict = {},  # noqa: B006
        compile: bool = False,
        signals: dict = {},  # noqa: B006
        estimator: str | dict | type[Estimator] = "gae",
        schedules: dict = {},  # noqa: B006
    ) -> None:
        super().__init__(compile)
        self.save_hyperparameters(logger=False)  # `Lifecycle` logs them without their secrets
        self.learning_rate = number("model.learning_rate", learning_rate)
        self.anneal = anneal
        self.clip_range = positive("model.clip_range", clip_range)
        self.anneal_clip = anneal_clip
        self.value_clip = positive_or_none("model.value_clip", value_clip)
        self.huber_delta = positive_or_none("model.huber_delta", huber_delta)
        self.entropy_coef = number("model.entropy_coef", entropy_coef)
        self.value_coef = number("model.value_coef", value_coef)
        self.max_grad_norm = positive_or_none("model.max_grad_norm", max_grad_norm)
        self.target_kl = positive_or_none("model.target_kl", target_kl)
        self.normalize_observations = normalize_observations
        self.normalize_values = normalize_values
        self.network = section("model.network", NetworkConfig, network)
        self.sil = copy(section("model.sil", SILConfig, sil or {}))  # a schedule may change it
        self.ewma = None if ewma is None else EWMA(section("model.ewma", EWMAConfig, ewma))
        self.extra_losses = ExtraLosses(extra_losses or {})
        implied = {} if lagrangian is None else section("model.lagrangian", LagrangianConfig, lagrangian).as_signal()
        self.signals = Signals(signals or {}, implied, taken=self.extra_losses.by_name)
        self.estimator = build_estimator(estimator)
        self._optimizer_choice, self._schedule_choices = optimizer, schedules or {}

    # From a rollout to its targets. Each dict has an entry for each actor-critic.

    def actor(self, generator: Generator) -> Actor:
        """Return the policy that collects one rollout.

        The observation statistics are refreshed here and then stay frozen, so that the first update's ratio is 1.
        """
        for policy in self.policy.actor_critics.values():
            policy.inputs.refresh()
        return Actor(self.policy, generator, self.compiled_act)

    def prepare(self, segments: dict[str, Segment], stats: dict[str, float]) -> dict[str, Batch]:
        """Update the running statistics, add the reward signals, and estimate the advantages."""
        segments = {
            name: targets.usable(segments[name], not self.current_epoch) for name, targets in self.targets.items()
        }
        rollouts, paid = {}, self.signals.rewards(segments, stats)
        for name, targets in self.targets.items():
            segment = self.extra_losses.add_columns(name, segments[name])
            targets.policy.observe(segment.step)
            rollouts[name] = targets.estimate(segment, targets.rewards(segment, paid[name]))
        return self.policy.share_advantages(rollouts)

    def standardize(self, rollouts: dict[str, Batch], stats: dict[str, float]) -> dict[str, Batch]:
        """Let the plug-ins react to the rollout, and scale its advantages and targets for the losses."""
        for plugin in self.plugins.values():
            plugin.update(stats)
        for name, targets in self.targets.items():
            rollout, explained = targets.standardize(rollouts[name])
            rollouts[name] = targets.adjust(rollout)
            self.epoch_log.note(name, {"ppo/explained_variance": explained})
        return rollouts

    # The objectives

    def ppo_loss(self, batch: Batch) -> Tensor:
        """Return PPO's loss on one minibatch, which is equation 9 of the paper, negated."""
        output = self.policy(batch.step, batch.memory)
        log_prob = output.distribution.log_prob(batch.action)
        proximal = batch.log_prob if self.ewma is None else self.ewma.log_prob(batch)  # the policy to clip against

        policy_loss = batch.mean(self.surrogate(batch, log_prob, proximal))
        value_loss = batch.mean(self.value_loss(batch, output))
        entropy = batch.mean(output.distribution.entropy())
        loss = policy_loss + self.value_coef * value_loss - weighted(self.entropy_coef, entropy)

        now = log_prob.detach()
        self.epoch_log.record(
            {
                "loss/policy": policy_loss,
                "loss/value": value_loss,
                "loss/entropy": entropy,
                "ppo/approx_kl": batch.mean(approx_kl(now - batch.log_prob)),
                "ppo/clip_fraction": batch.mean(is_clipped(now - proximal, self.clip_range)),
            }
        )
        for name, value in output.signal_values.items():
            old = batch.signals[name]
            error = batch.mean(value_error(value, old.value, old.target, self.value_clip, self.huber_delta))
            self.epoch_log.record({f"loss/{name}_value": error})
            loss = loss + self.value_coef * error
        terms = self.extra_losses.losses(batch, output, self.policy) | self.signals.losses(batch, output)
        self.epoch_log.record(terms)
        return sum(terms.values(), loss)

    def surrogate(self, batch: Batch, log_prob: Tensor, proximal: Tensor) -> Tensor:
        """Return the policy's loss at each step, [L, M]."""
        if self.ewma is None:
            return clipped_surrogate(log_prob - batch.log_prob, batch.advantage, self.clip_range)
        return decoupled_surrogate(log_prob, proximal, batch.log_prob, batch.advantage, self.clip_range)

    def value_loss(self, batch: Batch, output: Output) -> Tensor:
        """Return the critic's loss at each step, [L, M]."""
        head = self.policy.actor_critics[batch.step.team].value_head
        if has_own_loss(head):
            return head.loss(output.prediction, batch.target)
        return value_error(output.value, batch.value, batch.target, self.value_clip, self.huber_delta)

    def sil_loss(self, batch: ReplayBatch) -> Tensor:
        """Return the self-imitation loss (Oh et al., eqs. 1 to 3), on past steps whose return beats the critic."""
        output = self.policy(batch.step, batch.memory)
        shortfall = (batch.returns - output.value).clamp(min=0) * batch.step.active
        if self.sil.normalize:  # then neither the critic's units nor the reward's scale matter
            shortfall = shortfall / batch.scale
        advantage = shortfall.detach().clamp(batch.min_advantage, self.sil.clip) * batch.step.active
        batch.set_priorities(advantage)

        valid = advantage > 0
        weight = loss_weights(valid, self.sil.min_samples) * batch.weight
        log_prob = output.distribution.log_prob(batch.action)
        policy_loss = (weight * imitation_error(log_prob, advantage, self.sil.max_nlogp)).sum()
        value_loss = (weight * shortfall_error(shortfall, self.sil.clip)).sum() / 2
        entropy = (weight * output.distribution.entropy()).sum()

        self.epoch_log.record(
            {
                "sil/policy_loss": policy_loss,
                "sil/value_loss": value_loss,
                "sil/entropy": entropy,
                "sil/advantage": advantage.sum() / valid.sum().clamp(min=1),
                "sil/valid_samples": valid.sum(),
            }
        )
        return self.sil.coef * (policy_loss + self.sil.value_coef * value_loss - self.sil.entropy_coef * entropy)

    def loss(self, batch: AnyBatch) -> Tensor:
        """Return the loss that suits this kind of batch, and record it."""
        if isinstance(batch, SourceBatch):
            name, loss = batch.source.name, batch.source.loss(batch.data)
        elif isinstance(batch, ReplayBatch):
            name, loss = "sil", self.sil_loss(batch)
        else:
            name, loss = "total", self.ppo_loss(batch)
        self.epoch_log.record({f"loss/{name}": loss})
        return loss

    # One gradient step

    def training_step(self, batch: AnyBatch, *_: int) -> None:
        self.gradient_step(batch)

    def gradient_step(self, batch: AnyBatch) -> None:
        self.optimization.backward((self.compiled_loss or self.loss)(batch))
        if self.optimization.accumulated >= self.trainer.accumulate_grad_batches:
            self.apply_gradients()

    def apply_gradients(self) -> None:
        """Clip the accumulated gradient as one vector, and step the optimisers."""
        if self.optimization.accumulated:
            self.epoch_log.record_norm(self.optimization.clip(self.max_grad_norm))
            self.optimization.step()
            if self.ewma is not None:
                self.ewma.update()

    def end_pass(self, rollout: Batch, log_prob: Callable[[Batch], Tensor]) -> bool:
        """Update the schedules from the pass's statistics, and return whether to make another pass."""
        if self.target_kl is None and not self.schedules.observers["pass"]:
            return True
        stats = self.epoch_log.pass_means()
        if "ppo/approx_kl" not in stats and rollout.action:  # a subclass's loss need not record it
            kl = approx_kl(log_prob(rollout) - rollout.log_prob)
            stats["ppo/approx_kl"] = Moments.of(kl[rollout.step.active]).mean.item()
        self.schedules.observe("pass", stats)
        return self.target_kl is None or stats.get("ppo/approx_kl", 0.0) <= self.target_kl

    # Building

    def build(self, spec: Any) -> None:
        """Build whatever depends on the spaces, which come from the datamodule or from a checkpoint."""
        if hasattr(self, "policy"):
            if self.policy.spec != spec:
                raise BadInput(f"The model was built for {self.policy.spec}, but data.env has {spec}.")
            return
        normalize = (self.normalize_observations, self.normalize_values)
        self.policy = build_policy(spec, PolicyConfig(self.network, *normalize, self.signals.value_heads))
        attach(self.estimator, "estimator", self.policy)
        for part in (self.extra_losses, self.signals, self.ewma):
            if part is not None:
                part.setup(self.policy)
        annealed = {"learning_rate": self.anneal, "clip_range": self.anneal_clip}
        self.schedules = Schedules(self, self._schedule_choices, [key for key, is_on in annealed.items() if is_on])

    def build_targets(self, configs: dict[str, TargetConfig], columns: tuple[str, ...]) -> None:
        """Build each actor-critic's `Targets`, from the datamodule's settings and the columns that plug-ins ask for."""
        self.targets = {}
        for name, policy in self.policy.actor_critics.items():
            self.targets[name] = Targets(policy, configs[name], self.estimator, self.signals.of[name], columns)
            if self.ewma is not None:
                self.targets[name].pool = self.ewma.of[name].pool

    def configure_optimizers(self) -> Any:
        return make_optimizers(self._optimizer_choice, self, self.policy.actor_critics.values(), self.learning_rate)
