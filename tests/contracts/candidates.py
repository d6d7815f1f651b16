"""The plug-ins to check: the built-in ones and those in examples/, or a user's own."""

from dataclasses import dataclass, field, replace
from inspect import Parameter, isclass, signature
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import yaml
from gymnasium import spaces
from torch import nn
from torch.optim import Optimizer

import lit_ppo
from lit_ppo import BadInput
from lit_ppo.envs.spaces.masks import MaskLayout
from lit_ppo.support.imports import class_and_arguments

EXAMPLES = Path(__file__).parents[2] / "examples"
# Where a config names each seam's plug-in.
KEYS = {
    "ActionHead": "model.network.head",
    "Memory": "model.network.memory",
    "Body": "model.network.body",
    "ValueHead": "model.network.value_head",
    "RewardSignal": "model.signals.own",
    "Estimator": "model.estimator",
    "LossTerm": "model.extra_losses.own",
    "Schedule": "model.schedules.entropy_coef",
    "Optimizer": "model.optimizer",
    "RolloutSource": "data.rollout_source",
    "BatchSource": "data.batch_sources.own",
}
ACTION_SPACES = {
    "Box": spaces.Box(np.float32([-1, 0]), np.float32([1, 5])),
    "Discrete": spaces.Discrete(4, start=-1),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(3),
    "Dict": spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3)),
    "Tuple": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
}


class Walk(gym.Env):
    """A random walk whose short episodes end in both ways. It gives costs, successes, and masks where they apply."""

    def __init__(self, actions="Box"):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (3,)), ACTION_SPACES[actions]
        self.choices = MaskLayout(self.action_space).size

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.normal(size=3), 0
        return self.position.astype(np.float32), self.info()

    def step(self, action):
        push = float(spaces.flatten(self.action_space, action)[0])
        self.position, self.steps = self.position + 0.3 * self.np_random.normal(push, size=3), self.steps + 1
        terminated, truncated = bool(self.np_random.random() < 0.15), self.steps >= 7
        return self.position.astype(np.float32), float(self.position[0]), terminated, truncated, self.info()

    def info(self):
        mask = {"action_mask": np.arange(self.choices) != self.steps % self.choices} if self.choices else {}
        return {"cost": float(self.position[1] > 0), "is_success": bool(self.position[0] > 0), **mask}


@dataclass(eq=False)
class Candidate:
    """One plug-in, with the settings that turn it on, by dotted key."""

    seam: str
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    cls: Any = None  # by default, whichever class of the seam the settings turn on


def candidates_for(choice, env=None):
    """Return the cases for a class, a function, a path or a mapping. A head has one for each space that it serves."""
    cls, arguments = class_and_arguments("--plugin", choice)
    seam = seam_of(cls, arguments)
    settings = {KEYS[seam]: {"class_path": cls, "init_args": arguments}} | ({"data.env": env} if env else {})
    candidate = Candidate(seam, cls.__name__, settings, cls)
    if seam != "ActionHead" or env:
        return [candidate]
    served = cls.spaces or (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    kinds = [kind for kind, space in ACTION_SPACES.items() if isinstance(space, served)]
    if not kinds:
        raise BadInput(f"{cls.__name__}.spaces must name some of {', '.join(ACTION_SPACES)}.")
    return [with_actions(candidate, kind) for kind in kinds]


def with_actions(candidate, kind):
    settings = candidate.settings | {"data.env_kwargs": {"actions": kind}}
    return replace(candidate, name=f"{candidate.name}-{kind}", settings=settings)


def seam_of(cls, arguments):
    """Tell the seam by the base class. A loss term or an optimiser factory may have none, but has its arguments."""
    function = cls
    if isclass(cls):
        for seam in KEYS:
            if issubclass(cls, Optimizer if seam == "Optimizer" else getattr(lit_ppo, seam)):
                return seam
        function = cls.forward if issubclass(cls, nn.Module) else cls.__call__
    parameters = signature(function).parameters.values()
    needed = {own.name for own in parameters if own.default is Parameter.empty and own.kind < own.VAR_POSITIONAL}
    needed -= {"self", "lr", *arguments}
    if len(needed) == 3:
        return "LossTerm"
    if len(needed) == 1 and not isclass(cls):
        return "Optimizer"
    raise BadInput(
        f"{cls.__name__} fits no seam. It must subclass one of lit_ppo's, or be a loss term that takes (batch, output, "
        "policy), a torch optimiser, or a function that makes optimisers from the named parameters."
    )


def built_in():
    heads = (with_actions(Candidate("ActionHead", "built_in"), kind) for kind in list(ACTION_SPACES)[:4])
    mirrors = {"observation": "torch.neg", "action": "torch.neg"}
    replay = {"admit": "all", "min_size": 1, "batch_size": 8, "updates": 2, "capacity": 100}
    short = {"class_path": "attention", "init_args": {"window": 4}}
    return [
        *heads,
        *(Candidate("ActionHead", name, {"model.network.head": name}) for name in ("beta", "squashed", "gsde", "bins")),
        Candidate("LossTerm", "symmetry", {KEYS["LossTerm"]: {"class_path": "symmetry", "init_args": mirrors}}),
        Candidate("LossTerm", "magnet", {KEYS["LossTerm"]: "magnet"}),
        Candidate("Schedule", "adaptive_kl", {KEYS["Schedule"]: "adaptive_kl"}),
        Candidate("RolloutSource", "staggered", {"data.rollout_source": {"class_path": "staggered"}}),
        Candidate("Memory", "gru", {"model.network.memory": "gru"}),
        Candidate("Memory", "lstm", {"model.network.memory": "lstm", "model.network.memory_layers": 2}),
        Candidate("Memory", "attention", {"model.network.memory": "attention"}),
        Candidate("Memory", "short_attention", {"model.network.memory": short, "model.network.memory_layers": 2}),
        *(Candidate("Body", name, {KEYS["Body"]: name}) for name in ("mlp", "residual")),
        *(Candidate("ValueHead", name, {KEYS["ValueHead"]: name}) for name in ("scalar", "categorical")),
        Candidate("RewardSignal", "cost_limit", {"model.lagrangian": {"cost_limit": 1}}),
        Candidate("RewardSignal", "count", {KEYS["RewardSignal"]: "count"}),
        Candidate("RewardSignal", "relative_count", {"model.signals.count": {"relative_weight": 0.5}}),
        Candidate("RewardSignal", "rnd", {KEYS["RewardSignal"]: "rnd"}),
        Candidate("RewardSignal", "shaping", {"model.signals.shaping": {"terms": {"cost": -0.5}}}),
        Candidate("Estimator", "gae"),
        Candidate("Schedule", "linear", {"model.schedules.entropy_coef": {"end": 0.1}}),
        Candidate("Optimizer", "adam"),
        Candidate("Optimizer", "muon", {KEYS["Optimizer"]: "muon"}),
        Candidate("RolloutSource", "fixed_length"),
        Candidate("RolloutSource", "whole_episodes", {"data.whole_episodes": True}),
        Candidate("BatchSource", "self_imitation", {"data.replay": replay}),
        Candidate("BatchSource", "ranked", {"data.replay": replay | {"admit": "ranked", "capacity": 40}}),
    ]


def from_examples():
    """Return the plug-ins that the examples' configs name, with the arguments that they give them."""
    choices = {"extra_loss.Smoothness": {}}
    for path in sorted(EXAMPLES.glob("*.yaml")):
        for key in KEYS.values():
            node, has_names = yaml.safe_load(path.read_text()), key.endswith((".own", ".entropy_coef"))
            for name in key.split(".")[: -1 if has_names else None]:
                node = node.get(name, {})
            for choice in (node.values() if isinstance(node, dict) else node) if has_names else [node]:
                choice = dict(choice) if isinstance(choice, dict) else {"class_path": choice}
                if (class_path := choice.pop("class_path", "")).startswith(f"{path.stem}."):
                    choices[class_path] = choice
    return [
        candidate
        for class_path, rest in choices.items()
        for candidate in candidates_for({"class_path": f"examples.{class_path}", **rest})
    ]
