"""The base class that ties `PPO` to Lightning. It works even if a subclass's hooks do not call `super()`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import wraps
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

import gymnasium as gym
from pytorch_lightning import LightningModule, Trainer
from torch import nn

from lit_ppo.algorithms.schedules import base_of
from lit_ppo.networks import fine_tuning
from lit_ppo.networks.config import NetworkConfig
from lit_ppo.networks.layers import evaluating
from lit_ppo.networks.policy import Policy, PolicySpec
from lit_ppo.rollout.agent import Agent
from lit_ppo.runs import building, internals
from lit_ppo.runs.callbacks.evaluation import Played, play_for_trainer
from lit_ppo.runs.compiling import Compiler
from lit_ppo.runs.idle_features import check_settings
from lit_ppo.runs.internals import callbacks_of, data_of, trainer_of
from lit_ppo.runs.learning_rates import LearningRates, Monitors, take_monitors, with_plain_rates
from lit_ppo.runs.lifecycle import Lifecycle, lifecycle_of
from lit_ppo.runs.metrics import EpochLog
from lit_ppo.runs.settings import SILConfig
from lit_ppo.runs.storage import checkpoints
from lit_ppo.runs.storage.migrations.changed_defaults import old_defaults_of, put_back
from lit_ppo.runs.storage.migrations.old_checkpoints import migrate
from lit_ppo.runs.storage.migrations.old_configs import SIL_NORMALIZE
from lit_ppo.seams import Plugin
from lit_ppo.support.distributed import gather, warn_once
from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import to_serializable
from lit_ppo.support.user_state import pack_state, unpack_state
from lit_ppo.update import Update

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.module import PPO

Checkpoint = dict[str, Any]
OF_ONE_FIT = ("targets", "optimization")  # the attributes that each fit makes anew


class BaseModule(LightningModule):
    """Leaves the bookkeeping to the `Lifecycle` callback, so that a subclass may override any of Lightning's hooks."""

    received_arguments: dict[str, Any]
    learning_rate: float
    network: NetworkConfig
    sil: SILConfig
    frozen_parts: list[str]
    policy: Policy  # from `build` on

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False  # for several optimisers, and because it is a fifth faster
        self.epoch_log = EpochLog()
        self.compiler = Compiler()
        self._monitors: Monitors = {}
        self._saved_rate: float | None = None  # the checkpoint's `reference_rate`, until a fit starts
        self._has_checked_settings = False
        self._has_stored_settings = False
        self._old_defaults: dict[str, Any] = {}  # of the release that began its run
        self._changed_for_training: Sequence[str] = ()  # the parts that the loaded weights' training code had changed

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Wrap the three hooks whose work a callback cannot do, so that it is done even without `super()`."""
        super().__init_subclass__(**kwargs)
        wrappers: dict[str, Callable[..., Any]] = {
            "configure_optimizers": BaseModule._configure_with,
            "on_save_checkpoint": BaseModule._save_with,
            "on_load_checkpoint": BaseModule._load_with,
        }
        for name, wrapper in wrappers.items():
            if not getattr(hook := getattr(cls, name), "is_wrapped", False):
                setattr(cls, name, _wrap(hook, wrapper))

    # Building

    def build(self, spec: PolicySpec) -> None:
        raise NotImplementedError

    @property
    def is_built(self) -> bool:
        return hasattr(self, "policy")

    def build_once(self, spec: PolicySpec) -> None:
        """A second `build` would replace the layers that a subclass makes there, and lose what they have learnt."""
        if not self.is_built:
            self.build(spec)
            self.frozen_parts = fine_tuning.full_prefixes("model.freeze", self.policy, self.frozen_parts)
            fine_tuning.freeze(self.policy, self.frozen_parts)
        elif self.policy.spec != spec:
            raise BadInput(f"The model was built for {self.policy.spec}, but data.env has {spec}.")

    @property
    def plugins(self) -> dict[str, Plugin]:
        return {name: part for name, part in self.named_modules() if isinstance(part, Plugin)}

    def adopt(self, weights: Mapping[str, nn.Parameter]) -> None:
        """Register the weights of the datamodule's plug-ins, to be trained and saved. Keep an earlier fit's values."""
        earlier = getattr(self, "source_weights", {})
        self.source_weights = nn.ParameterDict({name.replace(".", "/"): weight for name, weight in weights.items()})
        for name, weight in self.source_weights.items():
            if name in earlier and earlier[name].shape == weight.shape:
                weight.data.copy_(earlier[name])

    def check_settings(self, data: "RolloutDataModule", chosen: Collection[str] | None = None) -> None:
        """Refuse the keys that would do nothing. The command line does so first, and knows which were `chosen`."""
        if not self._has_checked_settings:
            check_settings(cast("PPO", self), data, chosen)
        self._has_checked_settings |= chosen is not None

    def note_stored_settings(self) -> None:
        """Note that the constructor's arguments came from the checkpoint that this model will resume."""
        self._has_stored_settings = True

    # A fit

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            callbacks = callbacks_of(trainer)
            others = [callback for callback in callbacks if not isinstance(callback, Lifecycle)]
            callbacks[:] = [Lifecycle(cast("PPO", self), trainer), *others]
            # Lightning refuses clipping and accumulation under manual optimisation. `Lifecycle.setup` switches back.
            self.automatic_optimization = True

    def start_updates(self) -> None:
        """Make what needs the optimisers, which Lightning builds after the model."""
        reference = base_of(self.learning_rate) if self._saved_rate is None else self._saved_rate
        self._saved_rate = None
        self.optimization = Update(self, LearningRates(cast("PPO", self), reference, self._monitors))

    @property
    def has_gradients(self) -> bool:
        """Whether accumulated gradients wait for their step."""
        return self.optimization.accumulated > 0

    @property
    def is_finished(self) -> bool:
        """Whether the last fit reached its end, rather than pausing."""
        return lifecycle_of(self.trainer).is_finished

    @contextmanager
    def evaluation_mode(self, part: nn.Module | None = None) -> Iterator[None]:
        """Use evaluation mode, and the same precision as the updates, so that the first probability ratio is 1."""
        with self.trainer.precision_plugin.forward_context(), evaluating(part or self):
            yield

    def log(
        self, name: str, value: Any, prog_bar: bool = False, logger: bool | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """Log as in Lightning. In a fit, the value is sent with the epoch's other metrics, so all share one x axis."""
        if (trainer := trainer_of(self)) is not None and trainer.state.fn == "fit":
            self.epoch_log.note_logged(name, is_due=logger is not False)
            logger = False
            kwargs["batch_size"] = kwargs.get("batch_size") or 1  # Lightning cannot read it from a `Batch`
        super().log(name, value, prog_bar, logger, *args, **kwargs)

    # Using the policy

    def agent(self, env: gym.Env | None = None) -> Agent:
        """Return a copy of the present policy, on the CPU, as `load_agent` would from a checkpoint."""
        if not self.is_built:
            raise BadInput("The model has no policy yet: fit it, or load it from a checkpoint.")
        building.check_changes_repeated(self.policy, self._changed_for_training)
        return building.make_agent(deepcopy(self.policy).cpu(), env)

    def validation_step(self, first_seed: int, *_: int) -> None:
        self.log_dict(self._play(first_seed, "eval").means, batch_size=1)

    def test_step(self, first_seed: int, *_: int) -> None:
        self.log_dict(self._play(first_seed, "test").means, batch_size=1)

    def predict_step(self, first_seed: int, *_: int) -> list[dict[str, float]]:
        """Return each episode's return, length and other statistics."""
        return [score.stats for score in self._play(first_seed, "test").scores]

    def _play(self, first_seed: int, prefix: str) -> Played:
        building.check_changes_repeated(self.policy, self._changed_for_training)
        return play_for_trainer(cast("PPO", self), first_seed, prefix)

    # Saving and loading. Each `hook` is the subclass's own.

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name not in OF_ONE_FIT}
        return state | {"compiler": Compiler(), "_monitors": {}}

    def _configure_with(self, hook: Callable[..., object]) -> object:
        return take_monitors(hook(self), self._monitors)

    def _save_with(self, hook: Callable[..., None], checkpoint: Checkpoint) -> None:
        """Add lit_ppo's entries to a checkpoint, and refuse state that cannot be resumed."""
        # A subclass's forward hooks may change the actions. Hooks on a plain PPO are assumed to be read-only.
        policy = building.policy_config(self.policy, with_hooks=type(self).__module__ != "lit_ppo.module")
        checkpoint.update(format_version=checkpoints.FORMAT_VERSION, policy=policy, model_class=type(self).__name__)
        for key in checkpoint.keys() & {"hyper_parameters", "datamodule_hyper_parameters"}:
            checkpoint[key] = to_serializable(checkpoint[key])
        if (data_class := type(data_of(self.trainer))).__qualname__ in checkpoint:
            checkpoint.update(data=checkpoint.pop(data_class.__qualname__), datamodule_class=data_class.__name__)
        hook(self, checkpoint)
        checkpoint.update({key: with_plain_rates(entry) for key, entry in checkpoint.items() if key != "data"})
        if checkpoint.get("optimizer_states"):
            checkpoint["reference_rate"] = self.optimization.rates.reference
        checkpoint["old_defaults"] = self._old_defaults
        checkpoint["buffers"] = [name for name, _ in self.named_buffers() if name in checkpoint["state_dict"]]
        problems = pack_state(checkpoint, self._owners())
        if "optimizer_states" in checkpoint:  # without them, it is not meant for a resume
            _refuse_lost_state(problems, checkpoint, data_of(self.trainer))

    def _load_with(self, hook: Callable[..., None], checkpoint: Checkpoint) -> None:
        """Migrate and check a checkpoint, and build the policy that its weights will be loaded into."""
        checkpoints.check_format(checkpoint)
        migrate(checkpoint)
        saved, trainer = checkpoint["policy"], trainer_of(self)
        self._keep_old_loss(checkpoint["old_defaults"])
        if not self._has_stored_settings:
            self._keep_old_defaults(old_defaults_of(checkpoint))
        if saved["hides_text"]:
            self._keep_old_inputs(saved)
        self.build_once(building.spec_from_dict(saved["spec"]))
        building.check_fits(self.policy, saved)
        if type(self).__name__ != checkpoint["model_class"]:
            building.check_unchanged(checkpoint)
        unpack_state(checkpoint, self._owners(), self._present_state)
        if trainer is not None and "data" in checkpoint:  # Lightning looks for it under the class's name
            checkpoint[type(data_of(trainer)).__qualname__] = checkpoint["data"]
        if trainer is not None and trainer.state.fn == "fit":
            checkpoints.check_resumable(checkpoint)
            self._saved_rate = checkpoint["reference_rate"]
            if internals.close_last_epoch(checkpoint):
                warn_once("The resume is not exact: it skips the rest of the checkpoint's last epoch.")
            building.restore_rules(self.policy, saved)
        else:
            self._changed_for_training = saved["changed"]
            building.restore_plugins(self.policy, saved)
            weights = checkpoints.entries_under("source_weights.", checkpoint)
            self.adopt({name: nn.Parameter(weight.clone()) for name, weight in weights.items()})
        checkpoints.resize_buffers(self, checkpoint)
        hook(self, checkpoint)

    def _keep_old_loss(self, old_defaults: dict[str, Any]) -> None:
        """Have a run of format 1 go on with its own self-imitation loss, which a script of that time cannot ask for."""
        if SIL_NORMALIZE in old_defaults and not self._has_stored_settings:
            self.sil.normalize = False
        self._old_defaults = dict(old_defaults)
        if self.sil.normalize:
            self._old_defaults.pop(SIL_NORMALIZE, None)

    def _keep_old_defaults(self, old: dict[str, Any]) -> None:
        """A plain Trainer builds everything before it reads the checkpoint, so what these change is built again."""
        trainer = trainer_of(self)
        data = None if trainer is None else data_of(trainer)
        changed = put_back(old, self, data)
        if self.is_built and any(key.startswith("model.") for key in changed):
            del self.policy
        if data is not None and "data.num_envs" in changed:
            data.close_envs()
        if trainer is not None and changed:
            lifecycle_of(trainer).build()

    def _keep_old_inputs(self, saved: dict[str, Any]) -> None:
        """Give a policy from before format 3 what it was trained with: its groups, no text, and no positions.

        A plain Trainer builds the model before it reads the checkpoint, so one that sees more is built again.
        """
        sees_order = self.network.ordered and not saved["network"].get("ordered", True)
        if sees_order:
            self.network = self.hparams["network"] = replace(self.network, ordered=False)
        if (trainer := trainer_of(self)) is None:
            return
        data = data_of(trainer)
        data.show_as_trained(building.spec_from_dict(saved["spec"]), hides_text=True)
        data.open_envs()
        if sees_order or data.spec != self.policy.spec:
            del self.policy
            lifecycle_of(trainer).build()

    def _owners(self) -> list[object]:
        """Return the objects whose hooks add to a checkpoint, and which exist before one is loaded."""
        if (trainer := trainer_of(self)) is None:
            return [*self.modules()]
        data = data_of(trainer)
        return [*self.modules(), *callbacks_of(trainer), data, *(data.source_plugins.values() if data else ())]

    def _present_state(self) -> Checkpoint:
        state: Checkpoint = {"state_dict": self.state_dict()}
        if (trainer := trainer_of(self)) is not None:
            state["callbacks"] = {callback.state_key: callback.state_dict() for callback in callbacks_of(trainer)}
            state["data"] = data_of(trainer).state_dict()
        return state


def _wrap(hook: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(hook)
    def method(model: BaseModule, *args: Any, **kwargs: Any) -> Any:
        return wrapper(model, hook, *args, **kwargs)

    method.is_wrapped = True  # type: ignore[attr-defined]
    return method


def _refuse_lost_state(problems: list[str], checkpoint: Checkpoint, data: "RolloutDataModule | None") -> None:
    if data is not None and "history" not in checkpoint.get("data", ()):
        name = type(data).__name__
        raise BadInput(
            f"This run could not be resumed: {name}.state_dict must add its entries to super().state_dict()."
        )
    if data is not None and data.assembly is not None:
        problems = data.assembly.rank_state.problems + problems
    if problem := next(chain(*gather(problems)), None):
        raise BadInput(
            f"{problem}\nKeep numbers, text, arrays and containers there, or objects whose class your file imports by "
            "name. A callback can also choose what is saved with state_dict, and a plug-in with get_extra_state."
        )
