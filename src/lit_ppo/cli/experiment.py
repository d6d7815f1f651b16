"""What `sweep` and `tune` share: the options of `fit`, and checking and training their variants."""

import inspect
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from lit_ppo.cli import exit_code, messages
from lit_ppo.cli.config_file import find_config
from lit_ppo.cli.fit import fit
from lit_ppo.cli.parser import key_types, stack_settings
from lit_ppo.cli.report import report
from lit_ppo.cli.settings import COMMAND_LINE, Settings, read_arguments
from lit_ppo.cli.values import is_text
from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.module import PPO
from lit_ppo.runtime.callbacks.evaluation import Evaluation
from lit_ppo.runtime.callbacks.shutdown import Stopped
from lit_ppo.runtime.storage.run_folder import RunFolder
from lit_ppo.support.errors import BadInput, TrainingError, plural
from lit_ppo.support.imports import find_modules_in_working_directory
from lit_ppo.support.serialization import differs
from lit_ppo.support.yaml_files import read_config
from lit_ppo.tools.experiments.display import Display
from lit_ppo.tools.experiments.grid import CONFIG, Variant, describe
from lit_ppo.tools.experiments.pool import LOG, Job, Pool
from lit_ppo.tools.experiments.scores import has_finished

OWN_KEYS = {"seed_everything": "its seed", "run_dir": "its folder"}
STEPS = "data.total_steps"
# `fit` lets these change in a run's folder, though they change what its score means.
DEFAULTS = {STEPS: inspect.signature(RolloutDataModule).parameters["total_steps"].default} | {
    f"evaluation.{name}": own.default for name, own in inspect.signature(Evaluation).parameters.items()
}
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
        if flags:  # such as --print_config, which prints and exits
            fit(arguments, model_class, datamodule_class)
        self._options = [
            next(iter(tree.items())) if source == COMMAND_LINE else (CONFIG, source) for tree, source in layers
        ]
        self._scratch, self._copies = TemporaryDirectory(), dict[str, str]()
        self.program = [sys.executable, *messages.program(self.classes)]

    def arguments(self, variant: Variant) -> list[str]:
        """Return the options of `fit`. A variant's config file follows the other files, and its keys come last."""
        for key in OWN_KEYS.keys() & variant.keys():
            raise BadInput(f"{key} cannot be varied, since each run is given {OWN_KEYS[key]}.")
        options = [*self._options, *((key, value) for key, value in variant.items() if key != CONFIG)]
        if variant.get(CONFIG, "null") != "null":
            last = max((index for index, (key, _) in enumerate(options) if key == CONFIG), default=-1)
            options.insert(last + 1, (CONFIG, variant[CONFIG]))
        return [f"--{key}={self._copies.get(value, value) if key == CONFIG else value}" for key, value in options]

    def copy_configs(self, variants: Iterable[Variant]) -> None:
        """Read the config files from copies from now on, so that an edit cannot change the runs that still wait."""
        names = {value for key, value in self._options if key == CONFIG} | {own.get(CONFIG, "null") for own in variants}
        for index, name in enumerate(names - {"null"}):
            path = find_config(name)
            self._copies[name] = str(shutil.copy(path, Path(self._scratch.name, f"{index}-{path.name}")))

    def settings(self, variant: Variant) -> Settings:
        """Stack the options, which refuses an unknown key and a value of the wrong type."""
        return stack_settings(read_arguments(self.arguments(variant), self.types)[0], self.types)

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
        return Job(name, arguments, folder, int(devices) if devices.isdigit() else None)

    @contextmanager
    def pool(self, trains: bool = True) -> Iterator[Pool]:
        if self.settings({}).values.get("wandb.mode") != "disabled":
            import_module("wandb")  # before forking, which saves about a second in each run
        try:
            with Pool(partial(_fit, self.program, self.classes, trains), self.jobs) as pool:
                yield pool
        except Stopped:
            print("Stopped. Run the same command to go on.", file=sys.stderr)
            raise

    def check(self, variants: Variants, seed: int) -> None:
        """Refuse whatever `fit` would, such as an env that cannot be made, or a folder with other settings."""
        with TemporaryDirectory() as logs, self.pool(trains=False) as pool:
            jobs = []
            for index, (folder, variant) in enumerate(variants.items()):
                own = next((int(run.name) for run in _earlier_runs(folder)), seed)
                job = self.job(variant, folder / str(own), own)
                jobs.append(replace(job, name=describe(variant), folder=Path(logs, str(index))))
            for outcomes in pool.run(jobs):
                for outcome in (own for own in outcomes if own.code):
                    reason = outcome.reason().replace("--run_dir", "--output")
                    error = BadInput if outcome.code == 2 else TrainingError
                    raise error(f"With {outcome.job.name}: {reason}" if outcome.job.name else reason)

    def warn_of_changes(self, variants: Variants) -> None:
        """Warn if an existing run has another length or other evaluation settings than the new runs."""
        warnings: dict[str, str] = {}
        for folder, variant in variants.items():
            now = self._with_defaults(variant)
            for run in _earlier_runs(folder):
                saved = dict(Settings(self.types).flatten(read_config(RunFolder(run).config)))
                for key in (key for key in DEFAULTS if differs(saved.get(key, now[key]), now[key])):
                    effect = (
                        "Its schedules started with the old length, so it will differ from a new run."
                        if key == STEPS
                        else "The evaluations that it has made stay as they are."
                    )
                    warnings.setdefault(key, f"Warning: {run} has {key} {saved[key]}, not {now[key]}. {effect}")
        for text in warnings.values():
            print(f"{text} For runs that are all alike, give a new --output.", file=sys.stderr)

    def train(self, variants: Variants, seeds: Sequence[int]) -> tuple[list[Path], list[Path]]:
        """Train each variant on each seed, except where that is done. Return the runs that failed, and that paused."""
        steps = {path: self._with_defaults(variant)[STEPS] for path, variant in variants.items()}
        # Seed by seed, so that all variants can be compared while the rest is still training.
        runs = [(path, seed) for seed in seeds for path in variants if not _has_reached(path / str(seed), steps[path])]
        total, failed, paused = len(variants) * len(seeds), [], []
        done = f", of which {total - len(runs)} finished earlier" if len(runs) < total else ""
        print(f"{plural(total, 'run')} in {self.output}/{done}. Each run's output goes to its {LOG}.", flush=True)
        with self.pool() as pool, Display("runs", total, total - len(runs)) as display:
            for outcomes in pool.run(self.job(variants[path], path / str(seed), seed) for path, seed in runs):
                for outcome in outcomes:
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

    def report(self, variants: Variants, failed: Sequence[Path]) -> None:
        """Report on the variants that have logged something. A run that failed counts as unfinished."""
        logs = {path: (RunFolder(run).metrics_file for run in path.iterdir() if run.is_dir()) for path in variants}
        if folders := [path for path, own in logs.items() if any(file.last_step() for file in own)]:
            print()
            report([f"--output={self.output}", *map(str, folders)], failed)

    def _with_defaults(self, variant: Variant) -> dict[str, Any]:
        return DEFAULTS | self.settings(variant).values


def _earlier_runs(folder: Path) -> list[Path]:
    return [path.parent for path in sorted(folder.glob("*/config.yaml")) if path.parent.name.isdecimal()]


def _has_reached(path: Path, steps: int) -> bool:
    """Return whether the run is certainly finished. For any other run, `fit` decides."""
    folder = RunFolder(path)
    return folder.last.exists() and steps <= folder.metrics_file.last_step() == folder.metadata().get("finished_at")


def _fit(program: list[str], classes: dict[str, type], trains: bool, arguments: list[str]) -> int:
    sys.orig_argv = [*program, "fit", *arguments]  # a run on several devices starts its other ranks with these
    return exit_code(lambda: fit(arguments, **classes, instead=None if trains else lambda model, data: 0))
