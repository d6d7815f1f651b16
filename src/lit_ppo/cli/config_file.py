"""Finding, reading and writing YAML configs, however they were saved."""

import codecs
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
PLAIN_TAGS = (":str", ":int", ":float", ":bool", ":null", ":seq", ":map")
INTEGER = re.compile(r"[-+]?(\d[\d_]*|0x[\da-fA-F]+)$")
DECIMAL = re.compile(r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?|\.(inf|Inf|INF))$|\.(nan|NaN|NAN)$")


class _Numbers(yaml.resolver.Resolver):
    """Numbers, and None, as people mean them.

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


class _Loader(_Numbers, yaml.SafeLoader):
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


class _Dumper(_Numbers, yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


_Loader.add_constructor(INT, _Loader.construct_number)
_Loader.add_constructor(FLOAT, _Loader.construct_number)


def presets() -> Path:
    """Inside the package when installed from a wheel; at the root of a checkout."""
    package = Path(lit_ppo.__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def find_config(name: str) -> Path:
    """A file, or else a preset by name."""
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
    config = parse_yaml(_decode(content), str(path), text_keys)
    if not isinstance(config, dict):
        raise BadInput(f"{path} is empty." if config is None else f"{path} must hold `key: value` lines.")
    return config


def parse_yaml(text: str, source: str, text_keys: Container[str] = ()) -> Any:
    """Under the dotted `text_keys`, what looks like a number stays as typed: a run may be called 007."""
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
        raise BadInput(f"{source}{_explain(error, text)}.") from error
    except yaml.reader.ReaderError as error:
        raise BadInput(f"{source} is not a text file: it holds the character {error.character:#x}.") from error
    except (ValueError, KeyError) as error:
        raise BadInput(f"{source}: {str(error)[:200]}.") from error


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return content.decode("utf-32", errors="replace")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if 0 in content[:2]:
        return content.decode("utf-16-be" if content[0] == 0 else "utf-16-le", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")  # what Windows calls ANSI


def _scalars(root: yaml.Node) -> Iterator[tuple[str, yaml.Node]]:
    """Each value with its dotted key. Refuses repeated keys, where YAML lets the last win, and unbounded aliases."""
    pending, seen = [(root, "", 0)], 0
    while pending:
        node, path, depth = pending.pop()
        seen += 1
        if seen + len(pending) > MAX_VALUES or depth > MAX_DEPTH:
            raise BadInput(f"it expands to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if not node.tag.endswith(PLAIN_TAGS):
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


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    if error.problem_mark is None:
        return f": {error.problem}"
    line = "".join(text.splitlines()[error.problem_mark.line :][:1])
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if "\\t" in problem:
        problem = "YAML does not allow a tab here; use spaces"
    elif "\xa0" in "".join(text.splitlines()[: error.problem_mark.line + 1]):
        problem += "; there is a non-breaking space on or before this line"
    quote = f" ({line.strip()[:60]})" if line.strip() else ""
    return f", line {error.problem_mark.line + 1}{quote}: {problem[:200]}"
