"""PPO (Schulman et al. 2017), with self-imitation (Oh et al. 2018) if the datamodule has a replay.

One Lightning epoch is one rollout; one `training_step` is one gradient step. The datamodule acts with `self.policy`
and turns what happens into batches with advantages. This file turns those into losses. With several agents, a batch is
one team's, and `self.policy` hands it to that team's networks. A cost limit (`lagrangian.py`) and an averaged proximal
policy (`ewma.py`) are each one object, and None when off.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_ppo.batch import Batch, ReplayBatch
from lit_ppo.contracts import (
    DataSide,
    allow_idle_weights,
    check_hooks,
    check_stepped,
    check_trainer,
    share_buffers,
    warn_if_no_replay,
)
from lit_ppo.descent import clip_gradients, descent_for, trainable
from lit_ppo.errors import BadInput, number, positive, positive_or_none, section
from lit_ppo.ewma import EWMA, EWMAConfig
from lit_ppo.extra_losses import ExtraLosses
from lit_ppo.lagrangian import Lagrangian, LagrangianConfig, cost_error
from lit_ppo.lineup import Lineup, spec_from_plain
from lit_ppo.losses import approx_kl, clipped_surrogate, decoupled_surrogate, is_clipped, value_error
from lit_ppo.metrics import EpochLog, publish
from lit_ppo.networks.config import NetworkConfig
from lit_ppo.networks.policy import Policy, blueprint_of, build_policy, check_fits, spaces_of, teams_of
from lit_ppo.optimizers import OptimizerChoice, groups_by_team, make_optimizer
from lit_ppo.sil import SILConfig, imitation_error, shares, shortfall_error
from lit_ppo.spaces import Spec
from lit_ppo.speed.compiled import CompiledStep
from lit_ppo.speed.overhead import LeanModule
from lit_ppo.storage import checkpoints


class PPO(LeanModule):
    """The actor-critic, its losses and its optimiser.

    Args:
        learning_rate: The optimiser's rate at the start.
        anneal: Decay the learning rate linearly to 0 over `data.total_steps`.
        optimizer: A torch optimiser's class path, or `{class_path: ..., init_args: {...}}`.
        clip_range: How far the probability ratio may move from 1 before the objective stops rewarding it.
        anneal_clip: Decay the clip range like the learning rate.
        value_clip: How far the critic's output may move in an epoch before the loss stops rewarding it.
        huber_delta: The value error beyond which its loss is linear rather than squared.
        entropy_coef: The weight of the entropy bonus.
        value_coef: The weight of the value loss.
        max_grad_norm: Gradients are scaled down to this norm.
        target_kl: Skip the epoch's remaining passes after one whose mean KL is above this.
        normalize_observations: Standardise Box observations, other than images, with running statistics.
        normalize_values: Have the critic predict standardised returns.
        network: The actor's and the critic's network. In Python, also a dict.
        sil: The self-imitation loss. In Python, also a dict.
        ewma: Clip against an averaged policy. In Python, also a dict.
        lagrangian: Hold the mean cost of an episode to a limit. In Python, also a dict.
        extra_losses: Your own terms, by name. Each is a class path, or `{class_path: ..., init_args: {...}}`.
        compile: Compile each gradient step into one graph. It takes about a minute to start, and is then faster.
    """

    policy: Policy  # built once the spaces are known: from the datamodule, or from a checkpoint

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
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.learning_rate = number("model.learning_rate", learning_rate)
        self.anneal = anneal
        self._optimizer_choice = optimizer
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
        self.sil = section("model.sil", SILConfig, sil or {})
        self.ewma = None if ewma is None else EWMA(section("model.ewma", EWMAConfig, ewma))
        self.lagrangian = (
            None if lagrangian is None else Lagrangian(section("model.lagrangian", LagrangianConfig, lagrangian))
        )
        self.extra_losses = ExtraLosses(extra_losses or {})
        self._compiles = compile
        self._compiled: CompiledStep | None = None
        self._trainable: list[int] | None = None  # the weights that `_prepare_steps` last saw
        self.automatic_optimization = False  # so that a compiled step can include the optimiser's
        self.remaining = 1.0  # the share of the run that is still to come
        self.epoch_log = EpochLog()

    # The objectives

    def ppo_loss(self, batch: Batch) -> Tensor:
        """Equation 9 of the paper, negated."""
        distribution, value, cost_value = output = self.policy(batch.step, batch.memory)
        log_prob = distribution.log_prob(batch.action)
        proximal = batch.log_prob if self.ewma is None else self.ewma.log_prob(batch)  # what the clip stays near

        policy_loss = batch.mean(self.surrogate(batch, log_prob, proximal))
        value_loss = batch.mean(value_error(value, batch.value, batch.target, self.value_clip, self.huber_delta))
        with torch.set_grad_enabled(self.entropy_coef != 0):  # or it is only logged
            entropy = batch.mean(distribution.entropy())
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy

        now = log_prob.detach()
        self.epoch_log.record(
            {
                "loss/policy": policy_loss,
                "loss/value": value_loss,
                "loss/entropy": entropy,
                "ppo/approx_kl": batch.mean(approx_kl(now - batch.log_prob)),
                "ppo/clip_fraction": batch.mean(is_clipped(now - proximal, self.current_clip_range)),
            }
        )
        if cost_value is not None:
            cost_loss = batch.mean(cost_error(cost_value, batch, self.value_clip, self.huber_delta))
            self.epoch_log.record({"loss/cost_value": cost_loss})
            loss = loss + self.value_coef * cost_loss
        for name, term in self.extra_losses(batch, output, self.policy).items():
            self.epoch_log.record({name: term})
            loss = loss + term
        return loss

    def surrogate(self, batch: Batch, log_prob: Tensor, proximal: Tensor) -> Tensor:
        """The policy's loss at each step. Under a cost limit, the advantage already holds the cost's penalty."""
        if self.ewma is None:
            return clipped_surrogate(log_prob - batch.log_prob, batch.advantage, self.current_clip_range)
        return decoupled_surrogate(log_prob, proximal, batch.log_prob, batch.advantage, self.current_clip_range)

    def sil_loss(self, batch: ReplayBatch) -> Tensor:
        """Equations 1 to 3 of Oh et al.: imitate past steps, as far as they did better than the critic now expects."""
        distribution, value, _ = self.policy(batch.step, batch.memory)
        shortfall = (batch.returns - value).clamp(min=0) * batch.step.active
        advantage, valid = shortfall.detach().clamp(max=self.sil.clip), shortfall > 0
        batch.set_priorities(advantage)

        weight = shares(valid, self.sil.min_samples) * batch.weight
        log_prob = distribution.log_prob(batch.action)
        policy_loss = (weight * imitation_error(log_prob, advantage, self.sil.max_nlogp)).sum()
        value_loss = (weight * shortfall_error(shortfall, self.sil.clip)).sum() / 2
        entropy = (weight * distribution.entropy()).sum()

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

    # One gradient step

    def loss(self, batch: Batch | ReplayBatch) -> Tensor:
        loss = self.sil_loss(batch) if isinstance(batch, ReplayBatch) else self.ppo_loss(batch)
        self.epoch_log.record({"loss/sil" if isinstance(batch, ReplayBatch) else "loss/total": loss})
        return loss

    def gradient_step(self, batch: Batch | ReplayBatch) -> None:
        gradients = self.descent.gradients(self.loss(batch))
        if self.max_grad_norm is not None:
            gradients, norm = clip_gradients(gradients, self.max_grad_norm)
            self.epoch_log.record({"sil/grad_norm" if isinstance(batch, ReplayBatch) else "ppo/grad_norm": norm})
        self.descent.apply(gradients)
        if self.ewma is not None:
            self.ewma.update(gradients)

    def training_step(self, batch: Batch | ReplayBatch) -> None:
        (self._compiled or self.gradient_step)(batch)

    def kl_exceeded(self, minibatches: int) -> bool:
        """The dataset asks this after each pass, and ends the passes if so."""
        return self.target_kl is not None and self.epoch_log.recent_mean("ppo/approx_kl", minibatches) > self.target_kl

    # The optimiser and the schedules

    def configure_optimizers(self) -> Optimizer:
        return make_optimizer(self._optimizer_choice, groups_by_team(self, teams_of(self.policy).values()))

    @property
    def current_learning_rate(self) -> float:
        return self.learning_rate * (float(self.remaining) if self.anneal else 1.0)

    @property
    def current_clip_range(self) -> float:
        return self.clip_range * (self.remaining if self.anneal_clip else 1.0)

    def on_train_epoch_start(self) -> None:
        # From env steps rather than a scheduler, which would miss epochs that the KL stop cuts short.
        self.remaining = 1 - self._data.progress
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.current_learning_rate
        self.epoch_log.clear()
        if self.ewma is not None:
            self.ewma.start()
        self._prepare_steps()

    def on_train_batch_start(self, batch: Batch | ReplayBatch, batch_idx: int) -> None:
        share_buffers(self._trainer)
        self.epoch_log.start_step(batch.step.team, spaces_of(self.policy, batch.step.team))

    def on_train_epoch_end(self) -> None:
        check_stepped(self.trainer)
        means = self.epoch_log.checked_means(self, self.current_epoch + 1)
        row = self._data.metrics() | means | {"ppo/learning_rate": self.current_learning_rate}
        publish(self.trainer, row, self.epoch_log.published)
        self.trainer.should_stop |= self._data.progress >= 1

    # Building, saving and loading

    @property
    def _data(self) -> DataSide:
        if (datamodule := getattr(self.trainer, "datamodule", None)) is None:
            raise BadInput("PPO trains on a RolloutDataModule: call trainer.fit(model, datamodule=...).")
        return datamodule

    def configure_callbacks(self) -> list:
        check_trainer(self.trainer)  # the one hook before Lightning's own refusals, whose advice does not fit
        return []

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)  # again, since a subclass may have its own `configure_callbacks`
        check_hooks(self)
        warn_if_no_replay(self.sil, self._data)
        allow_idle_weights(self.trainer)
        self.build(self._data.spec)

    def build(self, spec: Spec | Lineup) -> None:
        if not hasattr(self, "policy"):
            normalize = (self.normalize_observations, self.normalize_values)
            self.policy = build_policy(spec, self.network, *normalize, cost_critic=self.lagrangian is not None)
            if self.ewma is not None:
                self.ewma.follow(self.policy)
        elif self.policy.spec != spec:
            raise BadInput(f"The model was built for {self.policy.spec}, but data.env has {spec}.")

    def _prepare_steps(self) -> None:
        """Anew if other weights are to be trained, as when a callback unfreezes an encoder."""
        if (weights := trainable(self.trainer.optimizers[0])) != self._trainable:
            self._trainable, self.descent = weights, descent_for(self)
            self._compiled = CompiledStep.of(self) if self._compiles else None
        if self._compiled is not None:
            self._compiled.start_epoch()

    def on_fit_start(self) -> None:
        self.trainer.should_stop |= self._data.progress >= 1  # Lightning would give a finished run one more epoch

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("descent", "_compiled", "_trainable"))  # they hold the Trainer

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.add_entries(checkpoint, blueprint_of(self.policy), self, self._data)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.check_format(checkpoint)
        self.build(spec_from_plain(checkpoint["policy"]["spec"]))
        check_fits(self.policy, checkpoint["policy"])
        if self._trainer is not None:
            checkpoints.address_data(checkpoint, self._data)
