"""The options of each command but `fit`. Nothing slow is imported here, so `--help` answers at once."""

import argparse
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from lit_ppo.cli.spelling import convert
from lit_ppo.support.errors import BadInput, choice, count, file_path, number, suggestion
from lit_ppo.support.imports import require
from lit_ppo.tools.experiments.grid import MAX_RUNS, read_seeds

SECTIONS = ("--data", "--model", "--trainer", "--evaluation", "--checkpoint", "--wandb")
FIT_OPTIONS = ("--config", "--seed_everything", "--run_dir", "--init_from", "--init_parts", "--trust", *SECTIONS)
EXPERIMENT_OPTIONS = (*FIT_OPTIONS, "--ckpt_path", "--print_config")
MAX_JOBS = 1024
FIGURE_FORMATS = ("png", "pdf", "svg")
GRAPH_SUFFIXES = {"onnx": (".onnx",), "pt2": (".pt2",), "torchscript": (".pt", ".pth", ".ts", ".jit", ".torchscript")}
X_AXES = {"steps": "env_steps", "time": "time/seconds"}


class Option:
    """`read` gets the option's name and its text or its default, and returns its value. `more` is for argparse."""

    def __init__(
        self, name: str, metavar: str, help: str, read: Callable[[str, str], object] | None = None, **more: Any
    ) -> None:
        self.name = name
        self.read = read
        self.declaration: dict[str, Any] = {"help": help, **more} | ({"metavar": metavar} if metavar else {})


class Command(NamedTuple):
    description: str
    options: list[Option]
    passed_on: tuple[str, ...] = ()  # the prefixes of the options to collect as `rest`
    set_for_each_run: Mapping[str, str] = {}  # those of them to refuse, and what to give instead


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(message)  # rather than print a page of usage


def read_options(name: str, arguments: list[str]) -> argparse.Namespace:
    """Read the options of the command with this name. Values may be spelt as in `fit`."""
    command = COMMANDS[name]
    parser = Parser(
        f"python -m lit_ppo {name}",
        description=inspect.cleandoc(command.description),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    by_dest = {parser.add_argument(option.name, **option.declaration).dest: option for option in command.options}
    options, rest = parser.parse_known_intermixed_args(arguments)
    for word in (argument.partition("=")[0] for argument in rest):
        if not command.passed_on or (word.startswith("--") and not word.startswith(command.passed_on)):
            raise BadInput(f"unknown option {word}.{suggestion(word, parser._option_string_actions) or ' See --help.'}")
        if word in command.set_for_each_run:
            raise BadInput(f"{word} is set for each run. Give {command.set_for_each_run[word]}.")
    values = vars(options)
    for dest, option in by_dest.items():  # after argparse, which would put a message of its own in the place of ours
        if option.read and (text := values[dest]) is not None:
            read = partial(option.read, option.name)
            values[dest] = [*map(read, text)] if isinstance(text, list) else read(text)
    if name == "tune":
        require("tune", "optuna")
    return argparse.Namespace(**values, rest=rest)


def output_file(name: str, text: str, *suffixes: str) -> Path:
    """Check the suffix, so that a typo cannot overwrite a checkpoint."""
    if (path := file_path(name, text)).suffix.lower() not in suffixes or path.is_dir():
        raise BadInput(f"{name} must be a file that ends in {' or '.join(suffixes)}, not {text!r}.")
    return path


def _figure_formats(name: str, text: str) -> list[str]:
    return list(dict.fromkeys(choice(name, kind.strip(), FIGURE_FORMATS) for kind in text.split(",")))


def _count(name: str, default: int | None, help: str, low: int = 1, high: int = 10**9) -> Option:
    help += "" if default is None else f" (default: {default})"
    return Option(name, "N", help, lambda name, text: count(name, convert(name, text, int), low, high), default=default)


def _scoring(episodes: str) -> list[Option]:
    return [
        Option("--ckpt_path", "FILE", "The checkpoint, such as RUN/checkpoints/last.ckpt.", file_path, required=True),
        Option(
            "--trust",
            "",
            "Run whatever code the checkpoint names. By default it may name only known parts and your own files.",
            action="store_true",
        ),
        _count("--episodes", 100, episodes, high=1_000_000),
        Option(
            "--deterministic",
            "true|false",
            "Take the likeliest action rather than a sampled one. (default: as in the run's evaluations)",
            partial(convert, hint=bool),
        ),
        _count("--max_steps", None, "Cut an episode after this many steps. (default: as in the run's evaluations)"),
    ]


EXPERIMENT = [
    Option("--output", "DIR", "The folder for all the runs.", file_path, required=True),
    _count("--jobs", None, "How many runs train at a time. (default: 1)", high=MAX_JOBS),
]
COMMANDS = {
    "doctor": Command(
        """Check an env and a config before a long run, by stepping the env with an untrained policy.

        It writes no files, and takes the options of `fit`, such as --config FILE or --data.env ID.
        The exit code is 1 if it finds a problem.
        """,
        [
            _count("--steps", 5000, "How many steps to take in each env, or four times as many if no episode ends."),
            _count("--seconds", 30, "Stop taking those steps after this many seconds."),
        ],
        passed_on=FIT_OPTIONS,
    ),
    "sweep": Command(
        """Train every combination of a grid on every seed, and report on them.

        It takes the options of `fit`, such as --config FILE. If you run the same command again, it skips the
        finished runs and resumes the others. The exit code is 1 if a run fails.
        """,
        [
            *EXPERIMENT,
            Option(
                "--seeds",
                "SEEDS",
                "The seeds to train on, such as 1,2,7 or 1-5. (default: 1-5)",
                lambda _, text: read_seeds(text),
                default="1-5",
            ),
            Option(
                "--grid",
                "KEY=A,B",
                "A key of `fit` and the values to try. The key `config` takes config files. Give one for each key.",
                action="extend",
                nargs="+",
                default=[],
            ),
            Option(
                "--slurm",
                "FILE.sh",
                "Instead of training, write a script that trains the runs as a SLURM job array.",
                lambda name, text: output_file(name, text, ".sh"),
            ),
        ],
        passed_on=EXPERIMENT_OPTIONS,
        set_for_each_run={"--run_dir": "--output", "--seed_everything": "--seeds"},
    ),
    "tune": Command(
        """Search for the settings with the highest evaluation return, and write them to best.yaml.

        It takes the options of `fit`, such as --config FILE. The best trials are trained again on fresh seeds, and
        the one with the highest mean return wins, or in a game the one that beats the others. If you run the same
        command again, the search continues. It needs the tune extra.
        """,
        [
            *EXPERIMENT,
            _count("--trials", 50, "How many trials to run in all, counting earlier ones.", high=MAX_RUNS),
            Option("--space", "FILE", "A YAML file with the choices or the range to search for each key.", file_path),
            Option(
                "--storage",
                "URL",
                "The database or file that holds the Optuna study. Machines can share it. (default: DIR/study.log)",
            ),
            Option("--study", "NAME", "The study's name in the storage. (default: lit_ppo)", default="lit_ppo"),
            _count("--finalists", 3, "How many of the best trials to train again.", high=100),
            _count("--fresh_seeds", 5, "How many fresh seeds to train each finalist on.", high=100),
        ],
        passed_on=EXPERIMENT_OPTIONS,
        set_for_each_run={"--run_dir": "--output"},
    ),
    "test": Command(
        """Score a checkpoint on episodes whose seeds no training or evaluation uses.

        By default it uses the env that the policy was trained on. To change the env, give --data.env,
        --data.env_kwargs, --data.wrappers, --data.tasks, --data.num_envs or --data.vectorization, as in `fit`.
        """,
        [
            *_scoring("How many episodes to play."),
            Option(
                "--video",
                "FILE.mp4",
                "Also record a video of one episode. This needs the video extra.",
                lambda name, text: output_file(name, text, ".mp4"),
            ),
            Option(
                "--record",
                "DIR",
                "Also write the episodes as a Minari dataset. This needs the minari extra.",
                file_path,
            ),
            _count("--seed", 0, "The seed for the episodes. Every checkpoint gets the same ones.", low=0),
            Option(
                "--opponent",
                "random|self|FILE",
                "Who controls the other players in a turn-based game. FILE is a checkpoint. (default: the run's)",
            ),
        ],
        passed_on=("--data.",),
    ),
    "export": Command(
        """Write a checkpoint's policy as a graph, or as a folder for the Hugging Face Hub.

        --format onnx writes a graph that takes raw observations and returns actions for the env, greedy or sampled
        as in the run's evaluations. With several teams there is a file for each, such as policy_speaker.onnx. It
        needs the onnx extra. --format pt2 writes the same as a torch.export program, and torchscript for libtorch.

        --format hub writes the weights as safetensors, the config, a video, and a model card with the score.
        `load_agent` opens the folder. This format takes the --data options of `test`, and needs the hub extra.
        """,
        [
            *_scoring("How many episodes to play for the model card's score."),
            Option(
                "--format",
                "onnx|pt2|torchscript|hub",
                "What to write. (default: onnx)",
                partial(choice, choices=(*GRAPH_SUFFIXES, "hub")),
                default="onnx",
            ),
            Option(
                "--output",
                "FILE|DIR",
                "Where to write it. (default: policy.onnx, policy.pt2, policy.pt, or the folder policy for the Hub)",
            ),
            Option(
                "--wrapped",
                "",
                "Write the graph although it lacks a wrapper's state, since you apply that wrapper yourself.",
                action="store_true",
            ),
        ],
        passed_on=("--data.",),
    ),
    "report": Command(
        """Compare runs. Runs that differ only in the seed form a group. Their code counts, and so do changes on a
        resume.

        It writes tables in Markdown and LaTeX, and each group's learning curve: the interquartile mean with a 95%
        bootstrap interval. With a --baseline or several tasks, it also compares the methods.
        """,
        [
            Option("runs", "RUN", "A run's folder, or a folder that holds runs.", file_path, nargs="+"),
            Option("--output", "DIR", "The folder to write to. (default: report)", file_path, default="report"),
            Option(
                "--format",
                "png,pdf,svg",
                "One or more file formats for the figures. (default: png)",
                _figure_formats,
                default="png",
            ),
            Option(
                "--width",
                "INCHES",
                "The width of the figures. (default for PDF and SVG: 3.25, which is one column of a paper)",
                lambda name, text: number(name, convert(name, text, float), 2, 30),
            ),
            Option(
                "--metric",
                "METRIC",
                "A column of metrics.csv to report. Repeat the option for more. (default: the returns, and any cost)",
                action="append",
            ),
            Option(
                "--x",
                "steps|time|COLUMN",
                "The x axis. (default: steps)",
                lambda _, text: X_AXES.get(text, text),
                default="steps",
            ),
            Option(
                "--label",
                "NAME=TEXT",
                "Call a group TEXT. NAME is the group's settings, or a folder that holds it. "
                "Repeat the option for more, in the order that the legend should have.",
                action="append",
                default=[],
            ),
            Option("--title", "TEXT", "The title of the learning curves. (default: the task)"),
            Option("--xlabel", "TEXT", "The label of their x axis."),
            Option(
                "--ylabel",
                "TEXT",
                "The label of their y axis. Give it once for all plots, or once for each --metric.",
                action="append",
                default=[],
            ),
            Option("--baseline", "NAME", "The group that the others are compared with."),
            Option(
                "--ignore",
                "KEY",
                "Group runs together even if they differ in this config key. The key `source` stands for their code.",
                action="append",
                default=[],
            ),
            Option(
                "--task",
                "KEY",
                "Treat each value of this config key as a separate task, like the values of data.env.",
                action="append",
                default=[],
            ),
            Option(
                "--bounds",
                "FILE",
                "A YAML file with the scores that count as 0 and 1 on each task. (default: the worst and the best run)",
                file_path,
            ),
        ],
    ),
    "sync": Command(
        """Upload the rows of each run's metrics.csv that are missing from W&B, with the config and the videos.

        It asks the server which rows are there, so it is safe to repeat, even after a run or an upload was killed.
        A run that is still training is refused.
        """,
        [
            Option("runs", "RUN", "A run's folder.", file_path, nargs="+"),
        ],
    ),
}
