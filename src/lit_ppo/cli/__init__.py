"""`python -m lit_ppo`: picks the command, and turns bad input into a short message."""

import os
import sys
from collections.abc import Callable
from importlib import import_module

import lit_ppo
from lit_ppo.cli.classes import RunClasses
from lit_ppo.cli.options import read_options
from lit_ppo.support.errors import DISK_FAULTS, BadInput, TrainingError, is_machine_fault, note_ending, suggestion
from lit_ppo.support.sharing import shareable

COMMANDS = {
    "doctor": "Check an env and a config before a long run.",
    "fit": "Train a policy, or resume a run.",
    "sweep": "Train a grid of settings on several seeds.",
    "tune": "Search for the best settings.",
    "test": "Score a checkpoint on fresh episodes, and record a video.",
    "report": "Compare runs: learning curves, tables and statistics over seeds.",
    "export": "Write a checkpoint's policy as ONNX, or for the Hugging Face Hub.",
    "sync": "Upload the metrics of a run that are missing from W&B.",
}
MODULES = {"sweep": "experiment", "test": "scoring", "export": "scoring"}  # the others have their own name
USAGE = """usage: python -m lit_ppo COMMAND [options]

{}

For example: python -m lit_ppo fit --config cartpole
To list a command's options: python -m lit_ppo COMMAND --help"""


def main(
    argv: list[str] | None = None,
    model_class: "type[lit_ppo.PPO] | None" = None,
    datamodule_class: "type[lit_ppo.RolloutDataModule] | None" = None,
) -> int:
    """Return 0 when done, 2 for bad input, 1 for a failure, and 130 or 143 when stopped by a signal.

    Args:
        argv: The words after the program's name. By default those of this process.
        model_class: A subclass of `PPO` for the commands that train. Its own arguments become `model.*` keys.
        datamodule_class: A subclass of `RolloutDataModule` for those that make envs. Its own become `data.*` keys.
    """
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("", "-h", "--help"):
        summaries = "\n".join(f"  {name:8}{summary}" for name, summary in COMMANDS.items())
        print(USAGE.format(summaries), file=sys.stdout if command else sys.stderr)
        return 0 if command else 2
    return exit_code(lambda: _run(command, arguments, RunClasses(model_class, datamodule_class)))


def exit_code(command: Callable[[], int], fault_code: int = 0) -> int:
    """Run the command, and print the errors that need no traceback. A fault of the machine may get its own code."""
    try:
        return command()
    except (BadInput, TrainingError, OSError) as error:
        if isinstance(error, OSError) and not (error.filename or error.errno in DISK_FAULTS):
            raise  # it is about no file of the user's, so it needs its traceback
        note_ending(str(error))
        print(shareable(f"Error: {error}", is_message=True), file=sys.stderr)
        if fault_code and is_machine_fault(error):
            return fault_code
        return 2 if isinstance(error, BadInput) else 1
    except KeyboardInterrupt as stop:
        return getattr(stop, "exit_code", 130)


def _run(command: str, arguments: list[str], classes: RunClasses) -> int:
    if command not in COMMANDS:
        raise BadInput(f"Unknown command {command!r}.{suggestion(command, COMMANDS) or ' See --help.'}")
    # torch reads this on import. Without it, each rank warns about DDP's `find_unused_parameters`.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    options = arguments if command == "fit" else read_options(command, arguments)
    # The command's module is imported only now, since most of them load torch.
    run = getattr(import_module(f"lit_ppo.cli.{MODULES.get(command, command)}"), command)
    return run(options) if command in ("report", "sync") else run(options, classes)
