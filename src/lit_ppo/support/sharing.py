"""Taking secrets and the user's paths out of whatever is made to be shared."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

SECRET, PATH = "<secret>", "<path>"  # what stands in their place

# These match a key in snake case. A credential only opens a door, so it says nothing about the task.
CREDENTIAL = re.compile(
    r"(.*_)?(api_?(key|secret)|password|passwd|passphrase|pwd|authorization|credential|client_secret"
    r"|(access|licen[cs]e|private|secret)_?key|(access|api|auth|bearer|hf|refresh|session)_?token)s?(_id|_value)?"
)
MAYBE_SECRET = re.compile(
    r"(.*_)?(\w*(passw(or)?d|passcode|secret|apikey|privkey|credential)\w*|\w*token|key|auth|bearer|cookies?|creds?"
    r"|pass|pw|pat|jwt|dsn|sig|signature|webhook)(_.*)?"
)
# These only look so: they name an entry or a symbol, or describe a secret.
NOT_SECRET = re.compile(
    r".*_(type|dim|size|count|mode|name|length|interval)|(.*_)?(pad|[be]os|start|end|stop|mask|unk)_token"
)
ENTRY_KEY = re.compile(r"(.*_)?key(_.*)?")  # such as obs_key, if its value is a plain word
SERVICES = re.compile(
    r"api|access|account|app|aws|client|encrypt|hf|licen|master|openai|priv|secret|serv|sign|ssh|wandb"
)
SHORTEST = 6  # characters. A shorter number is a setting, and shorter text is too common to search for

# user:password@, in a URL or on its own
LOGIN = re.compile(r"(?<=://)(?:[^\s/:]*:[^\s'\"]+|[^\s/]+)(?=@)|(?<![^\s'\"=])[\w.-]+:[^\s/@]+(?=@[\w-])")
URL = re.compile(r"(?<=://)[^\s'\"]+")
# A long mix of letters and digits in a URL, as a webhook has, or the value of code= or key=
URL_TOKEN = re.compile(
    r"(?<=[/=?#])(?=[\w:%+-]*\d)(?=[\w:%+-]*[A-Za-z])[\w:%+-]{24,}(?=[/&?#]|$)|(?:(?<=[?&#]code=)|(?<=[?&#]key=))[^&]+"
)
# name=value, name: value or --name value
ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]+)(=|['"]?: ?| (?!-))(?=('[^']*'|"[^"]*"|(?:Bearer |Basic |Token )?[^\s,;&'"}]+))"""
)
# /a/b, ~/a, file:///a/b or C:\a. Isaac Lab's /World/... names a part of a scene
ABSOLUTE_PATH = re.compile(
    r"(?:(?<![\w./~<>)\]}-])(?:~\w*|/(?!World/)[\w.@+-]+)/|(?<=://)/+(?=[\w.@+-]+/)|\b[A-Za-z]:[\\/](?!/))[^\s'\",;)\]}]+"
)

_known: set[str] = set()  # the secrets of the configs that were read, since an env's own error may quote one


def shareable(value: Any, is_message: bool = False) -> Any:
    """Return plain data or text with its secrets and absolute paths blanked.

    A message has to name its file, so there a path only loses the working directory and the home folder.
    """
    if isinstance(value, Mapping):
        return {
            shareable(key, is_message): shareable_setting(str(key), item, is_message) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [shareable_setting(option, item, is_message) for option, item in _with_options(value)]
    if not isinstance(value, str):
        return value
    if (decoded := unquote(value)) != value and (shared := shareable(decoded, is_message)) != decoded:
        return shared  # a sweep's folder is named after its settings, in this encoding
    text = _without_secrets(value, is_message)
    if is_message:
        return _with_short_paths(text)
    if ABSOLUTE_PATH.match(text):  # then it is one path, which may hold spaces
        return _blank_path(text)
    return ABSOLUTE_PATH.sub(lambda match: _blank_path(match[0]), text)


def shareable_setting(key: str, value: Any, is_message: bool = False) -> Any:
    """Do the same for one setting, whose key may show it to be a secret."""
    if key.endswith(("info_keys", "actor_keys", "critic_keys")):  # these hold the env's own names
        return value
    return SECRET if _is_secret(key, value) else shareable(value, is_message)


def remember_secrets(settings: Any, key: str = "") -> None:
    """Have `shareable` blank the secrets in these settings wherever they turn up."""
    if isinstance(settings, Mapping):
        for name, item in settings.items():
            remember_secrets(item, key if is_credential(key) else str(name))
    elif isinstance(settings, list | tuple):
        for item in settings:
            remember_secrets(item, key)
    elif _is_secret(key, settings) and len(text := str(settings)) >= SHORTEST:
        is_word = text.isalpha() and not is_credential(key)
        _known.update([] if is_word else [text])


def is_credential(key: str) -> bool:
    return bool(CREDENTIAL.fullmatch(_snake_case(key)))


def without_credentials(value: Any) -> Any:
    """Leave the credentials out of settings that are to be compared, since a renewed one changes no result."""
    if isinstance(value, Mapping):
        return {key: without_credentials(item) for key, item in value.items() if not is_credential(str(key))}
    return [without_credentials(item) for item in value] if isinstance(value, list) else value


def without_blanked_credentials(value: Any) -> Any:
    """Leave out each credential that was blanked, so that an env falls back on its default, such as a variable."""
    if isinstance(value, Mapping):
        kept = {key: item for key, item in value.items() if not (is_credential(str(key)) and item == SECRET)}
        return {key: without_blanked_credentials(item) for key, item in kept.items()}
    return [without_blanked_credentials(item) for item in value] if isinstance(value, list) else value


def blanked_keys(value: Any, key: str = "") -> Iterator[str]:
    """Yield the dotted key of each value that `shareable` has blanked."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from blanked_keys(item, f"{key}.{name}" if key else str(name))
    elif SECRET in str(value) or PATH in str(value):
        yield key


def _with_options(words: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Pair each item with what names it: the option before it in a command line, or the first of a pair."""
    for before, word in zip(["", *words], words, strict=False):
        is_option = isinstance(before, str) and "=" not in before and (before.startswith("-") or _is_pair(words))
        yield before if is_option else "", word


def _is_pair(words: Sequence[Any]) -> bool:
    return len(words) == 2 and isinstance(words[1], str) and _snake_case(str(words[0])) != "key"


def _is_secret(key: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False
    if is_credential(key):
        return True
    if not MAYBE_SECRET.fullmatch(name := _snake_case(key)) or NOT_SECRET.fullmatch(name):
        return False
    if isinstance(value, list | tuple):
        return any(_is_secret(key, item) for item in value)
    if isinstance(value, int | float):
        return isinstance(value, int) and len(str(value)) >= SHORTEST
    is_plain = isinstance(value, Mapping) or re.fullmatch(r"[a-z_/]{1,16}", str(value))
    return not (is_plain and ENTRY_KEY.fullmatch(name) and not SERVICES.search(name))


def _snake_case(key: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key.rpartition(".")[2])
    return "_".join(words).lower()


def _without_secrets(text: str, is_message: bool) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, SECRET)
    text = LOGIN.sub(SECRET, text)
    text = URL.sub(lambda url: URL_TOKEN.sub(SECRET, url[0]), text)
    kept, end = [], 0
    for match in ASSIGNMENT.finditer(text):
        if match.start() >= end and _assigns_a_secret(match, is_message):
            kept.append(text[end : match.start(3)] + SECRET)
            end = match.end(3)
    return "".join(kept) + text[end:]


def _assigns_a_secret(match: re.Match[str], is_message: bool) -> bool:
    key, sign, value = match.groups()
    if key == "KEY" or (sign == " " and not key.startswith("--")):  # a command's help, or just two words
        return False
    if is_message and sign.startswith(":") and not is_credential(key):  # such as "KeyError: gamma"
        return False
    if value.lower() in ("true", "false", "null", "none"):
        return False
    return _is_secret(key, int(value) if value.isdecimal() and len(value) < SHORTEST else value)


def _blank_path(path: str) -> str:
    """Keep a file's own name, which tells it from the others."""
    name = re.search(r"(?<=[/\\])[\w-]+\.[A-Za-z]\w{0,7}$", path)
    return f"{PATH}/{name[0]}" if name else PATH


def _with_short_paths(text: str) -> str:
    for folder, short in ((os.path.realpath(os.curdir), ""), (Path.home(), f"~{os.sep}")):
        if len(Path(folder).parts) > 1:
            text = re.sub(rf"(?<![\w/.-]){re.escape(f'{folder}{os.sep}')}", lambda _, short=short: short, text)  # type: ignore[misc]
    return text
