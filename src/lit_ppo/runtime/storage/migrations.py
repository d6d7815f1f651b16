"""Bringing a checkpoint of an earlier format up to the present one."""

from typing import Any

import torch

FORMAT_VERSION = 2


def migrate(checkpoint: dict[str, Any]) -> None:
    """Change the checkpoint in place. It may hold only the policy."""
    if checkpoint["format_version"] == 1:
        _from_format_1(checkpoint)
    checkpoint["format_version"] = FORMAT_VERSION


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
        {"return": reward, "length": length, "cost": cost} | {f"return/{team}": own for team, own in teams.items()}
        for reward, length, cost, teams in history["episodes"]
    ]
    for parts in checkpoint["data"]["ranks"] or ():
        _rank_from_format_1(parts)


def _rank_from_format_1(parts: dict[str, Any]) -> None:
    parts["roller"]["reset_options"], episodes = {}, parts["roller"]["episodes"]
    episodes["running"], cost = episodes["running"][:2], episodes["running"][2]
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
