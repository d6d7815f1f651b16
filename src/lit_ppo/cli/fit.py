"""`python -m lit_ppo fit`. Everything is checked before the run's folder is touched."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from lit_ppo.cli import devices, launchers, messages
from lit_ppo.cli.config_file import is_preset
from lit_ppo.cli.parser import ConfiguredCLI, key_types, stack_settings
from lit_ppo.cli.ranks import Ranks
from lit_ppo.cli.resume import Changes, Plan, Saved, check_classes
from lit_ppo.cli.settings import COMMAND_LINE, TRUST, Settings, read_arguments
from lit_ppo.cli.shared_configs import check_shared_configs
from lit_ppo.cli.terminal import set_up_terminal
from lit_ppo.cli.warm_start import WarmStart
from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.envs.abilities import abilities_of
from lit_ppo.module import PPO
from lit_ppo.networks.heads import check_bounds_are_meant
from lit_ppo.runs.assemble import assemble
from lit_ppo.runs.building import spec_from_dict
from lit_ppo.runs.callbacks.checkpoint import AtomicIO, RunCheckpoint
from lit_ppo.runs.callbacks.progress import Progress
from lit_ppo.runs.callbacks.shutdown import Shutdown, Stopped, TimeLimit
from lit_ppo.runs.callbacks.tracking import MetricsLogger, WandbTracker
from lit_ppo.runs.checks import check_trainer
from lit_ppo.runs.storage.checkpoints import read_checkpoint
from lit_ppo.runs.storage.damage import reading
from lit_ppo.runs.storage.provenance import file_hash
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.errors import BadInput, TrainingError, check_not_blanked, is_machine_fault, one_line
from lit_ppo.support.imports import find_modules_in_working_directory
from lit_ppo.support.serialization import differs
from lit_ppo.support.sharing import without_blanked_credentials, without_credentials
from lit_ppo.tools import video
from lit_ppo.tools.video_callback import Videos

log = logging.getLogger(__name__)

Command = Callable[["Fit"], int]  # maps the checked model and datamodule to an exit code


def fit(
    arguments: list[str], model_class: Any, datamodule_class: Any, instead: Command | None = None, fault_code: int = 0
) -> int:
    """Check all settings, and then train, or call `instead` if that is given.

    If `fault_code` is given, it is the exit code after a fault of the machine, such as a full disk.
    """
    set_up_terminal()
    # `signals` is the outer block, so that signals are still handled while `ranks` shuts down.
    with ExitStack() as signals, Ranks(Shutdown(), trains=instead is None) as ranks:
        signals.enter_context(ranks.shutdown.listening(ranks.abort))
        ranks.exit_code = _fit(arguments, model_class, datamodule_class, instead, ranks)
    return fault_code if fault_code and ranks.is_machine_fault else ranks.exit_code


def _fit(arguments: list[str], model_class: Any, datamodule_class: Any, instead: Command | None, ranks: Ranks) -> int:
    find_modules_in_working_directory()
    classes = {"model_class": model_class or PPO, "datamodule_class": datamodule_class or RolloutDataModule}
    layers, flags = read_arguments(arguments, types := key_types(**classes))
    for path in (Path(source) for _, source in layers):
        if path.name == "config.yaml":
            check_classes(path, RunFolder(path.parent).metadata(), classes)
    if TRUST not in flags:
        check_shared_configs(layers, types)
    layers = [(without_blanked_credentials(tree), source) for tree, source in layers]
    settings, given = stack_settings(layers, types), None
    if (ckpt_path := settings.values.get("ckpt_path")) is not None:
        given = Saved(Path(ckpt_path).expanduser())
        check_classes(given.path, given.class_names, classes)
        settings = stack_settings(
            [(without_blanked_credentials(given.config) | {"run_dir": None}, ckpt_path), *layers], types
        )
    elif old_defaults := _old_defaults(settings.values.get("run_dir")):
        settings = stack_settings([(old_defaults, COMMAND_LINE), *layers], types)
    used = {key: value for key, value in settings.values.items() if key.startswith(("data.", "model.", "evaluation."))}
    check_not_blanked("The config", used | ({} if given else {"init_from": settings.values.get("init_from")}))
    settings.values.pop("ckpt_path", None)  # or LightningCLI would let its hyperparameters override the command line
    try:
        return Fit(arguments, settings, flags, classes, given, _run_name(layers), instead, ranks).exit_code
    except BadInput as error:
        raise settings.with_sources(error) from error
    except (OSError, TrainingError) as error:  # such as a full disk, or a worker that cannot start
        return ranks.fail(error)


class Fit(ConfiguredCLI):
    """The `fit` command. LightningCLI's constructor calls the four methods after `__init__`, in this order."""

    def __init__(
        self,
        arguments: list[str],
        settings: Settings,
        flags: list[str],
        classes: dict[str, type],
        given: Saved | None,
        name: str | None,
        instead: Command | None,
        ranks: Ranks,
    ) -> None:
        self.classes, self.given, self.name, self.instead = classes, given, name, instead
        self.ranks, self.shutdown, self.exit_code = ranks, ranks.shutdown, 0
        self.command, self.trust = ["python", *messages.program(classes), "fit", *arguments], TRUST in flags
        super().__init__(settings, [flag for flag in flags if flag != TRUST], **classes)

    def before_instantiate_classes(self) -> None:
        self.run_config = self.full_config()
        # A datamodule's subclass may set the env itself, and the config then has no such key.
        self.env_name = self.run_config["data"].get("env", self.classes["datamodule_class"].__name__)
        self.plan = Plan(self.run_config["run_dir"], self.given, self.name or self.env_name)
        if self.plan.start:
            check_classes(self.plan.start.path, self.plan.start.class_names, self.classes)
        self.plan.identity |= {key: cls.__name__ for key, cls in self.classes.items()}
        self.changes = self._changes()
        self.plan.check(self.changes)
        self.run_config["run_dir"] = str(self.plan.folder.path)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        built, folder, run_id = self.config_init.fit, self.plan.folder, self.plan.identity["id"]
        options = vars(built.trainer).copy()
        for key, default in {"max_steps": -1, "min_steps": None, "min_epochs": None}.items():
            if options[key] != default:
                raise BadInput(f"trainer.{key} breaks resuming. Use data.total_steps, or trainer.max_epochs to pause.")

        given = _as_list(options["callbacks"])
        if any(map(_stops_in_mid_epoch, given, _as_list(self.run_config["trainer"]["callbacks"]))):
            raise BadInput(
                "trainer.callbacks: Timer would stop in the middle of an epoch, which breaks resuming. "
                "Use trainer.max_time instead, or set the Timer's interval to epoch."
            )
        source = self.run_config["init_from"]
        self.warm_start = (
            None if self.plan.start or source is None else WarmStart(Path(source).expanduser(), self.trust)
        )
        if earlier := self.plan.start or self.warm_start:
            with reading(earlier.path):
                self.datamodule.show_as_trained(spec_from_dict(earlier.policy["spec"]), earlier.policy["hides_text"])
        options["accelerator"] = devices.choose_accelerator(options, self.model, self.datamodule)
        self.plugins = _as_list(options["plugins"])

        try:
            callbacks = [built.evaluation, self.shutdown, *given]
            if built.evaluation.video:
                callbacks.insert(1, Videos(built.evaluation, folder))
            if options["max_time"] is not None:
                callbacks.append(TimeLimit(options.pop("max_time")))
            if options["enable_progress_bar"] is not False:
                callbacks.append(Progress())
            self.saves = options["enable_checkpointing"] is not False and not options["fast_dev_run"]
            if self.saves:
                callbacks.append(RunCheckpoint(built.checkpoint, folder, self._run_entry))
            if options["logger"] in (None, True):
                tracked = built.wandb.mode != "disabled"
                options["logger"] = (
                    WandbTracker(built.wandb, folder, run_id, self.run_config, self.command) if tracked else None
                )
            options |= {
                "callbacks": callbacks,
                "plugins": launchers.with_environment(self.plugins, options["num_nodes"]),
                "logger": [*_as_list(options["logger"]), MetricsLogger(folder)],
                "default_root_dir": options["default_root_dir"] or folder.path,
                "max_epochs": -1 if options["max_epochs"] is None else options["max_epochs"],
            }
            devices.check_strategy(options["strategy"])
            trainer = Trainer(**options)
        except BadInput:
            raise
        except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
            raise BadInput(f"The trainer options cannot be used ({one_line(error)})") from error
        trainer.strategy.checkpoint_io = AtomicIO()
        return trainer

    def after_instantiate_classes(self) -> None:
        """Refuse what `trainer.fit` would refuse, before the run's folder is made."""
        check_trainer(self.trainer)
        launchers.check_processes(self.trainer, self.plugins)
        self.ranks.join(self.trainer, self.plan.folder.last if self.saves else None, messages.program(self.classes))
        self.trainer.accelerator.setup_device(self.trainer.strategy.root_device)  # an env may allocate on "cuda"
        envs = self.datamodule.open_envs()
        with ExitStack() as on_failure:
            on_failure.callback(self.datamodule.close_envs)
            devices.build_and_choose_threads(self.model, self.datamodule.spec)
            self.model.check_settings(self.datamodule, self._chosen_keys())
            assemble(self.model, self.datamodule, self.trainer)
            self.model.configure_optimizers()  # only to refuse a bad one early
            if self.plan.start:
                self.plan.start.check_fits(self.model)
                self.model.note_stored_settings()
            elif self.warm_start:
                self.warm_start.load(self.model.policy, self.datamodule)
                source = self.run_config["init_from"]
                self.plan.provenance.files[source] = file_hash(source) or ""
            if not self.plan.start:
                check_bounds_are_meant(self.model.policy)
            evaluation = self.config_init.fit.evaluation
            if evaluation.video and (evaluation.has_own_envs or abilities_of(envs).can_be_made_again):
                video.check(self.model.policy, evaluation.maker(self.datamodule.env_maker))
            evaluation.check(self.model, self.datamodule, self.trainer.world_size)
            if isinstance(self.trainer.logger, WandbTracker) and self.trainer.is_global_zero:
                self.trainer.logger.check()
            on_failure.pop_all()

    def fit(self, **kwargs: Any) -> None:
        trainer, data, plan = self.trainer, self.datamodule, self.plan
        try:
            if self.instead is not None:
                self.exit_code = self.instead(self)
                return
            if reason := messages.reason_not_to_train(trainer, data, plan, self.changes):
                self.ranks.decline(reason)
                return
            with plan.folder.locked() if trainer.is_global_zero else nullcontext():
                if plan.start:
                    plan.provenance.note_resume(plan.start.env_steps, self.changes)
                self.note_imports()
                if trainer.is_global_zero:
                    plan.identity["total_steps"] = data.total_steps  # for `report`, if the config lacks the key
                    plan.prepare(self.run_config, self.changes)
                ranks = f"{trainer.world_size} ranks x " if trainer.world_size > 1 else ""
                log.info(f"Training on {self.env_name} with {ranks}{data.num_envs} envs, in {plan.folder.path}")
                log.info(self.model.policy.summary())
                if self.run_config["init_from"] and not plan.start:
                    log.info(f"Weights and statistics start from {self.run_config['init_from']}.")
                self.shutdown.defer(prints=trainer.local_rank == 0)
                self.ranks.start_others()
                self.exit_code = self._train(**kwargs)
        finally:
            data.close_envs()

    def _train(self, **kwargs: Any) -> int:
        trainer = self.trainer
        try:
            trainer.fit(**kwargs, ckpt_path=self.plan.start.path if self.plan.start else None, weights_only=True)
        except SIGTERMException:  # SIGTERM came just before our handler replaced Lightning's
            return self.ranks.fail(Stopped(signal.SIGTERM))
        except Exception as error:
            if not is_machine_fault(error):
                with suppress(OSError):
                    self._record_outcome(failed=one_line(error))
            return self.ranks.fail(error)
        if self.model.is_finished:
            log.info(messages.finished(self.model, self.datamodule, self.config.fit.evaluation.episodes, self.plan))
        else:
            log.info(messages.unfinished(trainer, self.datamodule, self.shutdown.pauses, self.ranks.advice()))
        steps = self.datamodule.history.env_steps
        self._record_outcome(ended_at=steps, **({"finished_at": steps} if self.model.is_finished else {}))
        return 0 if self.model.is_finished else self.shutdown.exit_code or 0

    def _run_entry(self) -> dict[str, Any]:
        self.note_imports()
        return {"id": self.plan.identity["id"], "config": self.run_config, **vars(self.plan.provenance)}

    def note_imports(self) -> None:
        """The script that started the run counts only if it defines a part of it."""
        envs = (self.run_config[section].get("env") for section in ("data", "evaluation"))
        creators = [gym.registry[name].entry_point for name in envs if name in gym.registry]
        homes = [getattr(part, "__module__", part) for part in (*self.classes.values(), *creators)]
        self.plan.provenance.note_imports(with_script="__main__" in f"{homes}{self.run_config}")

    def _record_outcome(self, **outcome: Any) -> None:
        if self.trainer.is_global_zero:
            rules = self.model.policy.rules
            advice = self.model.policy.env_notes.needs_a_team if rules.team is None else ""
            self.note_imports()
            self.plan.write_identity(is_sampled=not rules.deterministic, needs_a_team=advice, **outcome)

    def _chosen_keys(self) -> list[str]:
        """Leave out the keys of a preset or an earlier run, which may tune a feature that this run has off."""
        if self.plan.start:
            return list(self.changes)
        files = {source for source in self.settings.sources.values() if source != COMMAND_LINE}
        inherited = {source for source in files if _is_inherited(Path(source))}
        return [key for key, source in self.settings.sources.items() if source not in inherited]

    def _changes(self) -> Changes:
        if self.plan.earlier_config is None:
            return {}
        flatten = self.settings.flatten
        old = dict(flatten(self.full_config(defaults=True))) | dict(flatten(self.plan.earlier_config))
        new = {key: value for key, value in flatten(self.run_config) if key != "run_dir"}
        # A section that is turned on is one change: its keys had no value before.
        return {key: (old[key], value) for key, value in new.items() if key in old and _differs(key, old[key], value)}


def _is_inherited(config: Path) -> bool:
    is_of_a_run = config.name == "config.yaml" and bool(RunFolder(config.parent).metadata())
    return is_of_a_run or is_preset(config)


def _differs(key: str, old: Any, new: Any) -> bool:
    return differs(without_credentials({key: old}), without_credentials({key: new}))


def _old_defaults(run_dir: str | None) -> dict[str, Any]:
    """Return the defaults that the run in this folder began with, where today's differ."""
    if run_dir and (last := RunFolder(Path(run_dir).expanduser()).last).is_file():
        with suppress(BadInput):  # `Plan` says what is wrong with it
            return read_checkpoint(last, policy_only=True).get("run", {}).get("old_defaults", {})
    return {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _stops_in_mid_epoch(callback: Callback, config: dict[str, Any]) -> bool:
    """Return whether the callback is a `Timer` that checks its limit after each gradient step."""
    has_limit = isinstance(callback, Timer) and callback.time_remaining() is not None
    return has_limit and config.get("init_args", {}).get("interval") == "step"


def _run_name(layers: list[tuple[dict[str, Any], str]]) -> str | None:
    """Return the name of the first config file that is neither an overlay nor a run's config.yaml."""
    paths = [Path(source) for _, source in layers if source != COMMAND_LINE]
    return next((path.stem for path in paths if path.parent.name != "overlays" and path.stem != "config"), None)
