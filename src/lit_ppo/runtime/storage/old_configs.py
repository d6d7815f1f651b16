"""Reading the config that an earlier release wrote for a run, so that it means what it did then."""

from copy import deepcopy
from typing import Any

SIL_NORMALIZE, ORDERED = "model.sil.normalize", "model.network.ordered"
SECTIONS = {"seed_everything", "trainer", "model", "data", "evaluation", "checkpoint"}  # a run's config has them all


def is_of_a_run(config: dict[str, Any]) -> bool:
    return config.keys() >= SECTIONS and all(isinstance(config[name], dict) for name in ("model", "data", "evaluation"))


def format_of(config: dict[str, Any]) -> int:
    """Tell a run's config by the keys that each format added."""
    return 3 if "team" in config["evaluation"] else 2 if "opponent" in config["evaluation"] else 1


def old_defaults(version: int, data: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults of that format which have changed since, by dotted key, for a run with this `data`."""
    defaults: dict[str, Any] = {"evaluation.deterministic": True} if version < 3 else {}
    if version == 1:
        defaults["evaluation.max_steps"] = 100_000
    if version == 1 and data.get("replay") is not None:
        defaults[SIL_NORMALIZE] = False
    if version < 3 and data.get("max_items") is not None:
        defaults[ORDERED] = False
    return defaults


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a run's config as the present release would have written it. Any other config is left alone."""
    if not is_of_a_run(config) or format_of(config) == 3:
        return config
    config = deepcopy(config)
    defaults = old_defaults(format_of(config), config["data"])
    config["model"]["network"] = {"ordered": ORDERED not in defaults} | (config["model"].get("network") or {})
    if SIL_NORMALIZE in defaults:
        config["model"]["sil"] = {"normalize": False} | (config["model"].get("sil") or {})
    name_batch_sources(config["data"])
    config["evaluation"] = {"opponent": "random"} | config["evaluation"] | {"team": None}
    return config


def name_batch_sources(data: dict[str, Any]) -> None:
    """Format 2 also took a list, and saved its entries' state under these names."""
    if isinstance(sources := data.get("batch_sources"), list | tuple):
        data["batch_sources"] = {f"source_{index}": source for index, source in enumerate(sources)}
