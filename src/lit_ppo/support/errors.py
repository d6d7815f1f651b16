"""The two errors that are shown without a traceback, and the checks that raise them."""

import dataclasses
import difflib
import errno
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from lit_ppo.support.sharing import blanked_keys, shareable

MAX_LINES = 10  # of a message
MAX_LINE_LENGTH = 500
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO, errno.ESTALE)
NETWORK_FAULTS = (errno.ECONNREFUSED, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ETIMEDOUT)
MACHINE_FAULTS = (*DISK_FAULTS, *NETWORK_FAULTS, errno.ENFILE)
LIBRARIES = {"lit_ppo", "torch", "pytorch_lightning", "lightning_fabric", "numpy", "gymnasium"}
LIBRARIES |= sys.stdlib_module_names

ending_listeners: list[Callable[[str], None]] = []  # in a sweep's job, the way back to the sweep


class BadInput(ValueError):
    """A config, env or checkpoint that cannot be used. Name the config key in the message. Exit code 2."""

    def __str__(self) -> str:
        """Keep the message short and free of secrets, whatever values it quotes."""
        lines = shareable(super().__str__(), is_message=True).split("\n")
        if len(lines) > MAX_LINES:
            lines[MAX_LINES - 2 : -1] = [f"  ... and {len(lines) - MAX_LINES + 1:,} more lines"]
        return "\n".join(map(shorten, lines))


class TrainingError(RuntimeError):
    """A run that cannot go on. Raise it on every rank at once. Exit code 1."""

    def __str__(self) -> str:
        """Keep the first line short. The others may be the traceback of a worker process, which stays whole."""
        first, newline, others = shareable(super().__str__(), is_message=True).partition("\n")
        return shorten(first) + newline + others


def note_ending(message: str) -> None:
    """Tell whatever started this process the error that it ends with."""
    for listener in ending_listeners:
        listener("\n".join(map(shorten, shareable(message, is_message=True).splitlines()[:MAX_LINES])))


@contextmanager
def reading(source: Path | str) -> Iterator[None]:
    """Blame a stored file for an error in the block, unless the error came through the user's own code."""
    try:
        yield
    except (BadInput, TrainingError):
        raise
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.partition(".")[0] not in LIBRARIES for module in modules):
            raise
        raise BadInput(f"{source} is damaged, or does not fit the code that loads it ({one_line(error)}).") from error


def shorten(line: str, length: int = MAX_LINE_LENGTH) -> str:
    """Leave out the middle of a long line, since its start names the key and its end says what to do."""
    return line if len(line) <= length else f"{line[: length // 2 - 3]} ... {line[2 - length // 2 :]}"


def printable(text: str) -> str:
    """Spell out newlines and other control characters, as Python does."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def number(key: str, value: float, low: float = 0.0, high: float = math.inf) -> float:
    """Return `value`, if it is a finite number from `low` to `high`."""
    return _checked(key, value, _is_finite(value) and low <= value <= high, f"a number {_between(low, high)}")


def positive(key: str, value: float) -> float:
    return _checked(key, value, _is_finite(value) and value > 0, "a number above 0")


def positive_or_none(key: str, value: float | None) -> float | None:
    return None if value is None else positive(key, value)


def below_one(key: str, value: float) -> float:
    return _checked(key, value, _is_finite(value) and 0 <= value < 1, "a number of at least 0 and below 1")


def count(key: str, value: float, low: int = 1, high: float = math.inf) -> int:
    """Return `value` as an int, if it is a whole number from `low` to `high`. 1e6 is one."""
    is_whole = _is_finite(value) and value == int(value)
    _checked(key, value, is_whole and low <= value <= high, f"a whole number {_between(low, high)}")
    return int(value)


def count_or_none(key: str, value: float | None) -> int | None:
    return None if value is None else count(key, value)


def choice(key: str, value: str, choices: Iterable[str]) -> Any:
    """Return the one of `choices` that `value` is, in upper or lower case."""
    if str(value).lower() not in choices:
        raise BadInput(f"{key} must be one of {', '.join(choices)}, not {value!r}.")
    return value.lower()


def file_path(key: str, value: str) -> Path:
    """Return `value` as a path with `~` expanded, if it is a valid path. The file need not exist."""
    try:
        (path := Path(value).expanduser()).stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError, RuntimeError) as error:
        raise BadInput(f"{key} {value!r} cannot be used: {getattr(error, 'strerror', error)}.") from error
    return path


def section(key: str, cls: type, value: Any) -> Any:
    """Return `value` as the dataclass `cls`, if it is a dict of its fields."""
    if value is None or isinstance(value, cls):
        return value
    if not isinstance(value, Mapping):
        raise BadInput(f"{key} must be a dict of its keys, not {value!r}.")
    names = [field.name for field in dataclasses.fields(cls)]
    for name in value.keys() - names:
        raise BadInput(f"unknown key {key}.{name}.{suggestion(str(name), names)}")
    return cls(**value)


def check_not_blanked(source: object, settings: Mapping[str, Any], advice: str = "Give it as an option.") -> None:
    """Refuse settings from which a secret or a path was taken out."""
    for key in blanked_keys(settings):
        raise BadInput(f"{source} was made to be shared, so {key} was blanked there. {advice}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a space and a sentence that names the nearest of `choices`, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(shorten(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def plural(amount: int, noun: str) -> str:
    return f"{amount} {noun}" if amount == 1 else f"{amount} {noun}s"


def one_line(error: BaseException) -> str:
    """Shorten another library's error, to quote it in ours."""
    text = shareable(" ".join(str(error).split()), is_message=True)
    return f"{type(error).__name__}: {shorten(text, 300)}"


def is_machine_fault(error: BaseException | None) -> bool:
    """Return whether the error or its cause is one that passes, such as a full disk, and so says nothing of the run."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:  # an error that is raised again can be its own cause
        chain.append(error)
        error = error.__cause__
    return any(isinstance(cause, OSError) and cause.errno in MACHINE_FAULTS for cause in chain)


def _checked(key: str, value: float, is_valid: bool, wanted: str) -> float:
    if not is_valid:
        raise BadInput(f"{key} must be {wanted}, not {value!r}.")
    return float(value)


def _is_finite(value: float) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and abs(value) < math.inf


def _between(low: float, high: float) -> str:
    if low == -math.inf:
        return "that is finite"
    return f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
