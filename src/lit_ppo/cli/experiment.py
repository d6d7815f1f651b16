"""What `sweep` and `tune` share: the options of `fit`, and checking and training their variants."""

import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from lit_ppo.cli import exit_code, messages
from lit_ppo.cli.config_file import find_config
from lit_ppo.cli.fit import Fit, fit
from lit_ppo.cli.parser import key_types, stack_settings
from lit_ppo.cli.report import report
from lit_ppo.cli.settings import COMMAND_LINE, TRUST, Settings, read_arguments
from lit_ppo.cli.shared_configs import check_shared_configs
from lit_ppo.cli.values import is_text
from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.module import PPO
from lit_ppo.runs.callbacks.shutdown import Stopped
from lit_ppo.runs.storage.files import write_atomically
from lit_ppo.runs.storage.outputs import digest
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.runs.storage.yaml_files import read_config, to_yaml
from lit_ppo.support.errors import BadInput, TrainingError, plural
from lit_ppo.support.imports import find_modules_in_working_directory
from lit_ppo.tools.experiments.display import Display
from lit_ppo.tools.experiments.grid import CONFIG, Variant, describe
from lit_ppo.tools.experiments.pool import LOG, MACHINE_FAULT, Job, Outcome, Pool
from lit_ppo.tools.experiments.reuse import earlier_runs, mismatch, start_afresh
from lit_ppo.tools.experiments.scores import has_finished
from lit_ppo.tools.report.runs import Run

OWN_KEYS = {"seed_everything": "its seed", "run_dir": "its folder"}
CHECKED = "checked.yaml"  # where a check leaves what it has built
AFTER_A_PAUSE = "To resume, run the command again. If trainer.max_epochs paused the runs, give a larger one."

Variants = dict[Path, Variant]  # by the folder that holds a run for each seed


class Experiment:
    """Runs under one folder, which share the options of `fit` and each add a variant and a seed."""

    def __init__(self, arguments: list[str], output: Path, jobs: int, model_class: Any, datamodule_class: Any) -> None:
        find_modules_in_working_directory()
        if (output.exists() and not output.is_dir()) or RunFolder(output).identity_file.exists():
            raise BadInput(f"--output must be a folder for the runs, but {output} is a file or a single run.")
        self.output, self.jobs = output, jobs
        self.classes = {"model_class": model_class or PPO, "datamodule_class": datamodule_class or RolloutDataModule}
        self.types = key_types(**self.classes)
        self.text_keys = {CONFIG, *(key for key, hint in self.types.items() if is_text(hint))}
        layers, flags = read_arguments(arguments, self.types)
        self._trust = [TRUST] if TRUST in flags else []
        if set(flags) - {TRUST}:  # such as --print_config, which prints and exits
            fit(arguments, model_class, datamodule_class)
        self._options = [
            next(iter(tree.items())) if source == COMMAND_LINE else (CONFIG, source) for tree, source in layers
        ]
        self._scratch, self._copies = TemporaryDirectory(), dict[str, str]()
        self._checked: dict[Path, dict[str, Any]] = {}  # by variant's folder: its whole config, and where it starts
        self.program = [sys.executable, *messages.program(self.classes)]

    def arguments(self, variant: Variant) -> list[str]:
        """Return the options of `fit`. A variant's config file follows the other files, and its keys come last."""
        for key in OWN_KEYS.keys() & variant.keys():
            raise BadInput(f"{key} cannot be varied, since each run is given {OWN_KEYS[key]}.")
        options = [*self._options, *((key, value) for key, value in variant.items() if key != CONFIG)]
        if variant.get(CONFIG, "null") != "null":
            last = max((index for index, (key, _) in enumerate(options) if key == CONFIG), default=-1)
            options.insert(last + 1, (CONFIG, variant[CONFIG]))
        words = [f"--{key}={self._copies.get(value, value) if key == CONFIG else value}" for key, value in options]
        return words + self._trust

    def copy_configs(self, variants: Iterable[Variant], folder: Path | None = None) -> None:
        """Read the config files from copies from now on, so that an edit cannot change the runs that still wait."""
        names = {value for key, value in self._options if key == CONFIG} | {own.get(CONFIG, "null") for own in variants}
        for name in names - {"null"}:
            content = (path := find_config(name)).read_bytes()
            copy = (folder or Path(self._scratch.name)) / f"{digest(content)[:12]}-{path.name}"
            write_atomically(copy, content)
            self._copies[name] = str(copy)

    def settings(self, variant: Variant) -> Settings:
        """Stack the options, which refuses an unknown key and a value of the wrong type."""
        layers = read_arguments(self.arguments(variant), self.types)[0]
        if not self._trust:
            check_shared_configs(layers, self.types)
        return stack_settings(layers, self.types)

    def job(self, variant: Variant, folder: Path, seed: int) -> Job:
        values, name = self.settings(variant).values, unquote(folder.relative_to(self.output).as_posix())
        own = {
            "seed_everything": seed,
            "run_dir": folder,
            "wandb.group": values.get("wandb.group") or self.output.resolve().name,
            "wandb.name": f"{values['wandb.name']}/{name}" if values.get("wandb.name") else name,
        }
        arguments = [*self.arguments(variant), *(f"--{key}={value}" for key, value in own.items())]
        devices = str(values.get("trainer.devices", 1))
        envs = [str(values.get(key)) for key in ("data.env", "evaluation.env")]
        return Job(name, arguments, folder, int(devices) if devices.isdigit() else None, envs)

    @contextmanager
    def pool(self, instead: Callable[[Fit], int] | None = None) -> Iterator[Pool]:
        if self.settings({}).values.get("wandb.mode") != "disabled":
            import_module("wandb")  # before forking, which saves about a second in each run
        try:
            with Pool(partial(_fit, self.program, self.classes, instead), self.jobs) as pool:
                yield pool
        except Stopped:
            print("Stopped. Run the same command to go on.", file=sys.stderr)
            raise

    def check(self, variants: Variants, seed: int, further: Callable[[Fit], None] | None = None) -> None:
        """Refuse whatever `fit` would, such as an env that cannot be made, and whatever `further` raises."""
        with TemporaryDirectory() as scratch, self.pool(partial(_save_checked, further)) as pool:
            jobs = {}
            for index, (folder, variant) in enumerate(variants.items()):
                job, place = self.job(variant, folder / str(seed), seed), Path(scratch, str(index))
                arguments = [*job.arguments, f"--run_dir={place}"]
                jobs[replace(job, name=describe(variant), arguments=arguments, folder=place)] = folder
            for outcomes in pool.run(jobs):
                for outcome in outcomes:
                    if outcome.code:
                        name, reason = outcome.job.name, outcome.reason()
                        error = BadInput if outcome.code == 2 else TrainingError
                        raise error(f"With {name}: {reason}" if name else reason)
                    self._checked[jobs[outcome.job]] = read_config(outcome.job.folder / CHECKED)

    def check_runs(self, variants: Variants) -> list[Path]:
        """Refuse a run that is here but is not what this command would train. Return the failed ones of that kind."""
        stale = []
        for folder, variant in variants.items():
            checked, given = self._checked[folder], set(self.settings(variant).values)
            for path in earlier_runs(folder):
                run = Run.read(path, [])
                if (
                    reason := mismatch(run, checked["config"] | checked["classes"], given, checked["starts_at"])
                ) is None:
                    continue
                if not run.has_failed:
                    raise BadInput(f"{path} {reason}, so new runs would not be like it. Give a new --output.")
                stale.append(path)
        return stale

    def train(self, variants: Variants, seeds: Sequence[int]) -> tuple[list[Path], list[Path]]:
        """Train each checked variant on each seed, if need be. Return the runs that failed, and that paused."""
        for path in self.check_runs(variants):
            if int(path.name) in seeds:  # the edit may be the cure for its failure
                start_afresh(path)
        # Seed by seed, so that all variants can be compared while the rest is still training.
        runs = [(path, seed) for seed in seeds for path in variants if not _is_done(path / str(seed))]
        total, failed, paused = len(variants) * len(seeds), [], []
        done = f", of which {total - len(runs)} finished earlier" if len(runs) < total else ""
        print(f"{plural(total, 'run')} in {self.output}/{done}. Each run's output goes to its {LOG}.", flush=True)
        with self.pool() as pool, Display("runs", total, total - len(runs)) as display:
            for outcomes in pool.run(self.job(variants[path], path / str(seed), seed) for path, seed in runs):
                for outcome in outcomes:
                    with suppress(OSError, BadInput):  # the folder may be what made the run fail
                        self._record(outcome)
                    if outcome.code:
                        failed.append(outcome.job.folder)
                        display.ended(f"{outcome.job.folder} failed: {outcome.reason()}")
                    elif has_finished(outcome.job.folder):
                        display.ended(f"{outcome.job.folder} finished.")
                    else:
                        paused.append(outcome.job.folder)
                        display.ended(f"{outcome.job.folder} did not finish: {outcome.reason()}")
                display.update(pool.running)
        return failed, paused

    def report(self, variants: Variants) -> None:
        """Report on the variants, if any has logged something."""
        runs = {folder: [Run.read(path, []) for path in earlier_runs(folder)] for folder in variants}
        if any(run.steps for own in runs.values() for run in own):
            print()
            report([f"--output={self.output}", *(str(folder) for folder, own in runs.items() if own)])

    def _record(self, outcome: Outcome) -> None:
        """Note a failure that the run could not, as when it was killed or never began, so that reports count it."""
        folder = RunFolder(outcome.job.folder)
        metadata = folder.metadata()
        if outcome.has_failed and "failed" not in metadata:
            with folder.locked():
                checked = self._checked[folder.path.parent]
                if not any(map(Path.exists, folder.replaceable)):
                    config = checked["config"] | {"seed_everything": int(folder.path.name), "run_dir": str(folder.path)}
                    folder.write(folder.config, to_yaml(config).encode())
                    metadata = {"id": secrets.token_hex(4), **checked["classes"], **checked["identity"]}
                if metadata:
                    folder.write_identity(metadata | {"failed": outcome.reason()})
        elif not outcome.code and metadata.pop("failed", None) is not None:  # only its last evaluation had failed
            folder.write_identity(metadata)


def _is_done(path: Path) -> bool:
    """Return whether the run is certainly finished. For any other run, `fit` decides."""
    folder = RunFolder(path)
    return folder.last.exists() and "finished_at" in folder.metadata() and has_finished(path)


def _save_checked(further: Callable[[Fit], None] | None, built: Fit) -> int:
    if further is not None:
        further(built)
    built.note_imports()
    plan = built.plan
    identity = {key: value for key, value in plan.identity.items() if key == "forked_from"}
    checked = {
        "config": built.run_config,
        "classes": {key: cls.__name__ for key, cls in built.classes.items()},
        "identity": identity | {"total_steps": built.datamodule.total_steps, "source": plan.provenance.source},
        "starts_at": plan.start.env_steps if plan.start else 0,
    }
    write_atomically(plan.folder.path / CHECKED, to_yaml(checked).encode())
    return 0


def _fit(
    program: list[str], classes: dict[str, type], instead: Callable[[Fit], int] | None, arguments: list[str]
) -> int:
    sys.orig_argv = [*program, "fit", *arguments]  # a run on several devices starts its other ranks with these
    return exit_code(lambda: fit(arguments, **classes, instead=instead, fault_code=MACHINE_FAULT), MACHINE_FAULT)
