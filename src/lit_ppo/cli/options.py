"""The options of each command but `fit`. Nothing slow is imported here, so `--help` answers at once."""

import argparse
import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from lit_ppo.cli.spelling import convert
from lit_ppo.support.errors import BadInput, choice, count, file_path, number, suggestion
from lit_ppo.support.imports import require
from lit_ppo.tools.experiments.grid import MAX_RUNS, read_seeds

SECTIONS = ("--data", "--model", "--trainer", "--evaluation", "--checkpoint", "--wandb")
FIT_OPTIONS = ("--config", "--seed_everything", "--run_dir", "--init_from", "--trust", *SECTIONS)
MAX_JOBS = 1024
FIGURE_FORMATS = ("png", "pdf", "svg")
X_AXES = {"steps": "env_steps", "time": "time/seconds"}


class Options(argparse.ArgumentParser):
    """Reads values as `fit` does, and raises `BadInput` rather than printing a page of usage."""

    def __init__(self, command: str, description: str | None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            f"python -m lit_ppo {command}", description=description, formatter_class=formatter, allow_abbrev=False
        )
        # These run after argparse, which would put a message of its own in the place of theirs.
        self._readers: dict[str, Callable[[str], object]] = {}
        self._passed_on: tuple[str, ...] = ()
        self._refused: dict[str, str] = {}

    def add(
        self, name: str, metavar: str, help: str, read: Callable[[str, str], object] | None = None, **more: Any
    ) -> None:
        """Add an option. `read` gets its name and its text, or else its default, and returns its value."""
        action = self.add_argument(name, metavar=metavar, help=help, **more)
        if read:
            self._readers[action.dest] = partial(read, name)

    def add_count(self, name: str, default: int | None, help: str, low: int = 1, high: int = 10**9) -> None:
        help += "" if default is None else f" (default: {default})"
        self.add(name, "N", help, lambda name, text: count(name, convert(name, text, int), low, high), default=default)

    def pass_on(self, *prefixes: str, **set_for_each_run: str) -> None:
        """Collect the options with these prefixes as `rest`. A keyword names one to refuse, and what to give for it."""
        self._passed_on += prefixes
        self._refused |= {f"--{name}": instead for name, instead in set_for_each_run.items()}

    def read(self, arguments: list[str]) -> argparse.Namespace:
        options, rest = self.parse_known_intermixed_args(arguments)
        for name in (word.partition("=")[0] for word in rest):
            if not self._passed_on or (name.startswith("--") and not name.startswith(self._passed_on)):
                self.error(f"unknown option {name}.{suggestion(name, self._option_string_actions) or ' See --help.'}")
            if name in self._refused:
                self.error(f"{name} is set for each run. Give {self._refused[name]}.")
        values = vars(options)
        for name, read in self._readers.items():
            if (text := values[name]) is not None:
                values[name] = [*map(read, text)] if isinstance(text, list) else read(text)
        return argparse.Namespace(**values, rest=rest)

    def error(self, message: str) -> NoReturn:
        raise BadInput(message)


def read_options(command: str, arguments: list[str]) -> argparse.Namespace:
    declare = {
        "doctor": _doctor,
        "sweep": _sweep,
        "tune": _tune,
        "test": _test,
        "report": _report,
        "export": _export,
        "sync": _sync,
    }[command]
    parser = Options(command, inspect.getdoc(declare))
    declare(parser)
    options = parser.read(arguments)
    if command == "tune":
        require("tune", "optuna")
    return options


def output_file(name: str, text: str, suffix: str) -> Path:
    """Check the suffix, so that a typo cannot overwrite a checkpoint."""
    if (path := file_path(name, text)).suffix.lower() != suffix or path.is_dir():
        raise BadInput(f"{name} must be a file that ends in {suffix}, not {text!r}.")
    return path


def _doctor(parser: Options) -> None:
    """Check an env and a config before a long run, by stepping the env with an untrained policy.

    It writes no files, and takes the options of `fit`, such as --config FILE or --data.env ID.
    The exit code is 1 if it finds a problem.
    """
    parser.add_count("--steps", 5000, "How many steps to take in each env, or four times as many if no episode ends.")
    parser.add_count("--seconds", 30, "Stop taking those steps after this many seconds.")
    parser.pass_on(*FIT_OPTIONS)


def _sweep(parser: Options) -> None:
    """Train every combination of a grid on every seed, and report on them.

    It takes the options of `fit`, such as --config FILE. If you run the same command again, it skips the finished runs
    and resumes the others. The exit code is 1 if a run fails.
    """
    _add_experiment(parser)
    parser.add(
        "--seeds",
        "SEEDS",
        "The seeds to train on, such as 1,2,7 or 1-5. (default: 1-5)",
        lambda _, text: read_seeds(text),
        default="1-5",
    )
    parser.add(
        "--grid",
        "KEY=A,B",
        "A key of `fit` and the values to try. The key `config` takes config files. Give one for each key.",
        action="extend",
        nargs="+",
        default=[],
    )
    parser.add(
        "--slurm",
        "FILE.sh",
        "Instead of training, write a script that trains the runs as a SLURM job array.",
        partial(output_file, suffix=".sh"),
    )
    parser.pass_on(seed_everything="--seeds")


def _tune(parser: Options) -> None:
    """Search for the settings with the highest evaluation return, and write them to best.yaml.

    It takes the options of `fit`, such as --config FILE. The best trials are trained again on fresh seeds, and the one
    with the highest mean return wins, or in a game the one that beats the others.
    If you run the same command again, the search continues. It needs the tune extra.
    """
    _add_experiment(parser)
    parser.add_count("--trials", 50, "How many trials to run in all, counting earlier ones.", high=MAX_RUNS)
    parser.add("--space", "FILE", "A YAML file with the choices or the range to search for each key.", file_path)
    parser.add(
        "--storage",
        "URL",
        "The database or file that holds the Optuna study. Machines can share it. (default: DIR/study.log)",
    )
    parser.add("--study", "NAME", "The study's name in the storage. (default: lit_ppo)", default="lit_ppo")
    parser.add_count("--finalists", 3, "How many of the best trials to train again.", high=100)
    parser.add_count("--fresh_seeds", 5, "How many fresh seeds to train each finalist on.", high=100)


def _test(parser: Options) -> None:
    """Score a checkpoint on episodes whose seeds no training or evaluation uses.

    By default it uses the env that the policy was trained on. To change the env, give --data.env, --data.env_kwargs,
    --data.wrappers, --data.num_envs or --data.vectorization, as in `fit`.
    """
    _add_scoring(parser, "How many episodes to play.")
    parser.add(
        "--video",
        "FILE.mp4",
        "Also record a video of one episode. This needs the video extra.",
        partial(output_file, suffix=".mp4"),
    )
    parser.add(
        "--record", "DIR", "Also write the episodes as a Minari dataset. This needs the minari extra.", file_path
    )
    parser.add_count("--seed", 0, "The seed for the episodes. Every checkpoint gets the same ones.", low=0)
    parser.add(
        "--opponent",
        "random|self|FILE",
        "Who controls the other players in a turn-based game. FILE is a checkpoint. (default: the run's)",
    )


def _export(parser: Options) -> None:
    """Write a checkpoint's policy as ONNX, or as a folder for the Hugging Face Hub.

    --format onnx writes a graph that takes raw observations and returns actions for the env, greedy or sampled as in
    the run's evaluations. With several teams there is a file for each, such as policy_speaker.onnx. It needs the onnx
    extra.

    --format hub writes the weights as safetensors, the config, a video, and a model card with the score. `load_agent`
    opens the folder. This format takes the --data options of `test`, and needs the hub extra.
    """
    _add_scoring(parser, "How many episodes to play for the model card's score.")
    parser.add(
        "--format",
        "onnx|hub",
        "What to write. (default: onnx)",
        partial(choice, choices=("onnx", "hub")),
        default="onnx",
    )
    parser.add(
        "--output", "FILE.onnx|DIR", "Where to write it. (default: policy.onnx, or the folder policy for the Hub)"
    )
    parser.add_argument(
        "--wrapped",
        action="store_true",
        help="Write the ONNX graph although it lacks a wrapper's state, since you apply that wrapper yourself.",
    )


def _report(parser: Options) -> None:
    """Compare runs. Runs that differ only in the seed form a group. Their code counts, and so do changes on a resume.

    It writes tables in Markdown and LaTeX, and each group's learning curve: the interquartile mean with a 95% bootstrap
    interval. With a --baseline or several tasks, it also compares the methods.
    """
    parser.add("runs", "RUN", "A run's folder, or a folder that holds runs.", file_path, nargs="+")
    parser.add("--output", "DIR", "The folder to write to. (default: report)", file_path, default="report")
    parser.add(
        "--format",
        "png,pdf,svg",
        "One or more file formats for the figures. (default: png)",
        _figure_formats,
        default="png",
    )
    parser.add(
        "--width",
        "INCHES",
        "The width of the figures. (default for PDF and SVG: 3.25, which is one column of a paper)",
        lambda name, text: number(name, convert(name, text, float), 2, 30),
    )
    parser.add(
        "--metric",
        "METRIC",
        "A column of metrics.csv to report. Repeat the option for more. (default: the returns, and any cost)",
        action="append",
    )
    parser.add(
        "--x",
        "steps|time|COLUMN",
        "The x axis. (default: steps)",
        lambda _, text: X_AXES.get(text, text),
        default="steps",
    )
    parser.add(
        "--label",
        "NAME=TEXT",
        "Call a group TEXT. NAME is the group's settings, or a folder that holds it. Repeat the option for more.",
        action="append",
        default=[],
    )
    parser.add("--baseline", "NAME", "The group that the others are compared with.")
    parser.add(
        "--ignore",
        "KEY",
        "Group runs together even if they differ in this config key. The key `source` stands for their code.",
        action="append",
        default=[],
    )
    parser.add(
        "--task",
        "KEY",
        "Treat each value of this config key as a separate task, like the values of data.env.",
        action="append",
        default=[],
    )
    parser.add(
        "--bounds",
        "FILE",
        "A YAML file with the scores that count as 0 and 1 on each task. (default: the worst and the best run)",
        file_path,
    )


def _sync(parser: Options) -> None:
    """Upload the rows of each run's metrics.csv that are missing from W&B, with the config and the videos.

    It asks the server which rows are there, so it is safe to repeat, even after a run or an upload was killed.
    A run that is still training is refused.
    """
    parser.add("runs", "RUN", "A run's folder.", file_path, nargs="+")


def _add_experiment(parser: Options) -> None:
    parser.add("--output", "DIR", "The folder for all the runs.", file_path, required=True)
    parser.add_count("--jobs", None, "How many runs train at a time. (default: 1)", high=MAX_JOBS)
    parser.pass_on(*FIT_OPTIONS, "--ckpt_path", "--print_config", run_dir="--output")


def _add_scoring(parser: Options, episodes: str) -> None:
    parser.add("--ckpt_path", "FILE", "The checkpoint, such as RUN/checkpoints/last.ckpt.", file_path, required=True)
    parser.add_argument(
        "--trust",
        action="store_true",
        help="Run whatever code the checkpoint names. By default it may name only known parts and your own files.",
    )
    parser.add_count("--episodes", 100, episodes, high=1_000_000)
    parser.add(
        "--deterministic",
        "true|false",
        "Take the likeliest action rather than a sampled one. (default: as in the run's evaluations)",
        partial(convert, hint=bool),
    )
    parser.add_count(
        "--max_steps", None, "Cut an episode after this many steps. (default: as in the run's evaluations)"
    )
    parser.pass_on("--data.")


def _figure_formats(name: str, text: str) -> list[str]:
    return list(dict.fromkeys(choice(name, kind.strip(), FIGURE_FORMATS) for kind in text.split(",")))
