"""`sweep`, and what `tune` shares with it: checking and training variants of a config on several seeds."""

import secrets
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import unquote

from lit_ppo.cli import exit_code
from lit_ppo.cli.classes import RunClasses
from lit_ppo.cli.fit import Fit, Instead, fit
from lit_ppo.cli.options import read_options
from lit_ppo.cli.parser import check_shared_configs, key_types, stack_settings
from lit_ppo.cli.report import report
from lit_ppo.cli.spelling import is_text
from lit_ppo.cli.stacking import COMMAND_LINE, TRUST, Settings, find_config, read_arguments
from lit_ppo.runs.callbacks.shutdown import Stopped
from lit_ppo.runs.storage.files import digest, write_atomically, write_output
from lit_ppo.runs.storage.migrations.changed_defaults import CHANGED
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.runs.storage.yaml_files import read_config, to_yaml
from lit_ppo.support.errors import BadInput, TrainingError, plural
from lit_ppo.support.imports import find_modules_in_working_directory
from lit_ppo.tools.experiments.grid import CONFIG, Variant, describe, folder_of, read_grid, variants_of
from lit_ppo.tools.experiments.pool import LOG, MACHINE_FAULT, Display, Job, Outcome, Pool, script
from lit_ppo.tools.experiments.results import earlier_runs, has_finished, mismatch, start_afresh
from lit_ppo.tools.report.runs import Run

OWN_KEYS = {"seed_everything": "its seed", "run_dir": "its folder"}
MOST_NAMED = 20  # of the failed runs, in the last message
CHECKED = "checked.yaml"  # where a check leaves what it has built
AFTER_A_PAUSE = "To resume, run the command again. If trainer.max_epochs paused the runs, give a larger one."

Variants = dict[Path, Variant]  # by the folder that holds a run for each seed


class Checked(NamedTuple):
    """What `fit` has made of a variant."""

    config: dict[str, Any]  # with all the defaults
    identity: dict[str, Any]  # the entries of run.json that its runs have in common
    starts_at: int  # 0, unless they fork a checkpoint


class Experiment:
    """Runs under one folder, which share the options of `fit` and each add a variant and a seed."""

    def __init__(self, arguments: list[str], output: Path, jobs: int, classes: RunClasses) -> None:
        find_modules_in_working_directory()
        if (output.exists() and not output.is_dir()) or RunFolder(output).identity_file.exists():
            raise BadInput(f"--output must be a folder for the runs, but {output} is a file or a single run.")
        self.output = output
        self.jobs = jobs
        self.classes = classes
        self.types = key_types(classes)
        self.text_keys = {CONFIG, *(key for key, hint in self.types.items() if is_text(hint))}
        layers, flags = read_arguments(arguments, self.types)
        self._trust = [TRUST] if TRUST in flags else []
        if set(flags) - {TRUST}:  # such as --print_config, which prints and exits
            fit(arguments, classes)
        self._options = [
            next(iter(tree.items())) if source == COMMAND_LINE else (CONFIG, source) for tree, source in layers
        ]
        self._scratch = TemporaryDirectory()
        self._copies: dict[str, str] = {}  # of the config files, by their names
        self._old_defaults: dict[str, Any] = {}
        self.checked: dict[Path, Checked] = {}  # by variant's folder
        self.program = [sys.executable, *classes.program]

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

    def keep_defaults_of(self, runs: Iterable[Path]) -> None:
        """Give new runs the defaults that these earlier ones had, so that they stay comparable."""
        for path in runs:
            with suppress(BadInput):  # whatever uses the run says what is wrong with it
                old = Run.read(path, []).provenance.old_defaults
                self._old_defaults |= {key: old[key] for key in CHANGED if key in old}

    def copy_configs(self, variants: Iterable[Variant], folder: Path | None = None) -> None:
        """Read the config files from copies from now on, so that an edit cannot change the runs that still wait."""
        names = {value for key, value in self._options if key == CONFIG}
        names |= {variant.get(CONFIG, "null") for variant in variants}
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
        values = self.settings(variant).values
        name = unquote(folder.relative_to(self.output).as_posix())
        of_this_run = {
            "seed_everything": seed,
            "run_dir": folder,
            "wandb.group": values.get("wandb.group") or self.output.resolve().name,
            "wandb.name": f"{values['wandb.name']}/{name}" if values.get("wandb.name") else name,
        }
        arguments = [*_as_options(self._old_defaults), *self.arguments(variant), *_as_options(of_this_run)]
        devices = str(values.get("trainer.devices", 1))
        envs = [str(values.get(key)) for key in ("data.env", "evaluation.env")]
        return Job(name, arguments, folder, int(devices) if devices.isdigit() else None, envs)

    @contextmanager
    def pool(self, instead: Instead | None = None) -> Iterator[Pool]:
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
                job = self.job(variant, folder / str(seed), seed)
                place = Path(scratch, str(index))
                arguments = [*job.arguments, f"--run_dir={place}"]
                jobs[replace(job, name=describe(variant), arguments=arguments, folder=place)] = folder
            for outcome in chain.from_iterable(pool.run(jobs)):
                job = outcome.job
                if outcome.code:
                    error = BadInput if outcome.code == 2 else TrainingError
                    raise error(f"With {job.name}: {outcome.reason}" if job.name else outcome.reason)
                self.checked[jobs[job]] = Checked(**read_config(job.folder / CHECKED))

    def check_runs(self, variants: Variants) -> list[Path]:
        """Refuse a run that is here but is not what this command would train. Return the failed ones of that kind."""
        stale = []
        for folder, variant in variants.items():
            checked = self.checked[folder]
            given = set(self.settings(variant).values)
            for path in earlier_runs(folder):
                run = Run.read(path, [])
                reason = mismatch(run, checked.config | self.classes.names, given, checked.starts_at)
                if reason and run.has_failed:
                    stale.append(path)
                elif reason:
                    raise BadInput(f"{path} {reason}, so new runs would not be like it. Give a new --output.")
        return stale

    def train(self, variants: Variants, seeds: Sequence[int]) -> tuple[list[Path], list[Path]]:
        """Train each checked variant on each seed, if need be. Return the runs that failed, and that paused."""
        for path in self.check_runs(variants):
            if int(path.name) in seeds:  # the edit may be the cure for its failure
                start_afresh(path)
        # Seed by seed, so that all variants can be compared while the rest is still training.
        runs = [(path, seed) for seed in seeds for path in variants if not _is_done(path / str(seed))]
        total = len(variants) * len(seeds)
        failed: list[Path] = []
        paused: list[Path] = []
        done = f", of which {total - len(runs)} finished earlier" if len(runs) < total else ""
        print(f"{plural(total, 'run')} in {self.output}/{done}. Each run's output goes to its {LOG}.", flush=True)
        with self.pool() as pool, Display("runs", total, total - len(runs)) as display:
            for outcomes in pool.run(self.job(variants[path], path / str(seed), seed) for path, seed in runs):
                for outcome in outcomes:
                    with suppress(OSError, BadInput):  # the folder may be what made the run fail
                        self._record(outcome)
                    if outcome.code:
                        failed.append(outcome.job.folder)
                        display.ended(f"{outcome.job.folder} failed: {outcome.reason}")
                    elif has_finished(outcome.job.folder):
                        display.ended(f"{outcome.job.folder} finished.")
                    else:
                        paused.append(outcome.job.folder)
                        display.ended(f"{outcome.job.folder} did not finish: {outcome.reason}")
                display.update(pool.running)
        return failed, paused

    def report(self, variants: Variants) -> None:
        """Report on the variants, if any has logged something."""
        folders = [folder for folder in variants if earlier_runs(folder)]
        if any(Run.read(path, []).steps for folder in folders for path in earlier_runs(folder)):
            print()
            report(read_options("report", [f"--output={self.output}", *map(str, folders)]), keeps_colors=True)

    def _record(self, outcome: Outcome) -> None:
        """Note a failure that the run could not, as when it was killed or never began, so that reports count it."""
        folder = RunFolder(outcome.job.folder)
        metadata = folder.metadata()
        if outcome.has_failed and "failed" not in metadata:
            with folder.locked():
                checked = self.checked[folder.path.parent]
                if not any(map(Path.exists, folder.replaceable)):
                    config = checked.config | {"seed_everything": int(folder.path.name), "run_dir": str(folder.path)}
                    folder.write(folder.config, to_yaml(config).encode())
                    metadata = {"id": secrets.token_hex(4), **checked.identity}
                if metadata:
                    folder.write_identity(metadata | {"failed": outcome.reason})
        elif not outcome.code and metadata.pop("failed", None) is not None:  # only its last evaluation had failed
            folder.write_identity(metadata)


def _as_options(values: dict[str, Any]) -> list[str]:
    return [f"--{key}={value}" for key, value in values.items()]


def _is_done(path: Path) -> bool:
    """Return whether the run is certainly finished. For any other run, `fit` decides."""
    folder = RunFolder(path)
    return folder.last.exists() and "finished_at" in folder.metadata() and has_finished(path)


def _save_checked(further: Callable[[Fit], None] | None, built: Fit) -> int:
    if further is not None:
        further(built)
    built.note_imports()
    plan = built.plan
    identity = {key: value for key, value in plan.identity.items() if key != "id"}
    identity |= {"total_steps": built.datamodule.total_steps, "source": plan.provenance.source}
    checked = Checked(built.run_config, identity, starts_at=plan.start.env_steps if plan.start else 0)
    write_atomically(plan.folder.path / CHECKED, to_yaml(checked._asdict()).encode())
    return 0


def _fit(program: list[str], classes: RunClasses, instead: Instead | None, arguments: list[str]) -> int:
    sys.orig_argv = [*program, "fit", *arguments]  # a run on several devices starts its other ranks with these
    return exit_code(lambda: fit(arguments, classes, instead, MACHINE_FAULT), MACHINE_FAULT)


def sweep(options: Namespace, classes: RunClasses) -> int:
    seeds = options.seeds
    experiment = Experiment(options.rest, options.output, options.jobs or 1, classes)
    grid = read_grid(options.grid, experiment.text_keys)
    variants = {options.output / folder_of(variant): variant for variant in variants_of(grid, len(seeds))}
    for key, values in grid.items():
        for value in values:
            experiment.settings({key: value})
    if len(seeds) > 1 and ("ckpt_path" in grid or experiment.settings({}).values.get("ckpt_path")):
        raise BadInput("A resumed run keeps its seed. Give only that seed as --seeds, or use --init_from instead.")
    experiment.keep_defaults_of(path for folder in variants for path in earlier_runs(folder))
    if options.slurm:
        return _write_script(experiment, variants, seeds, options.slurm, options.jobs)

    experiment.check(variants, seeds[0])
    experiment.copy_configs(variants.values())
    failed, paused = experiment.train(variants, seeds)
    experiment.report(variants)
    if paused:
        print(f"{plural(len(paused), 'run')} paused. {AFTER_A_PAUSE}")
    if failed:
        names = "".join(f"\n  {path}" for path in failed[:MOST_NAMED]) + ("\n  ..." if failed[MOST_NAMED:] else "")
        total = plural(len(variants) * len(seeds), "run")
        raise TrainingError(f"{len(failed)} of {total} failed. The same command tries them again.{names}")
    return 0


def _write_script(experiment: Experiment, variants: Variants, seeds: list[int], path: Path, jobs: int | None) -> int:
    """Write the SLURM script. No env is made here, since a login node may lack what the env needs."""
    nodes = {experiment.settings(variant).values.get("trainer.num_nodes", 1) for variant in variants.values()}
    devices = {experiment.job(variant, folder, 0).devices for folder, variant in variants.items()}
    if len(nodes) > 1 or len(devices) > 1 or not (tasks := devices.pop()):
        raise BadInput("In a job array, all runs need the same number for trainer.devices, and for trainer.num_nodes.")
    experiment.copy_configs(variants.values(), experiment.output / "configs")
    runs = [experiment.job(variants[folder], folder / str(seed), seed) for seed in seeds for folder in variants]
    write_output(path, script(runs, experiment.program, nodes.pop(), tasks, jobs).encode())
    output = shlex.quote(str(experiment.output))
    print(f"Wrote {path}, for {plural(len(runs), 'run')}. Submit it with the resources for one run, and then report:")
    print(f"  sbatch --time 4:00:00 {shlex.quote(str(path))}\n  python -m lit_ppo report {output} --output {output}")
    return 0
