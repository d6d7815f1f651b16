"""Reading the config that an earlier release wrote for a run, so that it means what it did then."""

from pathlib import Path
from typing import Any

from lit_ppo.runs.storage.yaml_files import read_config
from lit_ppo.support.imports import with_current_paths

SIL_NORMALIZE = "model.sil.normalize"
ORDERED = "model.network.ordered"
OLD_READINGS = {"action_mask": "method", "time_outs": "flagged"}  # how formats 1 and 2 read what an env leaves open
SECTIONS = {"seed_everything", "trainer", "model", "data", "evaluation", "checkpoint"}  # a run's config has them all
# The defaults of keys that an older run's config may lack, so that a report groups it with newer runs.
ADDED_KEYS: dict[str, Any] = {
    "model.network.head": "gaussian",
    "model.network.body": "mlp",
    "model.network.value_head": "scalar",
    "model.estimator": "gae",
    "model.proximal": None,
    "model.signals": {},
    "model.schedules": {},
    "data.rollout_source": None,
    "data.batch_sources": {},
    "data.actor_keys": [],
    "data.tasks": None,
    "data.reward_weight": 1.0,
    "evaluation.tasks": None,
    "model.freeze": [],
    "init_parts": [],
}


def is_of_a_run(config: dict[str, Any]) -> bool:
    return config.keys() >= SECTIONS and all(isinstance(config[name], dict) for name in ("model", "data", "evaluation"))


def format_of(config: dict[str, Any]) -> int:
    """Tell a run's config by the keys that each format added."""
    return 3 if "team" in config["evaluation"] else 2 if "opponent" in config["evaluation"] else 1


def old_defaults(version: int, data: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults of that format which have changed since, by dotted key, for a run with this `data`."""
    if version >= 3:
        return {}
    defaults: dict[str, Any] = {"evaluation.deterministic": True}
    if _has_all_keys(data):
        defaults |= {f"data.{key}": value for key, value in OLD_READINGS.items()}
    if _is_mjlab(data):
        defaults["data.env_kwargs.clip_actions"] = None
    if version == 1:
        defaults["evaluation.max_steps"] = 100_000
    if version == 1 and data.get("replay") is not None:
        defaults[SIL_NORMALIZE] = False
    if data.get("max_items") is not None:
        defaults[ORDERED] = False
    if data.get("replay") is not None or data.get("demonstrations"):
        defaults["data.replay.admit"] = "positive"
    return defaults


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a run's config as the present release would have written it. Any other changes only its paths."""
    config = with_current_paths(config)
    if not is_of_a_run(config) or format_of(config) == 3:
        return config
    defaults = old_defaults(format_of(config), config["data"])
    if isinstance(network := config["model"].get("network"), dict):  # a subclass may take no such key
        network.setdefault("ordered", ORDERED not in defaults)
    if SIL_NORMALIZE in defaults:
        config["model"]["sil"] = {"normalize": False} | (config["model"].get("sil") or {})
    name_batch_sources(config["data"])
    read_envs_as_before(config["data"])
    config["evaluation"] = {"opponent": "random"} | config["evaluation"] | {"team": None}
    return config


def add_evaluation(checkpoint: dict[str, Any], config_file: Path) -> None:
    """In a Hub folder of format 2, only the config file says how the policy was scored."""
    if checkpoint.get("format_version") == 2 and "run" in checkpoint and config_file.exists():
        checkpoint["run"]["config"]["evaluation"] = read_config(config_file).get("evaluation", {})


def read_envs_as_before(data: dict[str, Any]) -> None:
    """Formats 1 and 2 took the first mask, bootstrapped only flagged time-outs, and never clipped mjlab's actions."""
    if _has_all_keys(data):
        data.update(OLD_READINGS)
    if _is_mjlab(data):
        data["env_kwargs"] = {**data.get("env_kwargs", {}), "clip_actions": None}


def _has_all_keys(data: dict[str, Any]) -> bool:
    return "critic_keys" in data  # a subclass of the datamodule may take only a few


def _is_mjlab(data: dict[str, Any]) -> bool:
    return str(data.get("env")).startswith("mjlab:")


def name_batch_sources(data: dict[str, Any]) -> None:
    """Format 2 also took a list, and saved its entries' state under these names."""
    if isinstance(sources := data.get("batch_sources"), list | tuple):
        data["batch_sources"] = {f"source_{index}": source for index, source in enumerate(sources)}
