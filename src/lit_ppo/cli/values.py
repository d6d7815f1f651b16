"""A value as it was typed, in the type that its key needs."""

import collections.abc
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from lit_ppo.cli.config_file import parse_yaml
from lit_ppo.support.errors import BadInput

NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    NoneType: "null",
}
NO_FIT = object()


def kinds_of(hint: Any) -> list[Any]:
    """The alternatives of a type. Classes and functions can be given only in Python."""
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return [kind for kind in kinds if get_origin(kind) not in (type, collections.abc.Callable)]


def is_simple(hint: Any) -> bool:
    """Whether `convert` handles it. Lightning's objects, such as loggers and callbacks, are left to its parser."""
    return all(
        kind in NAMES or get_origin(kind) is Literal or (get_origin(kind) is list and is_simple(get_args(kind)[0]))
        for kind in kinds_of(hint)
    )


def is_text(hint: Any) -> bool:
    return set(kinds_of(hint)) <= {str, list[str], NoneType}


def convert(key: str, value: Any, hint: Any) -> Any:
    if (converted := _convert(key, value, hint)) is NO_FIT:
        wanted = " or ".join(_describe(kind) for kind in kinds_of(hint))
        raise BadInput(f"{key} must be {wanted}, not {'empty' if value is None else repr(value)[:100]}.")
    return converted


def _convert(key: str, value: Any, hint: Any) -> Any:
    kinds = kinds_of(hint)
    if isinstance(value, str):
        if NoneType in kinds and value.strip().lower() in ("none", "null", "~"):
            return None
        if set(kinds) - {str, NoneType}:  # text from the command line, or a number in quotes
            value = _parse(key, value, kinds)
    if type(value) in kinds and not any(
        get_origin(kind) is Literal and _coerce(key, value, kind) is not NO_FIT for kind in kinds
    ):
        return value
    return next((fit for kind in kinds if (fit := _coerce(key, value, kind)) is not NO_FIT), NO_FIT)


def _parse(key: str, text: str, kinds: list[Any]) -> Any:
    text = text.strip()
    if all(get_origin(kind) is list for kind in kinds):
        text = f"[{text.strip('[]()')}]"  # also 64,64 and (64, 64)
    value = parse_yaml(text, key, text_keys={""} if kinds == [list[str]] else ())
    return text if isinstance(value, bool) and bool not in kinds else value


def _coerce(key: str, value: Any, kind: Any) -> Any:
    is_number = type(value) in (int, float)
    if get_origin(kind) is Literal:
        return next((choice for choice in get_args(kind) if str(choice).lower() == str(value).lower()), NO_FIT)
    if get_origin(kind) is list and value is not None:
        items = [_convert(key, item, get_args(kind)[0]) for item in (value if isinstance(value, list) else [value])]
        return NO_FIT if NO_FIT in items else items
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if kind is float and is_number and abs(value) < 1e300:
        return float(value)
    if kind is bool and is_number and value in (0, 1):
        return bool(value)
    return NO_FIT


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(str, get_args(kind)))}"
    return f"a list, each item {_describe(get_args(kind)[0])}" if get_origin(kind) is list else NAMES[kind]
