"""`python -m lit_ppo`: picks the command, and turns bad input into a short message."""

import os
import sys

from lit_ppo.errors import BadInput, suggestion

COMMANDS = {"fit": "Train a policy, or resume a run."}
USAGE = "\n".join(
    [
        "usage: python -m lit_ppo COMMAND [options]\n",
        *(f"  {name:8}{summary}" for name, summary in COMMANDS.items()),
        "\nFor example: python -m lit_ppo fit --config cartpole",
        "A command's options: python -m lit_ppo COMMAND --help",
    ]
)


def main(argv: list[str] | None = None) -> int:
    """Returns 0 when done, 2 for bad input, 1 for a failure, and 130 or 143 when stopped by a signal."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("", "-h", "--help"):
        print(USAGE, file=sys.stdout if command else sys.stderr)
        return 0 if command else 2
    try:
        if command not in COMMANDS:
            raise BadInput(f"Unknown command {command!r}.{suggestion(command, COMMANDS) or ' See --help.'}")
        # Read when torch loads. Otherwise each rank advises against an option that `choose_strategy` needs.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        from lit_ppo.cli.fit import fit  # here, so that the lines above answer without loading torch

        return fit(arguments)
    except BadInput as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
