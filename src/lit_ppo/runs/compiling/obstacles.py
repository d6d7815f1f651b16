"""Whether a run is worth compiling, and what a compiled loop would leave out. Each reason ends a sentence."""

import ast
import os
import shutil
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.callbacks import LearningRateMonitor, ModelCheckpoint, ProgressBar, Timer
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from lit_ppo.rollout.plan import Plan
from lit_ppo.runs import internals
from lit_ppo.seams import UpdateRule
from lit_ppo.update import Update

if TYPE_CHECKING:
    from lit_ppo.module import PPO

PACKAGE = Path(__file__).parents[2]
LONGEST_CHUNK = 64  # a graph holds each step of a chunk, so compiling takes longer with each
SIZES = 4  # that a game's rollouts go through, roughly
# In seconds on one core, roughly:
WARM_UP, WARM_UP_PER_CHUNK_STEP = 40.0, 4.0
SAVED_PER_UPDATE, SAVED_PER_CHUNK_STEP, SAVED_PER_WEIGHT_AND_STEP = 7e-4, 1.5e-4, 3e-11
SAVED_PER_ACT, SAVED_PER_TENSOR_STEP = 4e-5, 2e-4

EACH_STEP = (
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
)
TRANSFERS = ("on_before_batch_transfer", "on_after_batch_transfer")
OF_LIGHTNING = ("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")
OF_PPO = ("training_step", "gradient_step", "apply_gradients")
OF_UPDATE = ("differentiate", "backward", "clip", "step")
ONLOOKERS = (ProgressBar, Timer, LearningRateMonitor, ModelCheckpoint)  # Lightning's own need not see every step
# The code that the loop stands in for, rather than traces. Once `TracedUpdate` has your edit too, put its digest here.
REPLACED = {("module.py", "training_step"): "677d8aac", ("update.py", "Update"): "c4843dda"}


def repays(model: "PPO", plan: Plan, ranks: int, has_tensor_env: bool) -> bool:
    """Estimate whether compiling saves more time than it takes with an empty cache."""
    steps = plan.total_steps / ranks
    saved = steps / plan.num_envs * (SAVED_PER_TENSOR_STEP if has_tensor_env else SAVED_PER_ACT)
    warm_up = 0.0
    chunk_steps = plan.chunk_length if model.policy.memory_shape else 0
    for team, networks in model.policy.actor_critics.items():
        warm_up += (WARM_UP + WARM_UP_PER_CHUNK_STEP * chunk_steps) * (1 if plan.has_fixed_size else SIZES)
        if chunk_steps <= LONGEST_CHUNK:
            updates = steps / (plan.num_envs * plan.rollout_steps) * plan.passes * plan.minibatches[team]
            saved += updates * (SAVED_PER_UPDATE + SAVED_PER_CHUNK_STEP * chunk_steps)
            weights = sum(weight.numel() for weight in networks.parameters())
            saved += steps * plan.passes * weights * SAVED_PER_WEIGHT_AND_STEP
    return saved > warm_up


def to_everything(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        return "it needs a CPU or a CUDA device."
    compilers = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return "" if any(map(shutil.which, compilers)) else f"it needs a C++ compiler, and {compilers[0]} was not found."


def of_edited_source() -> str:
    for (file, name), expected in REPLACED.items():
        nodes = ast.walk(ast.parse((PACKAGE / file).read_bytes()))
        code = "".join(ast.unparse(node) for node in nodes if getattr(node, "name", "") == name)
        if (digest := sha256(code.encode()).hexdigest()[:8]) != expected:
            return f"the loop would leave out the edit to {name} in {file}, whose digest is now {digest}."
    return ""


def to_acting(modules: nn.Module) -> str:
    """A graph would not notice a hook that is added later, and so none is traced."""
    hooked = (name for name, part in modules.named_modules() if internals.has_hooks(part))
    return next((f"the module {name} has a hook." for name in hooked), "")


def to_updates(model: "PPO", plan: Plan) -> str:
    if model.policy.memory_shape and plan.chunk_length > LONGEST_CHUNK:
        return f"data.chunk_length is above {LONGEST_CHUNK}."
    if hook := next(_step_hooks(model), ""):
        return f"{hook} must run at each step."
    if setting := next(_trainer_settings(model.trainer), ""):
        return f"the loop does not follow {setting}."
    return _of_optimizers(model)


def acts_between_passes(model: "PPO") -> bool:
    is_watched = model.target_kl is not None or bool(model.schedules.observers["pass"])
    return (
        is_watched or model.estimator.each_pass or any(_is_replaced(model, name) for name in ("start_pass", "end_pass"))
    )


def _step_hooks(model: "PPO") -> Iterator[str]:
    trainer = model.trainer
    owners: list[tuple[object, type, tuple[str, ...]]] = [
        (model, LightningModule, (*EACH_STEP, *TRANSFERS, *OF_LIGHTNING, "transfer_batch_to_device")),
        (internals.data_of(trainer), LightningDataModule, TRANSFERS),
        *((callback, Callback, EACH_STEP) for callback in internals.callbacks_of(trainer)[1:]),  # after `Lifecycle`
    ]
    for owner, base, names in owners:
        is_onlooker = isinstance(owner, ONLOOKERS) and not internals.saves_in_mid_epoch(owner)
        for name in names:
            hook = _function(owner, name)
            is_harmless = is_onlooker and hook.__module__.startswith("pytorch_lightning.")
            if hook is not getattr(base, name) and not is_harmless:
                yield f"{type(owner).__name__}.{name}"
    yield from (f"{type(model).__name__}.{name}" for name in OF_PPO if _is_replaced(model, name))
    if type(model.optimization) is not Update:
        yield type(model.optimization).__name__
    yield from (f"Update.{name}" for name in OF_UPDATE if _is_replaced(model.optimization, name))
    if _is_replaced(internals.data_of(trainer), "transfer_batch_to_device"):
        yield "the datamodule's transfer_batch_to_device"
    if any(config.interval == "step" for config in trainer.lr_scheduler_configs):
        yield "a learning rate scheduler"


def _trainer_settings(trainer: Trainer) -> Iterator[str]:
    is_set = {
        "accumulate_grad_batches": trainer.accumulate_grad_batches != 1,
        "gradient_clip_val": bool(trainer.gradient_clip_val),
        "max_steps": trainer.max_steps != -1,
        "limit_train_batches": trainer.limit_train_batches != 1 or isinstance(trainer.limit_train_batches, int),
        "val_check_interval": trainer.val_check_interval != 1 or isinstance(trainer.val_check_interval, int),
        "precision": trainer.precision == "16-mixed",
        "detect_anomaly": torch.is_anomaly_enabled(),
        "strategy": type(trainer.strategy) not in (SingleDeviceStrategy, DDPStrategy),
    }
    return (f"trainer.{key}" for key in is_set if is_set[key])


def _of_optimizers(model: "PPO") -> str:
    for optimizer in model.trainer.optimizers:
        is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        if not (is_adam or isinstance(optimizer, UpdateRule)):
            return f"the loop has Adam, AdamW and any UpdateRule, but not {type(optimizer).__name__}."
        if not is_adam and _is_replaced(optimizer, "step"):
            return f"{type(optimizer).__name__}.step must run at each step."
        if internals.has_hooks(optimizer):
            return "the optimiser has a hook."
        for group in optimizer.param_groups:
            if any(map(internals.has_hooks, group["params"])):
                return "a weight has a hook."
            if is_adam and (group["amsgrad"] or group["maximize"]):
                return "the loop's Adam has neither amsgrad nor maximize."
    return "" if model.optimization.rates.reference else "model.learning_rate began at 0."


def _is_replaced(owner: object, name: str) -> bool:
    """Return whether a method comes from outside lit_ppo."""
    return not getattr(_function(owner, name), "__module__", "").startswith("lit_ppo.")


def _function(owner: object, name: str) -> object:
    method = getattr(owner, name)
    return getattr(method, "__func__", method)
