"""Finding, reading and writing YAML configs."""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import yaml

import lit_ppo
from lit_ppo.support.errors import BadInput, suggestion

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded

INT, FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
ALLOWED_TAGS = (":str", ":int", ":float", ":bool", ":null", ":seq", ":map")
INTEGER = re.compile(r"[-+]?(\d[\d_]*|0x[\da-fA-F]+)$")
DECIMAL = re.compile(r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?|\.(inf|Inf|INF))$|\.(nan|NaN|NAN)$")


class _NumberResolver(yaml.resolver.Resolver):
    """Recognises numbers and None as Python writes them.

    YAML 1.1 takes 3e-4 for text, 010 for 8, 1:30 for 90 and 2026-01-01 for a date.
    """

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if value == "None":
            return "tag:yaml.org,2002:null"
        if INTEGER.match(value) or DECIMAL.match(value):
            return INT if INTEGER.match(value) else FLOAT
        return tag if tag.endswith(("bool", "null", "merge")) else self.DEFAULT_SCALAR_TAG


class _Loader(_NumberResolver, yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise BadInput(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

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


def presets() -> Path:
    """Return the presets' folder: inside the package in a wheel, and at the root in a checkout."""
    package = Path(lit_ppo.__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def find_config(name: str) -> Path:
    """Return the file of that name, or else the preset."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = {file.relative_to(presets()).with_suffix("").as_posix(): file for file in presets().rglob("*.yaml")}
    if preset := shipped.get(name.removeprefix("configs/").removesuffix(".yaml")):
        return preset
    nearby = [*shipped, *map(str, path.parent.glob("*.y*ml"))]
    hint = suggestion(name, nearby) or f" The presets are {', '.join(sorted(shipped))}."
    raise BadInput(f"There is no config file or preset {name!r}.{hint}")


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
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        for key, scalar in _scalars(node):
            if key in text_keys and not scalar.tag.endswith("null"):
                scalar.tag = loader.DEFAULT_SCALAR_TAG
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        raise BadInput(f"{source}{_explain(error)}.") from error
    except yaml.reader.ReaderError as error:
        problem = f"it holds {error.character:#04x} at position {error.position}. Save it as UTF-8"
        raise BadInput(f"{source} is not a text file in UTF-8, or in UTF-16 with a BOM: {problem}.") from error
    except (ValueError, KeyError) as error:
        raise BadInput(f"{source}: {str(error)[:200]}.") from error


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _scalars(root: yaml.Node) -> Iterator[tuple[str, yaml.Node]]:
    """Yield each scalar with its dotted key. Refuse repeated keys, and aliases that expand without bound."""
    pending, seen = [(root, "", 0)], 0
    while pending:
        node, path, depth = pending.pop()
        seen += 1
        if seen + len(pending) > MAX_VALUES or depth > MAX_DEPTH:
            raise BadInput(f"it expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if not node.tag.endswith(ALLOWED_TAGS):
            raise BadInput(f"the tag on line {node.start_mark.line + 1} is not allowed")
        if isinstance(node, yaml.ScalarNode):
            yield path.removesuffix("."), node
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, path, depth + 1) for item in node.value]
        else:
            lines: dict[str, int] = {}
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise BadInput(f"the key on line {key.start_mark.line + 1} is not a plain name")
                name, line = f"{path}{key.value}", key.start_mark.line + 1
                if name in lines:
                    raise BadInput(f"the key {name} is repeated, on lines {lines[name]} and {line}")
                lines[name] = line
                pending.append((value, f"{name}.", depth + 1))


def _explain(error: yaml.MarkedYAMLError) -> str:
    if error.problem_mark is None:
        return f": {error.problem}"
    lines, number = str(error.problem_mark.buffer).rstrip("\0").splitlines(), error.problem_mark.line + 1
    line = "".join(lines[number - 1 : number]).strip()
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if "\\t" in problem:
        problem = "YAML does not allow a tab here; use spaces"
    elif "\xa0" in "".join(lines[:number]):
        problem += "; there is a non-breaking space on or before this line"
    quote = f" ({line[:60]})" if line else ""
    return f", line {number}{quote}: {problem[:200]}"
