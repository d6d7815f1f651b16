"""The base class that ties `PPO` to Lightning. It works even if a subclass's hooks do not call `super()`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import wraps
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

from pytorch_lightning import LightningModule, Trainer
from torch import nn

from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.agent import Agent
from lit_ppo.runs import building, checks
from lit_ppo.runs.callbacks.evaluation import play_for_trainer
from lit_ppo.runs.compiling import Compiled, CompiledLoss
from lit_ppo.runs.lifecycle import Lifecycle
from lit_ppo.runs.loose_state import LooseState
from lit_ppo.runs.metrics import EpochLog
from lit_ppo.runs.old_inputs import keep_old_inputs
from lit_ppo.runs.storage import checkpoints, damage
from lit_ppo.runs.storage.migrations import migrate
from lit_ppo.runs.storage.old_configs import SIL_NORMALIZE
from lit_ppo.seams import Plugin
from lit_ppo.support.distributed import gather
from lit_ppo.support.errors import BadInput
from lit_ppo.support.plugin_state import PluginState
from lit_ppo.support.user_state import pack_state, unpack_state
from lit_ppo.update import Optimization

if TYPE_CHECKING:
    from lit_ppo.datamodule import RolloutDataModule
    from lit_ppo.module import PPO


class BaseModule(LightningModule):
    """Leaves the bookkeeping to the `Lifecycle` callback, so that a subclass may override any of Lightning's hooks."""

    policy: Policy  # built once the spaces are known
    build: Callable[[Any], None]
    is_finished = False  # whether the last fit reached its end, rather than pausing
    has_stored_settings = False  # whether it was built from the config in the checkpoint that it resumes
    has_checked_settings = False  # whether the command has looked for keys that do nothing, knowing who set each
    _old_defaults: dict[str, Any] = {}  # noqa: RUF012 (replaced, never changed) of the release that began its run
    _changed_for_training: Sequence[str] = ()  # the parts that the loaded weights' training code had changed

    def __init__(self, compiles: bool) -> None:
        super().__init__()
        self.automatic_optimization = False  # for several optimisers, and because it is a fifth faster
        self.compiles, self.epoch_log, self.optimization = compiles, EpochLog(), Optimization(self)
        self.compiled_act: Compiled | None = None
        self.compiled_loss: CompiledLoss | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Wrap the three hooks whose work a callback cannot do, so that it is done even without `super()`."""
        super().__init_subclass__(**kwargs)
        wrappers = {"configure_optimizers": _take_monitors, "on_save_checkpoint": _save, "on_load_checkpoint": _load}
        for name, wrapper in wrappers.items():
            if not getattr(hook := getattr(cls, name), "is_wrapped", False):
                setattr(cls, name, _wrap(hook, wrapper))

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Any) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            trainer.callbacks = [Lifecycle(), *(own for own in trainer.callbacks if not isinstance(own, Lifecycle))]
            # Lightning refuses clipping and accumulation under manual optimisation. `Lifecycle.setup` switches back.
            self.automatic_optimization = True

    @property
    def plugins(self) -> dict[str, Plugin]:
        return {name: part for name, part in self.named_modules() if isinstance(part, Plugin)}

    def adopt(self, weights: dict[str, nn.Parameter]) -> None:
        """Register the weights of the datamodule's plug-ins, to be trained and saved. Keep an earlier fit's values."""
        earlier = getattr(self, "source_weights", {})
        self.source_weights = nn.ParameterDict({name.replace(".", "/"): weight for name, weight in weights.items()})
        for name, weight in self.source_weights.items():
            if name in earlier and earlier[name].shape == weight.shape:
                weight.data.copy_(earlier[name])

    def agent(self, env: Any = None) -> Agent:
        """Return a copy of the present policy, on the CPU, as `load_agent` would from a checkpoint."""
        if not hasattr(self, "policy"):
            raise BadInput("The model has no policy yet: fit it, or load it from a checkpoint.")
        building.check_changes_repeated(self.policy, self._changed_for_training)
        return building.make_agent(deepcopy(self.policy).cpu(), env)

    def log(self, name: str, value: Any, prog_bar: bool = False, logger: Any = None, *args: Any, **kwargs: Any) -> None:
        """Log as in Lightning. In a fit, the value is sent with the epoch's other metrics, so all share one x axis."""
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self.epoch_log.is_due[name], logger = logger is not False, False
            kwargs["batch_size"] = kwargs.get("batch_size") or 1  # Lightning cannot read it from a `Batch`
        super().log(name, value, prog_bar, logger, *args, **kwargs)

    def validation_step(self, first_seed: int, *_: int) -> None:
        self.log_dict(self._play(first_seed, "eval")[0], batch_size=1)

    def test_step(self, first_seed: int, *_: int) -> None:
        self.log_dict(self._play(first_seed, "test")[0], batch_size=1)

    def predict_step(self, first_seed: int, *_: int) -> list[dict[str, float]]:
        """Return each episode's return, length and other statistics."""
        return [score.stats for score in self._play(first_seed, "test")[1]]

    def _play(self, first_seed: int, prefix: str) -> tuple[dict[str, float], list]:
        building.check_changes_repeated(self.policy, self._changed_for_training)
        return play_for_trainer(self, first_seed, prefix)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to one fit, such as the Trainer. The next fit makes it again."""
        compiled = {"compiled_act": None, "compiled_loss": None}
        return super().__getstate__() | compiled | {"optimization": Optimization(self), "targets": {}}


def _wrap(hook: Callable, wrapper: Any) -> Callable:
    method: Any = wraps(hook)(lambda *args, **kwargs: wrapper(hook, *args, **kwargs))
    method.is_wrapped = True
    return method


def _take_monitors(hook: Callable, model: BaseModule) -> Any:
    return model.optimization.rates.take_monitors(hook(model))


def _save(hook: Callable, model: BaseModule, checkpoint: dict[str, Any]) -> None:
    """Add lit_ppo's entries to a checkpoint, call the subclass's hook, and refuse state that cannot be resumed."""
    # A subclass's forward hooks may change the actions. Hooks on a plain PPO are assumed to be read-only.
    policy = building.policy_config(model.policy, with_hooks=type(model).__module__ != "lit_ppo.module")
    checkpoints.add_entries(checkpoint, policy, model, data := model.trainer.datamodule)  # type: ignore[attr-defined]
    hook(model, checkpoint)
    model.optimization.rates.save(checkpoint)
    checkpoint["old_defaults"] = model._old_defaults
    checkpoint["buffers"] = [name for name, _ in model.named_buffers()]
    problems = pack_state(checkpoint, _owners(model))
    if "optimizer_states" in checkpoint:  # without them, it is not meant for a resume
        _refuse_lost_state(problems, checkpoint, data)
    checkpoint["outline"] = damage.outline(checkpoint)


def _refuse_lost_state(problems: list[str], checkpoint: dict[str, Any], data: "RolloutDataModule | None") -> None:
    if data is not None and "history" not in checkpoint.get("data", ()):
        name = type(data).__name__
        raise BadInput(
            f"This run could not be resumed: {name}.state_dict must add its entries to super().state_dict()."
        )
    parts = data.collector.parts.values() if data is not None and hasattr(data, "collector") else ()
    of_plugins = [problem for part in parts if isinstance(part, PluginState | LooseState) for problem in part.problems]
    if problem := next(chain(*gather(of_plugins + problems)), None):
        raise BadInput(
            f"{problem}\nKeep numbers, text, arrays and containers there, or objects whose class your file imports by "
            "name. A callback can also choose what is saved with state_dict, and a plug-in with get_extra_state."
        )


def _load(hook: Callable, model: "PPO", checkpoint: dict[str, Any]) -> None:
    """Migrate and check a checkpoint, and build the policy that its weights will be loaded into."""
    damage.check_format(checkpoint)
    migrate(checkpoint)
    _keep_old_loss(model, checkpoint["old_defaults"])
    trainer: Any = model._trainer
    keep_old_inputs(model, trainer, checkpoint["policy"])
    model.build(building.spec_from_dict(checkpoint["policy"]["spec"]))
    building.check_fits(model.policy, checkpoint["policy"])
    if type(model).__name__ != checkpoint["model_class"]:
        building.check_unchanged(checkpoint)
    unpack_state(checkpoint, _owners(model), lambda: _present_state(model))
    if trainer is not None:
        checkpoints.address_data(checkpoint, trainer.datamodule)
    if trainer is not None and trainer.state.fn == "fit":
        model.optimization.rates.saved_reference = checkpoint.get("reference_rate")
        checks.close_last_epoch(checkpoint)
        building.restore_rules(model.policy, checkpoint["policy"])
    else:
        model._changed_for_training = checkpoint["policy"]["changed"]
        building.restore_plugins(model.policy, checkpoint["policy"])
        weights = checkpoints.entries_under("source_weights.", checkpoint)
        model.adopt({name: nn.Parameter(weight.clone()) for name, weight in weights.items()})
    checkpoints.resize_buffers(model, checkpoint)
    hook(model, checkpoint)


def _keep_old_loss(model: "PPO", old_defaults: dict[str, Any]) -> None:
    """Have a run of format 1 go on with its own self-imitation loss, which a script of that time cannot ask for."""
    if SIL_NORMALIZE in old_defaults and not model.has_stored_settings:
        model.sil.normalize = False
    model._old_defaults = {} if model.sil.normalize else old_defaults


def _owners(model: BaseModule) -> list[object]:
    """Return the objects whose hooks add to a checkpoint, and which exist before one is loaded."""
    if (trainer := cast(Any, model._trainer)) is None:
        return [*model.modules()]
    collector = getattr(trainer.datamodule, "collector", None)
    return [
        *model.modules(),
        *trainer.callbacks,
        trainer.datamodule,
        *(collector.plugins.values() if collector else ()),
    ]


def _present_state(model: BaseModule) -> dict[str, Any]:
    state: dict[str, Any] = {"state_dict": model.state_dict()}
    if (trainer := cast(Any, model._trainer)) is not None:
        state["callbacks"] = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}
        state["data"] = trainer.datamodule.state_dict()
    return state
