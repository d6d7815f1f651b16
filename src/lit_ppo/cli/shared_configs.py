"""Training from the config in a Hub folder, which came from someone else as the folder's policy did."""

import re
from pathlib import Path
from typing import Any

from lit_ppo.cli.parser import stack_settings
from lit_ppo.cli.settings import Settings
from lit_ppo.runs.storage.hub_folder import is_exported
from lit_ppo.runs.storage.provenance import comparable
from lit_ppo.runs.storage.trust import check_trusted, not_trusted

PLAIN = re.compile(r"[\w\[\], -]*|\d*\.\d+")  # a word, a number or a list of them, which names no class and no file


def check_shared_configs(layers: list[tuple[dict[str, Any], str]], types: dict[str, Any]) -> None:
    """Hold each config that is in a Hub folder to what `test` would let that folder import."""
    for tree, source in layers:
        if (path := Path(source)).is_file() and is_exported(path.parent):
            settings, stacked = Settings(types), stack_settings(layers, types)
            settings.add(tree, source)
            for key, value in [*settings.values.items()]:
                is_merged = isinstance(value, dict) or isinstance(stacked.values.get(key), dict)
                if not is_merged and stacked.values.get(key) != value:  # the user has replaced it
                    del settings.values[key]
            check_trusted(path.parent, settings.tree())
            # Lightning imports what these name, and a resume runs whatever the checkpoint's config does.
            others = [option.removeprefix("--").partition("=")[::2] for option in settings.raw]
            others += [("ckpt_path", f"./{value}")] if (value := settings.values.get("ckpt_path")) else []
            for key, value in others:
                if not PLAIN.fullmatch(value):
                    raise not_trusted(path, key, value)
            if any(key.endswith(".trust") and value for key, value in comparable(settings.tree()).items()):
                raise not_trusted(path, "teacher", "a checkpoint to be trusted")
