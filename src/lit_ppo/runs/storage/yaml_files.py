"""Reading and writing YAML configs, within limits on their size."""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import yaml

from lit_ppo.support.errors import BadInput

MAX_BYTES = 1_000_000  # of a file, and of its text with aliases expanded
MAX_VALUE_TEXT = 250_000  # the characters in one list, or in one mapping inside a section
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded
MAX_KEY_LENGTH = 1000  # with the keys above it
MAX_DIGITS = 100  # anything longer is text

INT = "tag:yaml.org,2002:int"
FLOAT = "tag:yaml.org,2002:float"
ALLOWED_TAGS = (":str", ":int", ":float", ":bool", ":null", ":seq", ":map")
INTEGER = re.compile(r"[-+]?(\d[\d_]*|0x[\da-fA-F]+)$")
DECIMAL = re.compile(r"[-+]?((\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d+)?|\.(inf|Inf|INF))$|\.(nan|NaN|NAN)$")


class _NumberResolver(yaml.resolver.Resolver):
    """Recognises numbers and None as Python writes them.

    YAML 1.1 takes 3e-4 for text, 010 for 8, 1:30 for 90 and 2026-01-01 for a date.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:  # the last two differ with the kind of node
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if value == "None":
            return "tag:yaml.org,2002:null"
        if len(value) <= MAX_DIGITS and (INTEGER.match(value) or DECIMAL.match(value)):
            return INT if INTEGER.match(value) else FLOAT
        return tag if tag.endswith(("bool", "null", "merge")) else self.DEFAULT_SCALAR_TAG


class _Loader(_NumberResolver, yaml.CSafeLoader):
    """Parses in C, since PyYAML's own parser takes many seconds over a megabyte."""

    def construct_number(self, node: yaml.ScalarNode) -> int | float:
        text = node.value.replace("_", "")
        if INTEGER.match(text):
            return int(text, 16 if "x" in text else 10)
        value = self.construct_yaml_float(node)
        return int(value) if "e" in text.lower() and value.is_integer() and abs(value) < 1e15 else value  # 1e6


class _Dumper(_NumberResolver, yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


_Loader.add_constructor(INT, _Loader.construct_number)
_Loader.add_constructor(FLOAT, _Loader.construct_number)
# Enums and NumPy floats, such as the default `interval` of Lightning's `Timer`, are written as their plain values.
_Dumper.add_multi_representer(str, lambda dumper, value: dumper.represent_str(str.__str__(value)))
_Dumper.add_multi_representer(int, lambda dumper, value: dumper.represent_int(int(value)))
_Dumper.add_multi_representer(float, lambda dumper, value: dumper.represent_float(float(value)))


def read_config(path: Path, text_keys: Container[str] = ()) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise BadInput(f"{path} is larger than the {MAX_BYTES:,} bytes that a config may have.")
    config = parse_yaml(content, str(path), text_keys)
    if not isinstance(config, dict):
        raise BadInput(f"{path} is empty." if config is None else f"{path} must hold `key: value` lines.")
    return config


def parse_yaml(text: str | bytes, source: str, text_keys: Container[str] = ()) -> Any:
    """Parse YAML. Values of the dotted `text_keys` stay text even if they look like numbers, such as the name 007."""
    try:
        text = yaml.reader.Reader(text).buffer.removesuffix("\0")  # decoded here, so that an error can quote its line
        _check_size(text)
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        for key, scalar in _scalars(node):
            if key in text_keys and not scalar.tag.endswith("null"):
                scalar.tag = loader.DEFAULT_SCALAR_TAG
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        raise BadInput(f"{source}{_explain(error, str(text))}.") from error
    except yaml.reader.ReaderError as error:
        problem = f"it holds {error.character:#04x} at position {error.position}. Save it as UTF-8"
        raise BadInput(f"{source} is not a text file in UTF-8, or in UTF-16 with a BOM: {problem}.") from error
    except (ValueError, LookupError, AttributeError) as error:  # also from a value that does not suit its tag
        raise BadInput(f"{source}: {error}.") from error


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def to_inline_yaml(value: Any) -> str:
    """Spell a value as on a command line, such as `[64, 64]`."""
    return yaml.dump([value], Dumper=_Dumper, sort_keys=False, default_flow_style=True, width=MAX_BYTES)[1:-2]


def _check_size(text: str) -> None:
    """Stop reading as soon as a limit is passed, before anything is built."""
    depth = list_depth = characters = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        list_depth += isinstance(event, yaml.SequenceStartEvent) - isinstance(event, yaml.SequenceEndEvent)
        characters = characters + len(getattr(event, "value", "")) + 1 if list_depth or depth > 2 else 0
        if depth > MAX_DEPTH:
            raise BadInput(f"it is nested more than {MAX_DEPTH} levels deep")
        if characters > MAX_VALUE_TEXT and event.start_mark:
            raise BadInput(f"the value on line {event.start_mark.line + 1} has more than {MAX_VALUE_TEXT:,} characters")


def _scalars(root: yaml.Node) -> Iterator[tuple[str, yaml.Node]]:
    """Yield each scalar with its dotted key. Refuse repeated keys, and aliases that expand without bound."""
    pending = [(root, "", 0)]
    seen = characters = 0
    while pending:
        node, path, depth = pending.pop()
        seen += 1
        if seen + len(pending) > MAX_VALUES or depth > MAX_DEPTH:
            raise BadInput(f"it expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if characters > MAX_BYTES:
            raise BadInput(f"it expands to more than {MAX_BYTES:,} characters")
        if not node.tag.endswith(ALLOWED_TAGS):
            raise BadInput(f"the tag on line {node.start_mark.line + 1} is not allowed")
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
            yield path.removesuffix("."), node
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, path, depth + 1) for item in node.value]
        else:
            lines: dict[str, int] = {}
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode) or len(path) + len(key.value) > MAX_KEY_LENGTH:
                    raise BadInput(
                        f"the key on line {line} is not a plain name of at most {MAX_KEY_LENGTH:,} characters"
                    )
                if (name := f"{path}{key.value}") in lines:
                    raise BadInput(f"the key {name} is repeated, on lines {lines[name]} and {line}")
                lines[name] = line
                characters += len(key.value)
                pending.append((value, f"{name}.", depth + 1))


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    if (mark := error.problem_mark) is None:
        return f": {error.problem}"
    lines = text.splitlines()[: mark.line + 1] or [""]  # the end of the text counts as its last line
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if lines[-1][mark.column :].startswith("\t"):
        problem = "YAML does not allow a tab here; use spaces"
    elif "\xa0" in "".join(lines):
        problem += "; there is a non-breaking space on or before this line"
    quote = f" ({lines[-1].strip()[:60]})" if lines[-1].strip() else ""
    return f", line {len(lines)}{quote}: {problem}"
