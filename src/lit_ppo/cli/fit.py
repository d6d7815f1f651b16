"""`python -m lit_ppo fit`. Everything is checked before the run's folder is touched."""

import logging
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from pytorch_lightning import seed_everything
from pytorch_lightning.utilities.exceptions import SIGTERMException

from lit_ppo.cli.classes import RunClasses
from lit_ppo.cli.parser import Config, check_shared_configs, key_types, stack_settings
from lit_ppo.cli.ranks import Ranks
from lit_ppo.cli.resume import Changes, FolderPlan, Saved
from lit_ppo.cli.stacking import COMMAND_LINE, TRUST, ConfigLayer, is_preset, read_arguments
from lit_ppo.cli.subclasses import Subclasses
from lit_ppo.cli.trainer import build_and_choose_threads, check_trainer_options, make_trainer, saves_checkpoints
from lit_ppo.cli.warm_start import WarmStart
from lit_ppo.envs.inspection import abilities_of
from lit_ppo.networks.config import NetworkConfig
from lit_ppo.networks.fine_tuning import load_pretrained
from lit_ppo.networks.heads import check_bounds_are_meant
from lit_ppo.runs.assemble import assemble
from lit_ppo.runs.building import spec_from_dict
from lit_ppo.runs.callbacks.progress import set_up_terminal, short
from lit_ppo.runs.callbacks.run_logger import RunLogger
from lit_ppo.runs.callbacks.shutdown import Shutdown, Stopped
from lit_ppo.runs.callbacks.tracking import WandbTracker
from lit_ppo.runs.loading import check_network
from lit_ppo.runs.storage.checkpoints import read_checkpoint, restoring
from lit_ppo.runs.storage.migrations.changed_defaults import put_back
from lit_ppo.runs.storage.provenance import env_name, file_hash
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.errors import BadInput, TrainingError, check_not_blanked, is_machine_fault, one_line, reading
from lit_ppo.support.imports import find_modules_in_working_directory
from lit_ppo.support.sharing import shareable, without_blanked_credentials, without_credentials
from lit_ppo.support.trees import differs
from lit_ppo.tools import video

log = logging.getLogger(__name__)

LOG_STD = "model.network.log_std_init"

Instead = Callable[["Fit"], int]  # takes a run that is ready to train, and returns an exit code


def fit(arguments: list[str], classes: RunClasses, instead: Instead | None = None, fault_code: int = 0) -> int:
    """Check all settings, and then train, or call `instead` if that is given.

    If `fault_code` is given, it is the exit code after a fault of the machine, such as a full disk.
    """
    set_up_terminal()
    find_modules_in_working_directory()
    # `signals` is the outer block, so that signals are still handled while `ranks` shuts down.
    with ExitStack() as signals, Ranks(Shutdown(), classes.program, trains=instead is None) as ranks:
        signals.enter_context(ranks.shutdown.listening(ranks.abort))
        request = Request(arguments, classes)
        try:
            Fit(request, ranks).run(instead)
        except BadInput as error:
            raise request.settings.with_sources(error) from error
        except (OSError, TrainingError) as error:  # such as a full disk, or a worker that cannot start
            ranks.fail(error)
    return fault_code if fault_code and ranks.is_machine_fault else ranks.exit_code


class Request:
    """What the command line asks for: its files and options, on top of the config of the run that it resumes.

    Attributes:
        given: The checkpoint that `ckpt_path` names.
        name: That of the first config file which is neither an overlay nor a run's config.yaml.
        chosen: The keys that the user has set, rather than a preset or an earlier run.
    """

    def __init__(self, arguments: list[str], classes: RunClasses) -> None:
        types = key_types(classes)
        layers, flags = read_arguments(arguments, types)
        files = [Path(layer.source) for layer in layers if layer.source != COMMAND_LINE]
        self.classes = classes
        self.command = ["python", *classes.program, "fit", *arguments]
        self.flags = [flag for flag in flags if flag != TRUST]
        self.trust = TRUST in flags
        self.name = next((file.stem for file in files if file.parent.name != "overlays" and file.stem != "config"), "")
        for file in files:
            if file.name == "config.yaml":
                classes.check_trained(file, RunFolder(file.parent).metadata())
        if not self.trust:
            check_shared_configs(layers, types)

        layers = [ConfigLayer(without_blanked_credentials(layer.tree), layer.source) for layer in layers]
        asked = stack_settings(layers, types)
        of_runs = {str(file) for file in files if file.name == "config.yaml" and RunFolder(file.parent).metadata()}
        presets = {str(file) for file in files if is_preset(file)}
        self.chosen = [key for key, source in asked.sources.items() if source not in of_runs | presets]
        self.given = None
        if (ckpt_path := asked.values.get("ckpt_path")) is not None:
            self.given = Saved(Path(ckpt_path).expanduser())
            classes.check_trained(self.given.path, self.given.class_names)
            earlier = self.given.config | self.given.run.get("arguments", {})
            stored = ConfigLayer(without_blanked_credentials(earlier) | {"run_dir": None}, ckpt_path)
        else:
            run = _run_in(asked.values.get("run_dir"))
            earlier = run.get("config", {}) | run.get("arguments", {})
            stored = ConfigLayer(run.get("old_defaults", {}), COMMAND_LINE)  # of the release that it began with
        self.settings = stack_settings([stored, *layers], types)
        # A run's config.yaml lists every key, set or not. Its checkpoint tells which ones the classes were given.
        passed = [key for key, source in asked.sources.items() if source not in of_runs]
        passed += [f"{section}.{name}" for section in classes.by_section for name in earlier.get(section, ())]
        self.subclasses = Subclasses(self.chosen, asked.sources, passed, self.settings.of_base)

        used = ("data.", "model.", "evaluation.", *([] if self.given else ["init_from"]))
        values = {key: value for key, value in self.settings.values.items() if key.startswith(used)}
        check_not_blanked("The config", values)


class Fit:
    """One run of the command: its config, where it starts, and the model, the datamodule and the Trainer."""

    def __init__(self, request: Request, ranks: Ranks) -> None:
        config = Config(request.settings, request.flags, request.classes)
        self.request = request
        self.ranks = ranks
        self.run_config = config.tree
        seed_everything(self.run_config["seed_everything"], workers=True)
        built = config.build(request.subclasses)
        # A datamodule's subclass may set the env itself, and the config then has no such key.
        self.env_name = env_name(self.run_config["data"], request.classes.datamodule.__name__)
        self.plan = FolderPlan(
            self.run_config["run_dir"], request.given, request.name or self.env_name, request.classes
        )
        self.model = built.model
        self.datamodule = built.data
        self.evaluation = built.evaluation
        source = self.run_config["init_from"]
        parts = self.run_config["init_parts"]
        if parts and source is None:
            raise BadInput("init_parts needs init_from, the checkpoint to take them from.")
        self.warm_start = None if source is None or self.plan.start else WarmStart(source, parts, request.trust)
        if earlier := self.plan.start or self.warm_start:
            with reading(earlier.path):
                self._follow(earlier)
        self.changes = self._changes(config)
        self.plan.check(self.changes)
        folder = self.plan.folder
        self.run_config["run_dir"] = str(folder.path)

        check_trainer_options(built.trainer_options, self.run_config["trainer"])
        tracker = partial(WandbTracker, built.wandb, folder, self.plan.identity["id"], self.run_config, request.command)
        self.trainer = make_trainer(built, folder, ranks.shutdown, tracker, self._run_entry)
        ranks.join(self.trainer, folder.last if saves_checkpoints(built.trainer_options) else None)

    def run(self, instead: Instead | None) -> None:
        try:
            self._check()
            if instead is not None:
                self.ranks.finish(instead(self))
            elif reason := self._reason_not_to_train():
                self._catch_up_loggers()
                self.ranks.decline(reason)
            else:
                with self.plan.folder.locked() if self.trainer.is_global_zero else nullcontext():
                    self._begin()
                    self._train()
        finally:
            self.datamodule.close_envs()

    def note_imports(self) -> None:
        """The script that started the run counts only if it defines a part of it."""
        envs = (self.run_config[section].get("env") for section in ("data", "evaluation"))
        creators = [gym.registry[name].entry_point for name in envs if name in gym.registry]
        homes = [getattr(part, "__module__", part) for part in (*self.request.classes.by_section.values(), *creators)]
        self.plan.provenance.note_imports(with_script="__main__" in f"{homes}{self.run_config}")

    def _follow(self, earlier: Saved | WarmStart) -> None:
        """Take from the checkpoint what the command leaves open."""
        if not (self.warm_start and self.warm_start.parts):  # those may be of another env
            self.datamodule.show_as_trained(spec_from_dict(earlier.policy["spec"]), earlier.policy["hides_text"])
        if self.run_config["init_from"] is not None:
            self._take_network(earlier)
        if isinstance(earlier, Saved):  # a subclass may take no such keys, and so its config cannot hold them
            written = dict(self.request.settings.flatten(self.run_config))
            unwritten = {key: value for key, value in earlier.old_defaults.items() if key not in written}
            put_back(unwritten, self.model, self.datamodule)

    def _note_log_std(self) -> None:
        """A run's config holds the value that it used, which only the env's spaces tell."""
        written = self.run_config["model"].get("network", {})
        if written.get("log_std_init") == "auto":
            written["log_std_init"] = self.model.network.log_std_used(self.datamodule.spec)
            self.plan.identity["is_log_std_auto"] = True  # so that a report knows one method on all envs

    def _take_network(self, earlier: Saved | WarmStart) -> None:
        model, written, subclasses = self.model, self.run_config["model"], self.request.subclasses

        def is_open(key: str, is_default: bool) -> bool:
            return key not in subclasses.asked and (is_default or key in subclasses.of_base)

        default = vars(NetworkConfig())
        taken = {
            name: value
            for name, value in earlier.policy["network"].items()
            if is_open(f"model.network.{name}", getattr(model.network, name) == default[name])
        }
        if (parts := self.run_config["init_parts"]) and not any("action_heads" in part for part in parts):
            taken.pop("log_std_init", None)  # it suits the checkpoint's actions, and these may be others
        if isinstance(earlier, WarmStart):
            check_network(earlier.path, taken, self.request.trust)
        model.network = model.hparams["network"] = replace(model.network, **taken)
        written.get("network", {}).update(taken)  # a subclass may take no such key
        for name in ("normalize_observations", "normalize_values"):
            if is_open(f"model.{name}", getattr(model, name)):
                setattr(model, name, earlier.policy[name])
                model.hparams[name] = earlier.policy[name]
                if name in written:
                    written[name] = earlier.policy[name]

    def _check(self) -> None:
        """Refuse whatever `trainer.fit` would, before the run's folder is made."""
        self.trainer.accelerator.setup_device(self.trainer.strategy.root_device)  # an env may allocate on "cuda"
        envs = self.datamodule.open_envs()
        build_and_choose_threads(self.model, self.datamodule)
        self._note_log_std()
        self.model.check_settings(self.datamodule, list(self.changes) if self.plan.start else self.request.chosen)
        assemble(self.model, self.datamodule, self.trainer)
        self.model.configure_optimizers()
        if self.warm_start:
            self.warm_start.load(self.model.policy, self.datamodule)
            self.plan.provenance.files[self.warm_start.source] = file_hash(self.warm_start.source) or ""
        if self.plan.start:
            self.plan.start.check_fits(self.model)
            self.model.note_stored_settings()
        else:
            load_pretrained(self.model.policy)
            check_bounds_are_meant(self.model.policy)
        evaluation = self.evaluation
        if evaluation.video and (evaluation.has_own_envs or abilities_of(envs).can_be_made_again):
            video.check(self.model.policy, evaluation.maker(self.datamodule.env_maker))
        evaluation.check(self.model, self.datamodule, self.trainer.world_size)
        if isinstance(self.trainer.logger, WandbTracker) and self.trainer.is_global_zero:
            self.trainer.logger.check()

    def _reason_not_to_train(self) -> str | None:
        steps = self.plan.start.env_steps if self.plan.start else 0
        epochs = self.plan.start.epochs if self.plan.start else 0
        if steps >= self.datamodule.total_steps:
            return f"This run is already finished, at {steps:,} steps. A larger --data.total_steps trains it further."
        if self.plan.is_rerun and not self.changes and self.plan.identity.get("finished_at") == steps:
            return f"A callback finished this run at {steps:,} steps. To train it further, give its --ckpt_path."
        if self.trainer.max_epochs is not None and 0 <= self.trainer.max_epochs <= epochs:
            return f"This run is paused after {epochs} epochs. Add --trainer.max_epochs -1 to let it finish."
        return None

    def _begin(self) -> None:
        """Write the run's folder, say what is about to train, and start the other ranks."""
        plan = self.plan
        if plan.start:
            plan.provenance.note_resume(plan.start.env_steps, self.changes)
        self.note_imports()
        if self.trainer.is_global_zero:
            plan.prepare(self.run_config, self.changes, self.datamodule.total_steps)
            self._start_loggers()
        ranks = f"{self.trainer.world_size} ranks x " if self.trainer.world_size > 1 else ""
        log.info(f"Training on {self.env_name} with {ranks}{self.datamodule.num_envs} envs, in {plan.folder.path}")
        if shares := Counter(self.datamodule.history.task_of_env):
            log.info(f"Envs for each task: {', '.join(f'{name} {count}' for name, count in shares.items())}")
        log.info(self.model.policy.summary())
        if self.warm_start:
            log.info(f"Weights and statistics start from {self.warm_start.source}.")
        self.ranks.shutdown.defer(prints=self.trainer.local_rank == 0)
        self.ranks.start_others(self.trainer)

    @property
    def _run_loggers(self) -> list[RunLogger]:
        return [logger for logger in self.trainer.loggers if isinstance(logger, RunLogger)]

    def _start_loggers(self) -> None:
        written = self.plan.folder.metrics_file.rows() if self._run_loggers else []
        for logger in self._run_loggers:
            rows = [{name: float(cell) for name, cell in row.items() if cell} for row in written]
            logger.start(self.plan.identity["id"], shareable(self.run_config), rows)

    def _catch_up_loggers(self) -> None:
        """Give them the rows of a run that will not train."""
        if self._run_loggers and self.trainer.is_global_zero and self.plan.folder.metrics.exists():
            with self.plan.folder.locked():
                self._start_loggers()
                for logger in self._run_loggers:
                    logger.finalize("success")

    def _train(self) -> None:
        data = self.datamodule
        start = self.plan.start
        try:
            with restoring(start.path, lambda: self.trainer.current_epoch > start.epochs) if start else nullcontext():
                self.trainer.fit(
                    self.model, datamodule=data, ckpt_path=start.path if start else None, weights_only=True
                )
        except SIGTERMException:  # SIGTERM came just before our handler replaced Lightning's
            return self.ranks.fail(Stopped(signal.SIGTERM))
        except Exception as error:
            if not is_machine_fault(error):
                with suppress(OSError):
                    self._record_outcome(failed=one_line(error))
            return self.ranks.fail(error)
        steps = data.history.env_steps
        progress = f"{steps:,} steps in {data.history.seconds:.0f} s"
        if self.model.is_finished:
            log.info(f"Finished {progress}. {' '.join(self._results())} The run is in {self.plan.folder.path}")
            self._record_outcome(ended_at=steps, finished_at=steps)
        else:
            code = self.ranks.shutdown.exit_code
            options = " --trainer.max_epochs -1" if data.history.epochs == self.trainer.max_epochs else ""
            log.info(f"{'Stopped' if code else 'Paused'} after {progress}.{self.ranks.advice(options)}")
            self._record_outcome(ended_at=steps)
            self.ranks.finish(code)

    def _results(self) -> Iterator[str]:
        history = self.datamodule.history
        if (score := self.model.epoch_log.row.get("eval/return")) is not None:
            of_each = " of each task" if self.evaluation.maker(self.datamodule.env_maker).tasks else ""
            yield f"Score {short(score)} over {self.evaluation.episodes} evaluation episodes{of_each}."
        elif (score := history.metrics()["episode/return"]) is not None:
            yield f"Score {short(score)} over the last {len(history.episodes)} training episodes."
        else:
            yield "No episode ended, so there is no score."
        for key, limit in self.model.signals.limits.items():
            if (total := history.metrics().get(f"episode/{key}")) is not None:
                yield f"Training episodes {key} {short(total)}, against a limit of {limit:g}."

    def _run_entry(self) -> dict[str, Any]:
        self.note_imports()
        return {
            "id": self.plan.identity["id"],
            "config": self.run_config,
            "arguments": self.request.subclasses.arguments,
            "implied": self.request.subclasses.implied,
            **vars(self.plan.provenance),
        }

    def _record_outcome(self, **outcome: int | str) -> None:
        if self.trainer.is_global_zero:
            rules = self.model.policy.rules
            advice = self.model.policy.env_notes.needs_a_team if rules.team is None else ""
            self.note_imports()
            self.plan.write_identity(is_sampled=not rules.deterministic, needs_a_team=advice, **outcome)

    def _changes(self, config: Config) -> Changes:
        if self.plan.earlier_config is None:
            return {}
        flatten = self.request.settings.flatten
        implied = self.request.subclasses.implied
        run = self.plan.start.run if self.plan.start else {}
        earlier = [
            config.defaults(),
            run.get("old_defaults", {}),
            run.get("implied", implied),
            self.plan.earlier_config,
        ]
        old = {key: value for tree in earlier for key, value in flatten(tree) if key != "run_dir"}
        new = dict([*flatten(implied), *flatten(self.run_config)])
        if "auto" in (old.get(LOG_STD), new.get(LOG_STD)):  # `check_fits` compares the numbers that it stands for
            new.pop(LOG_STD, None)
        # A section that is turned on is one change: its keys had no value before.
        return {key: (old[key], value) for key, value in new.items() if key in old and _differs(key, old[key], value)}


def _differs(key: str, old: Any, new: Any) -> bool:
    return differs(without_credentials({key: old}), without_credentials({key: new}))


def _run_in(run_dir: str | None) -> dict[str, Any]:
    """Return what the last checkpoint in this folder records of its run."""
    if run_dir and (last := RunFolder(Path(run_dir).expanduser()).last).is_file():
        with suppress(BadInput):  # `FolderPlan` says what is wrong with it
            return read_checkpoint(last, policy_only=True).get("run", {})
    return {}
