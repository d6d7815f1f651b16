"""Reading a value as people type it, such as 1e6, LSTM or 64,64, by the type of its key.

jsonargparse refuses those three, and takes an empty value for a number.
"""

import collections.abc
from dataclasses import is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, Union, get_args, get_origin

from lit_ppo.runs.storage.yaml_files import parse_yaml
from lit_ppo.support.errors import BadInput

Hint: TypeAlias = Any  # an annotation, such as `int | None` or `Literal["auto"]`, for which Python has no one type

NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    NoneType: "null",
}
INVALID = object()
# These limit a key's own value, and not the entries inside a mapping.
MAX_LENGTHS: dict[type, tuple[int, str]] = {str: (10_000, "characters"), list: (1000, "items")}


def kinds_of(hint: Hint) -> list[Hint]:
    """Return the alternatives of a type, without classes and functions, which can be given only in Python."""
    kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return [kind for kind in kinds if get_origin(kind) not in (type, collections.abc.Callable)]


def dataclass_in(hint: Hint) -> type | None:
    return next((kind for kind in kinds_of(hint) if isinstance(kind, type) and is_dataclass(kind)), None)


def is_simple(hint: Hint) -> bool:
    """Return whether `convert` handles the type. Loggers, callbacks and the like are left to Lightning's parser."""
    return all(
        kind in NAMES or get_origin(kind) is Literal or (get_origin(kind) is list and is_simple(get_args(kind)[0]))
        for kind in kinds_of(hint)
    )


def is_text(hint: Hint) -> bool:
    return set(kinds_of(hint)) <= {str, list[str], NoneType}


def convert(key: str, value: Any, hint: Hint) -> Any:
    if (converted := _convert(key, value, hint)) is INVALID:
        raise BadInput(f"{key} must be {_describe(hint)}, not {'empty' if value is None else repr(value)[:100]}.")
    return converted


def check_length(key: str, value: Any) -> None:
    """Refuse a value that Lightning's parser would take seconds over."""
    limit, unit = MAX_LENGTHS.get(type(value), (0, ""))
    if limit and len(value) > limit:
        raise BadInput(f"{key} has {len(value):,} {unit}, and the limit is {limit:,}.")


def _convert(key: str, value: Any, hint: Hint) -> Any:
    kinds = kinds_of(hint)
    if isinstance(value, str):
        if NoneType in kinds and value.strip().lower() in ("none", "null", "~"):
            return None
        if set(kinds) - {str, NoneType}:  # text from the command line, or a number in quotes
            value = _parse(key, value, kinds)
    check_length(key, value)
    # A value that already has one of the types stays as it is, unless it spells a choice, such as LSTM for lstm.
    is_valid = type(value) in kinds
    results = (_coerce(key, value, kind) for kind in kinds if get_origin(kind) is Literal or not is_valid)
    return next((result for result in results if result is not INVALID), value if is_valid else INVALID)


def _parse(key: str, text: str, kinds: list[Hint]) -> Any:
    text = text.strip()
    is_mapping = dict in kinds and (text.startswith("{") or ": " in text)
    containers: set[Hint] = {get_origin(kind) or kind for kind in kinds}
    if not is_mapping and containers - {dict} == {list}:
        text = f"[{text.strip('[]()')}]"  # also 64,64 and (64, 64)
    value = parse_yaml(text, key, text_keys={""} if list[str] in kinds and not is_mapping else ())
    return text if isinstance(value, bool) and bool not in kinds else value


def _coerce(key: str, value: Any, kind: Hint) -> Any:
    is_number = type(value) in (int, float)
    if get_origin(kind) is Literal:
        return next((choice for choice in get_args(kind) if str(choice).lower() == str(value).lower()), INVALID)
    if get_origin(kind) is list and value is not None:
        items = [_convert(key, item, get_args(kind)[0]) for item in (value if isinstance(value, list) else [value])]
        return INVALID if INVALID in items else items
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if kind is float and is_number and abs(value) < 1e300:
        return float(value)
    if kind is bool and is_number and value in (0, 1):
        return bool(value)
    return INVALID


def _describe(hint: Hint) -> str:
    if len(kinds := kinds_of(hint)) > 1:
        return " or ".join(map(_describe, kinds))
    if get_origin(kind := kinds[0]) is Literal:
        return f"one of {', '.join(map(str, get_args(kind)))}"
    return f"a list, each item {_describe(get_args(kind)[0])}" if get_origin(kind) is list else NAMES[kind]
