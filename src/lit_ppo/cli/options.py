"""The options of the commands other than `fit`. Nothing slow is imported here, so `--help` answers at once."""

import argparse
import re
from pathlib import Path
from typing import Any, NoReturn

from lit_ppo.cli.values import convert
from lit_ppo.support.errors import BadInput, count, file_path, suggestion

SECTIONS = ("--data", "--model", "--trainer", "--evaluation", "--checkpoint", "--wandb")
FIT_OPTIONS = ("--config", "--seed_everything", "--run_dir", "--init_from", "--trust", *SECTIONS)
MAX_JOBS = 1024


class Options(argparse.ArgumentParser):
    """Reads values as `fit` does, and raises `BadInput` rather than printing a page of usage."""

    def __init__(self, command: str, description: str | None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(
            f"python -m lit_ppo {command}", description=description, formatter_class=formatter, allow_abbrev=False
        )

    def add_checkpoint(self) -> None:
        meaning = "The checkpoint, such as RUN/checkpoints/last.ckpt."
        self.add_path("--ckpt_path", required=True, metavar="FILE", help=meaning)
        meaning = "Run whatever code the checkpoint names. By default it may name only known parts and your own files."
        self.add_argument("--trust", action="store_true", help=meaning)

    def add_rules(self) -> None:
        meaning = "Take the likeliest action rather than a sampled one. (default: as in the run's evaluations)"
        read = _as_type(lambda text: convert("--deterministic", text, bool))
        self.add_argument("--deterministic", type=read, metavar="true|false", help=meaning)
        meaning = "Cut an episode after this many steps. (default: as in the run's evaluations)"
        self.add_count("--max_steps", None, meaning)

    def add_experiment(self) -> None:
        self.add_path("--output", required=True, metavar="DIR", help="The folder for all the runs.")
        self.add_count("--jobs", 1, "How many runs train at a time.", high=MAX_JOBS)
        self.set_defaults(jobs=None)

    def add_path(self, name: str, **options: Any) -> None:
        self.add_argument(name, type=_as_type(lambda text: file_path(name, text)), **options)

    def add_count(self, name: str, default: int | None, meaning: str, low: int = 1, high: int = 10**9) -> None:
        read = _as_type(lambda text: count(name, convert(name, text, int), low, high))
        meaning += "" if default is None else f" (default: {default})"
        self.add_argument(name, type=read, default=default, metavar="N", help=meaning)

    def add_output(self, name: str, suffix: str, meaning: str) -> None:
        read = _as_type(lambda text: output_file(name, text, suffix))
        self.add_argument(name, type=read, metavar=f"FILE{suffix}", help=meaning)

    def read(self, arguments: list[str], others: tuple[str, ...] = ()) -> tuple[argparse.Namespace, list[str]]:
        """Return the parsed options, and the unparsed words of the options that start with one of `others`."""
        known, rest = self.parse_known_intermixed_args(arguments)
        for word in rest:
            if not others or (word.startswith("--") and not word.startswith(others)):
                name = word.partition("=")[0]
                self.error(f"unknown option {name}.{suggestion(name, self._option_string_actions) or ' See --help.'}")
        return known, rest

    def refuse(self, words: list[str], option: str, instead: str) -> None:
        """Refuse an option of `fit` that this command sets for each run."""
        if any(word.partition("=")[0] == option for word in words):
            self.error(f"{option} is set for each run. Give {instead}.")

    def error(self, message: str) -> NoReturn:
        raise BadInput(re.sub(r"^argument \S+: (?=--)", "", message))  # our own messages name the option already


def output_file(name: str, text: str, suffix: str) -> Path:
    """Check the suffix, so that a typo cannot overwrite a checkpoint."""
    if (path := file_path(name, text)).suffix.lower() != suffix or path.is_dir():
        raise BadInput(f"{name} must be a file that ends in {suffix}, not {text!r}.")
    return path


def _as_type(read: Any) -> Any:
    """Wrap `read` so that our error message is shown. argparse would replace the message of a ValueError."""

    def typed(text: str) -> Any:
        try:
            return read(text)
        except BadInput as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return typed
