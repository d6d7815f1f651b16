"""Bringing a checkpoint of an earlier format up to the present one."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.spaces import padded_spaces
from lit_ppo.networks.policy import DEFAULT_HORIZON, LONGEST_HORIZON
from lit_ppo.runs.storage.migrations.changed_defaults import CHANGED_NETWORK_KEYS, old_defaults_in
from lit_ppo.runs.storage.migrations.old_configs import (
    ORDERED,
    migrate_config,
    name_batch_sources,
    old_defaults,
    read_envs_as_before,
)
from lit_ppo.support.imports import with_current_paths
from lit_ppo.support.moments import Moments, RunningMoments
from lit_ppo.support.packing import pack, unpack
from lit_ppo.support.user_state import PACKED

FORMAT_VERSION = 3
NAMES_CLASSES = {"hyper_parameters", "datamodule_hyper_parameters", "run", "policy"}
# Format 1 holds a callback's NumPy numbers and arrays as they are. These are what rebuilds them.
NUMPY_GLOBALS: set[Any] = {np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]}
NUMPY_GLOBALS |= {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}

FLOOR = 1e-4  # of a standard deviation. Formats 1 and 2 had fixed floors, and their runs keep them
VALUE_FLOOR = 0.1
SIGNAL_FLOOR = 1e-6
BONUS_FLOOR = 1e-8
STATE = "._extra_state"


def migrate(checkpoint: dict[str, Any]) -> None:
    """Change the checkpoint in place. It may hold only the policy."""
    version = checkpoint["format_version"]
    for key in checkpoint.keys() & NAMES_CLASSES:
        checkpoint[key] = with_current_paths(checkpoint[key])
    if version == 1:
        _from_format_1(checkpoint)
    if version == 1 or (version == 2 and _has_built_in_optimizer(checkpoint)):
        _join_groups(checkpoint)
    if version <= 2:
        _from_format_2(checkpoint, old_defaults(version, checkpoint.get("datamodule_hyper_parameters", {})))
    checkpoint["format_version"] = FORMAT_VERSION


def _from_format_2(checkpoint: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Format 2 kept no rules with the policy, and no record of what produced a run. It saw no text or positions."""
    policy = checkpoint["policy"]
    checkpoint.update(buffers=[], old_defaults=defaults)
    checkpoint.pop("outline", None)
    _mark_unchecked(checkpoint)
    migrate_statistics(checkpoint)
    state = checkpoint["state_dict"]
    for name in [name for name in state if name.startswith("ewma.")]:
        state[name.replace("ewma", "proximal", 1)] = state.pop(name)
    used = {name: policy["network"][name] for name in CHANGED_NETWORK_KEYS}  # today's defaults cannot fill a gap
    if isinstance(given := checkpoint.get("hyper_parameters", {}).get("network"), dict):  # a script's may be partial
        given.update(used | given)
    policy["hides_text"] = True
    if ORDERED in defaults or _has_items(policy["spec"]):
        defaults[ORDERED] = policy["network"]["ordered"] = False
        for settings in (checkpoint.get("hyper_parameters"), checkpoint.get("run", {}).get("config", {}).get("model")):
            if isinstance(network := (settings or {}).get("network"), dict):
                network["ordered"] = False
    name_batch_sources(checkpoint.get("datamodule_hyper_parameters", {}))
    read_envs_as_before(checkpoint.get("datamodule_hyper_parameters", {}))
    if run := checkpoint.get("run"):
        run.update(config=migrate_config(run["config"]), old_defaults=defaults | old_defaults_in(run["config"]))
        name_batch_sources(run["config"]["data"])  # a Hub folder has only this section
    evaluation = run["config"].get("evaluation", {}) if run else {}
    rules = {key: evaluation[key] for key in ("deterministic", "max_steps", "opponent") if key in evaluation}
    policy["rules"] = rules | {"default_horizon": _horizon_of_format_2(policy.setdefault("longest_episode", None))}
    names = policy.setdefault("wrapper_states", {})
    policy["wrappers_needed"] = [name for name in names if not name.startswith("NormalizeReward")]
    policy.update(is_mask_optional=False, mask_source=None, must_sample=False, needs_a_team="")
    if "history" in checkpoint.get("data", ()):
        _data_from_format_2(checkpoint["data"])


def _data_from_format_2(data: dict[str, Any]) -> None:
    # It did not save the info keys that the envs gave, so all that it logged count as given.
    logged = sorted({key for episode in data["history"]["episodes"] for key in episode})
    data["history"] |= {"agent_returns": [], "info_keys": logged}
    for parts in data["ranks"] or ():
        episodes = parts["roller"]["episodes"]
        episodes["left_out"] = torch.zeros(episodes["running"].shape[1], dtype=torch.bool)
        if "queue" in parts:
            queue = parts["queue"]["buffers"]["_extra_state"]
            queue.setdefault("memory", {})
            if held := queue["held"]:
                held["steps"]["unseen_end"] = torch.zeros_like(held["steps"]["reward"], dtype=torch.bool)


def _has_items(node: Any) -> bool:
    """Return whether saved spaces hold a Sequence or a Graph. A OneOf's options look like Sequences, but are none."""
    match node:
        case [padded_spaces.ITEMS, _]:
            return True
        case [padded_spaces.OPTIONS, {"entries": options}]:
            return any(_has_items(dict(option["entries"])[padded_spaces.ITEMS]) for option in options)
        case dict() | list():
            return any(map(_has_items, node.values() if isinstance(node, dict) else node))
    return False


def _mark_unchecked(node: Any, is_attributes: bool = False) -> None:
    """Format 2 also saved state that cannot be restored. Refusing that now would keep the run from resuming."""
    if isinstance(node, list | tuple):
        for child in node:
            _mark_unchecked(child)
    elif isinstance(node, dict):
        for key, child in node.items():
            is_packed = isinstance(child, list) and len(child) == 3 and isinstance(child[0], str)
            if is_packed and (is_attributes or (key == PACKED and child[0] != "kept")):
                node[key] = ["unchecked", f"The saved {child[1] if key == PACKED else key}", child]
            else:
                _mark_unchecked(child, is_attributes or key == "attributes")


def _horizon_of_format_2(longest_episode: int | None) -> int:
    """It scored a task whose episodes never end on 1,000 steps, and gave any other five times its longest episode."""
    if longest_episode == 0:
        return 1000
    return LONGEST_HORIZON if longest_episode is None or longest_episode > DEFAULT_HORIZON else DEFAULT_HORIZON


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    """Format 1 had the cost limit and the replay built in, where format 2 has plug-ins."""
    policy, state = checkpoint["policy"], checkpoint["state_dict"]
    policy.update(value_heads=["cost"] if policy.pop("cost_critic") else [], changed=[], attributes={})
    for name in list(state):
        value = state.pop(name)
        name = "signals.signal_cost.0._extra_state" if name == "lagrangian._extra_state" else name
        if policy["value_heads"] or not (name.startswith("ewma.") and ".cost_advantages." in name):
            state[name.replace(".further.", ".extra_encoder.") if name.startswith("policy.") else name] = value
    for optimizer in checkpoint.get("optimizer_states", ()):
        checkpoint["reference_rate"] = optimizer["param_groups"][0]["lr"]  # every group had the annealed rate
    if "data" not in checkpoint:
        return
    history = checkpoint["data"]["history"]
    del history["saw_cost"], history["latest_cost"]
    history["episodes"] = [
        {"return": reward, "length": length, "cost": cost} | {f"return/{team}": teams[team] for team in teams}
        for reward, length, cost, teams in history["episodes"]
    ]
    for parts in checkpoint["data"]["ranks"] or ():
        _rank_from_format_1(parts)


def _has_built_in_optimizer(checkpoint: dict[str, Any]) -> bool:
    name = str(checkpoint.get("hyper_parameters", {}).get("optimizer"))
    return checkpoint["model_class"] == "PPO" and name.startswith("torch.optim.")


def _join_groups(checkpoint: dict[str, Any]) -> None:
    """Each team had a group of weights, as had HAPPO's critic, all alike. A subclass may have added more after them."""
    spec = checkpoint["policy"]["spec"]
    count = len(spec["teams"]) + (spec["method"] == "happo") if "teams" in spec else 1
    for optimizer in checkpoint.get("optimizer_states", ()):
        first, *others = groups = optimizer["param_groups"][:count]
        if all(group | {"params": None} == first | {"params": None} for group in others):
            optimizer["param_groups"][:count] = [first | {"params": [i for group in groups for i in group["params"]]}]


def _rank_from_format_1(parts: dict[str, Any]) -> None:
    parts["roller"]["reset_options"] = {}
    episodes = parts["roller"]["episodes"]
    cost = episodes["running"][2]
    episodes["running"] = episodes["running"][:2]
    episodes["infos"] = {"cost": torch.stack([cost, torch.ones_like(cost), cost])}
    if queue := parts.get("queue"):
        if queue["held"]:
            queue["held"]["steps"]["infos"] = {"cost": queue["held"]["steps"].pop("cost")}
        for team, batch in (queue["ready"] or {}).items():
            queue["ready"][team] = [*batch[:8], {} if batch[8] is None else {"cost": batch[8:]}, {}]
        parts["queue"] = _as_plugin(queue)
    for name in [name for name in parts if name.startswith("imitation")]:
        replay = parts.pop(name)
        replay["task"] = dict(replay["task"])  # all teams' replays share one
        if (limit := replay["task"].pop("model.lagrangian.cost_limit")) is not None:
            replay["task"]["limit on cost"] = limit
        replay["so_far"] = replay["so_far"][[0, 1, 3] if limit is None else [0, 1, 3, 2]]
        returns = replay["replay"]["steps"].get("returns", torch.zeros(1))
        replay["largest"] = returns.abs().max().item()
        if replay["held"]:  # only an episode's last step has a bootstrap
            replay["held"]["steps"]["bootstrap"] = torch.zeros_like(replay["held"]["steps"]["reward"])
        if queue:  # the queue holds the unfinished episodes too, and now hands them over whole
            replay["held"], replay["so_far"] = None, torch.zeros_like(replay["so_far"][:, :1])
        parts[name.replace("imitation", "replay", 1)] = _as_plugin(replay)
    for name in [name for name in parts if name.startswith("rewards") and queue]:
        parts[name]["returns"] = torch.zeros(1)


def _as_plugin(state: dict[str, Any]) -> dict[str, Any]:
    return {"attributes": {}, "buffers": {"_extra_state": state}}


def migrate_statistics(checkpoint: dict[str, Any]) -> None:
    """Convert the plain means and variances, also those of the past policies and the plug-ins' counters."""
    for node in list(_dicts_in(checkpoint)):
        for prefix in [key.removesuffix("value_normalizer.std") for key in node if _ends(key, "value_normalizer.std")]:
            _migrate_policy(node, prefix)
        if node.keys() >= {"table", "planes", "moments", "seen"}:
            _migrate_counter(node)
        if node.keys() >= {"task", "replay", "largest"}:
            node.update(peaks=_plain((0, 0, 0), FLOOR), has_seen_positive=True, row_length=node.get("row_length", 1))
        for packed in node.values():
            if isinstance(packed, list) and packed[:1] == ["unchecked"]:
                packed = packed[2]
            if isinstance(packed, list) and packed[:2] == ["object", "VisitCounter"]:
                _migrate_counter(counter := unpack(packed[2]))
                packed[2] = pack(counter)
    state = checkpoint["state_dict"]
    for key in [key for key in state if re.fullmatch(rf"ewma\.averages\.\d+\.\w*advantages{STATE}", key)]:
        state[key] = _plain(state[key], FLOOR)
    for attributes in _rnd_attributes(checkpoint):
        for name in attributes.keys() & {"inputs", "returns"}:
            fields = unpack(attributes[name][2][2])  # inside "unchecked" and "fields"
            floor = FLOOR if name == "inputs" else BONUS_FLOOR
            statistics = _plain((fields["count"], fields["mean"], fields["variance"]), floor)
            attributes[name] = ["object", RunningMoments.__name__, pack(statistics)]


def _migrate_policy(state: dict[str, Any], prefix: str) -> None:
    state[f"{prefix}inputs{STATE}"] = torch.zeros(0, dtype=torch.float64)  # images go by their bounds
    for key in state:
        if re.fullmatch(rf"{re.escape(prefix)}inputs\.parts\.\d+\.normalizer{STATE}", key):
            state[key] = _plain(state[key], FLOOR)
        elif found := re.fullmatch(rf"{re.escape(prefix)}([^.]+)_normalizer{STATE}", key):
            floor = {"value": VALUE_FLOOR, "reward": FLOOR}.get(found[1], SIGNAL_FLOOR)
            state[key] = torch.stack([_plain(state[key], floor), RunningMoments().state_dict()])


def _migrate_counter(state: dict[str, Any]) -> None:
    state["statistics"] = _plain(state.pop("moments"), BONUS_FLOOR)


def _rnd_attributes(checkpoint: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the saved attributes of each built-in RND. A user's copy of it has its own class of statistics."""
    signals = checkpoint.get("hyper_parameters", {}).get("signals") or {}
    for name, choice in signals.items():
        path = (choice.get("class_path") if isinstance(choice, dict) else choice) or name
        if path in ("rnd", with_current_paths("lit_ppo.extensions.rnd.RND")):
            for parts in checkpoint.get("data", {}).get("ranks") or ():
                yield from (part["attributes"] for key, part in parts.items() if f".signal_{name}." in key)


def _plain(moments: Iterable[Tensor | float], floor: float) -> Tensor:
    count, mean, variance = (torch.as_tensor(part, dtype=torch.float64).cpu() for part in moments)
    statistics = RunningMoments(mean.shape)
    statistics.moments = Moments(torch.stack([count.expand_as(mean), mean, variance.sqrt()]))
    statistics.fixed_floor = floor
    return statistics.state_dict()


def _dicts_in(node: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ():
        yield from _dicts_in(child)


def _ends(key: Any, suffix: str) -> bool:
    return isinstance(key, str) and (key == suffix or key.endswith(f".{suffix}"))
