"""PPO (Schulman et al. 2017), with self-imitation (Oh et al. 2018) if the datamodule has a replay.

One Lightning epoch is one rollout, and one `training_step` is one minibatch, or a stack of them if it is compiled.
`iteration.py` has the loop, and the methods here are in the order in which it reaches them. A team is the agents that
share one actor-critic, and a single agent is the team "". `BaseModule` has the ties to Lightning, such as saving.
"""

from collections.abc import Mapping
from copy import copy
from typing import Literal

from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Generator, Tensor

from lit_ppo.algorithms.extra_terms import ExtraLosses, Signals
from lit_ppo.algorithms.losses import (
    approx_kl,
    clipped_surrogate,
    imitation_error,
    is_clipped,
    loss_weights,
    shortfall_error,
    value_error,
    weighted,
)
from lit_ppo.algorithms.optim import OptimizerChoice, make_optimizers
from lit_ppo.algorithms.schedules import Schedules
from lit_ppo.algorithms.targets import Targets
from lit_ppo.iteration import Yielded
from lit_ppo.networks.config import NetworkConfig, PolicyConfig
from lit_ppo.networks.fine_tuning import read_prefixes
from lit_ppo.networks.policy import PolicySpec
from lit_ppo.networks.value_heads import has_own_loss
from lit_ppo.rollout.minibatches import Stack, current_log_prob
from lit_ppo.rollout.plan import Plan
from lit_ppo.rollout.roller import Actor
from lit_ppo.runs.base import BaseModule
from lit_ppo.runs.building import build_policy
from lit_ppo.runs.compiling import Compiler
from lit_ppo.runs.internals import received_arguments
from lit_ppo.runs.metrics import EpochLog
from lit_ppo.runs.settings import EWMAConfig, LagrangianConfig, SILConfig
from lit_ppo.seams import Estimator, Plugin, Proximal
from lit_ppo.support.errors import BadInput, choice, number, positive, positive_or_none, section
from lit_ppo.support.moments import Moments
from lit_ppo.support.plugins import build_plugin
from lit_ppo.types import AnyBatch, Batch, EarlyEnd, Output, ReplayBatch, Segment, SourceBatch
from lit_ppo.update import Update


class PPO(BaseModule):
    """The actor-critic, its losses and its optimiser. A section, such as `network`, may be given as a dict.

    Args:
        learning_rate: The learning rate at the start.
        anneal: Decay the learning rate linearly to 0 over `data.total_steps`.
        optimizer: `muon`, the class path of a torch optimiser, or that of a function that builds optimisers from the
            named parameters.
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
        network: The actor's and the critic's network.
        sil: The self-imitation loss.
        ewma: PPO-EWMA, which clips against a moving average of the policy. `{}`, or any of its keys, turns it on.
        lagrangian: A limit on the mean cost of an episode. `{}`, or any of its keys, turns it on.
        extra_losses: Extra loss terms, by name. Each is `distill`, `magnet`, `symmetry`, a class path, or `{class_path:
            ..., init_args: {...}}`.
        compile: Compile the rollout and the updates. `auto` does so if the run is long enough to repay the wait.
        signals: Extra rewards for training, by name. Each is `count`, `rnd`, `gail`, `shaping`, or your own
            `RewardSignal`.
        estimator: The advantage estimator: `gae`, or your own `Estimator`.
        schedules: Schedules for the learning rate or any other number under `model`, by its key. Each is `{end: ...}`
            for a linear one, `adaptive_kl`, or your own `Schedule`.
        proximal: Your own `Proximal`: the policy to clip against, in place of the one that acted.
        freeze: Prefixes of the policy's parameter names, such as `actor.encoder`. Those weights, and the statistics
            that feed them, do not change.
    """

    columns: tuple[str, ...] = ()  # what a subclass wants in `batch.extras`, as in `Plugin.columns`
    # `BaseModule` makes these:
    epoch_log: EpochLog  # collects the terms to log
    optimization: Update  # the backward pass, the clipping and the optimisers' step

    def __init__(
        self,
        learning_rate: float = 1.5e-3,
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
        compile: bool | Literal["auto"] = "auto",
        signals: dict = {},  # noqa: B006
        estimator: str | dict | type[Estimator] = "gae",
        schedules: dict = {},  # noqa: B006
        proximal: str | dict | type[Proximal] | None = None,
        freeze: list[str] = [],  # noqa: B006
    ) -> None:
        super().__init__()
        self.received_arguments = received_arguments()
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
        self.compiles = choice("model.compile", str(compile), ("auto", "true", "false"))
        if ewma is not None:
            if proximal is not None:
                raise BadInput("Set model.ewma or model.proximal, not both: each is the policy to clip against.")
            proximal = section("model.ewma", EWMAConfig, ewma).as_proximal()
        self.proximal = build_plugin("model.proximal", proximal or Proximal, Proximal)
        self.extra_losses = ExtraLosses(extra_losses or {})
        implied = {} if lagrangian is None else section("model.lagrangian", LagrangianConfig, lagrangian).as_signal()
        self.signals = Signals(signals or {}, implied, taken=self.extra_losses.by_name)
        self.estimator = build_plugin("model.estimator", estimator, Estimator)
        self.frozen_parts = read_prefixes(freeze)
        self._optimizer_choice = optimizer
        self._schedule_choices = schedules or {}
        self._schedule_aliases = {} if ewma is None else {"ewma": self.proximal}

    # From a rollout to its targets. Each dict has an entry for each team.

    def make_actor(self, generator: Generator) -> Actor:
        """Return the policy that collects one rollout.

        The observation statistics are refreshed here and then stay frozen, so that the first update's ratio is 1.
        """
        for policy in self.policy.actor_critics.values():
            policy.inputs.refresh()
        return self.compiler.actor(self.policy, generator)

    def estimate_advantages(self, segments: dict[str, Segment], stats: dict[str, float]) -> dict[str, Batch]:
        """Update the running statistics, add the reward signals, and estimate the advantages."""
        is_first = self.current_epoch == 0
        segments = {team: targets.usable(segments[team], is_first) for team, targets in self.targets.items()}
        bonuses = self.signals.rewards(segments, stats)
        rollouts = {}
        for team, targets in self.targets.items():
            segment = self.extra_losses.add_columns(team, segments[team])
            targets.policy.observe(segment.step)
            rewards = targets.rewards(segment, bonuses[team])
            rollouts[team] = targets.estimate(segment, rewards)
        return self.policy.share_advantages(rollouts)

    def standardize(self, rollouts: dict[str, Batch], stats: dict[str, float]) -> dict[str, Batch]:
        """Let the plug-ins react to the rollout, and scale its advantages and targets for the losses."""
        for plugin in self.plugins.values():
            plugin.update(stats)
        for team, targets in self.targets.items():
            rollouts[team] = targets.standardize(rollouts[team])
            self.epoch_log.note(team, {"ppo/explained_variance": targets.explained_variance()})
        return rollouts

    # A pass over the rollout

    def passes_to_stack(self, rollout: Batch) -> int:
        """Return how many passes one `training_step` should get as a stack, or 0 for single minibatches."""
        return self.compiler.passes_to_stack(rollout)

    def start_pass(self, rollout: Batch, index: int) -> Batch:
        """Return the rollout to train on in this pass."""
        self.epoch_log.start_pass()
        if index and self.estimator.each_pass:
            with self.evaluation_mode():
                return self.targets[rollout.step.team].estimate_again(rollout)
        return rollout

    def end_pass(self, rollout: Batch) -> bool:
        """Update the schedules from the pass's statistics, and return whether to make another pass."""
        if self.target_kl is None and not self.schedules.observers["pass"]:
            return True
        stats = self.epoch_log.pass_means()
        if "ppo/approx_kl" not in stats and rollout.action:  # a subclass's loss need not record it
            kl = approx_kl(self.rollout_log_prob(rollout) - rollout.log_prob)
            stats["ppo/approx_kl"] = Moments.of(kl[rollout.step.active]).mean.item()
        self.schedules.observe("pass", stats)
        return self.target_kl is None or stats.get("ppo/approx_kl", 0.0) <= self.target_kl

    def rollout_log_prob(self, rollout: Batch) -> Tensor:
        """Return the [T, B] log-probabilities of a rollout's actions under the present weights."""
        targets = self.targets[rollout.step.team]
        with self.evaluation_mode(targets.policy):  # only this team: switching every team's mode each time is quadratic
            return current_log_prob(self.policy, rollout, targets.config.chunk_length, targets.config.value_batch_size)

    # One gradient step

    def training_step(self, batch: Yielded, *_: int) -> None:
        if isinstance(batch, EarlyEnd):
            self.apply_gradients()
        elif isinstance(batch, Stack) or self.compiler.takes(batch):
            self.compiler.train(batch)  # `gradient_step` on each minibatch, as one compiled loop
        else:
            self.gradient_step(batch)

    def gradient_step(self, batch: AnyBatch) -> None:
        self.optimization.differentiate(self.loss, batch)
        if self.optimization.is_due or batch.is_last:
            self.apply_gradients()
            self.optimization.discard()  # in case a subclass has stepped in its own way

    def apply_gradients(self) -> None:
        """Clip the accumulated gradient as one vector, and step the optimisers."""
        if not self.optimization.accumulated:
            return
        norm = self.optimization.clip(self.max_grad_norm)
        self.epoch_log.record_norm(norm)
        stepped = self.optimization.step()
        self.proximal.after_step(stepped)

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

    # The objectives

    def ppo_loss(self, batch: Batch) -> Tensor:
        """Return PPO's loss on one minibatch, which is equation 9 of the paper, negated."""
        output = self.policy(batch.step, batch.memory)
        log_prob = output.distribution.log_prob(batch.action)
        new_log_prob = log_prob.detach()
        proximal_log_prob = self.proximal.log_prob(batch, new_log_prob)  # by default, that of the policy that acted

        policy_loss = batch.mean(self.surrogate(batch, log_prob, proximal_log_prob))
        value_loss = batch.mean(self.value_loss(batch, output))
        entropy = batch.mean(output.distribution.entropy())
        loss = policy_loss + self.value_coef * value_loss - weighted(self.entropy_coef, entropy)

        self.epoch_log.record(
            {
                "loss/policy": policy_loss,
                "loss/value": value_loss,
                "loss/entropy": entropy,
                "ppo/approx_kl": batch.mean(approx_kl(new_log_prob - batch.log_prob)),
                "ppo/clip_fraction": batch.mean(is_clipped(new_log_prob - proximal_log_prob, self.clip_range)),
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
        """Return the policy's loss at each step, [L, M]. `proximal` is the log-probability to clip against."""
        advantage = self.proximal.weigh_advantage(batch, log_prob.detach(), proximal)
        return clipped_surrogate(log_prob - proximal, advantage, self.clip_range)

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
        advantage = shortfall.detach().clamp(min=batch.min_advantage).clamp(max=self.sil.clip) * batch.step.active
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

    # Building. `runs/assemble.py` calls these.

    def build(self, spec: PolicySpec) -> None:
        """Build whatever depends on the spaces, which come from the datamodule or from a checkpoint. It runs once."""
        config = PolicyConfig(
            self.network, self.normalize_observations, self.normalize_values, self.signals.value_heads
        )
        self.policy = build_policy(spec, config)
        self.estimator.attach("estimator", self.policy)
        self.extra_losses.setup(self.policy)
        self.signals.setup(self.policy)
        self.proximal.attach("proximal", self.policy)
        annealed = [
            key for key, is_on in {"learning_rate": self.anneal, "clip_range": self.anneal_clip}.items() if is_on
        ]
        self.schedules = Schedules(self, self.policy, self._schedule_choices, annealed, self._schedule_aliases)

    def follow_plan(
        self, plan: Plan, columns: tuple[str, ...], sources: Mapping[str, Plugin], compiler: Compiler
    ) -> None:
        """Build whatever depends on one fit's datamodule: its settings, its plug-ins, and the columns asked for."""
        self.adopt(dict(pair for name, source in sources.items() for pair in source.named_parameters(name)))
        self.estimator.default_to(plan.targets.gae_lambda)
        self.signals.follow_plan(plan)
        self.compiler = compiler
        self.targets = {
            team: Targets(
                policy,
                plan.targets_for(policy),
                self.estimator,
                self.signals.of[team],
                columns,
                self.proximal,
                compiler.evaluate,
            )
            for team, policy in self.policy.actor_critics.items()
        }

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return make_optimizers(self._optimizer_choice, self, self.policy.actor_critics.values(), self.learning_rate)
