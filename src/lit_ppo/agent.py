"""A trained policy on its own, with no env, Trainer or config."""

import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ppo.batch import Step
from lit_ppo.checkpoints import read_checkpoint
from lit_ppo.errors import BadInput
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.spaces import Layout


class Agent:
    """Acts in one env, through the same `ActorCritic.act` as training and evaluation."""

    def __init__(self, policy: ActorCritic) -> None:
        self._policy = policy.eval().requires_grad_(False)
        self._observations = Layout(policy.spec.observation, "obs")
        self._actions = Layout(policy.spec.action, "action")
        self._expects_masks = bool(policy.saw_masks)
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode. It clears the memory."""
        self._memory = self._policy.blank_memory(1)
        self._last: tuple[Any, Step, Tensor | None] | None = None  # what `act` last got, and the memory before it
        self._values_first = False  # whether the caller asks for a step's value before its action

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, deterministic: bool = True) -> Any:
        """An action for `env.step`: the likeliest, or one sampled with torch's global generator.

        The action mask is read from `info` or the observation. For an env with an `action_masks()` method, pass
        `{"action_mask": env.action_masks()}` as `info`.
        """
        step = self._step(observation)._replace(action_mask=self._mask(observation, info))
        noise = None if deterministic else self._policy.noise(1, torch.default_generator)
        self._last = (observation, step, self._memory)
        action, self._memory, _ = self._policy.act(step, self._memory, noise)
        return self._actions.unflatten({name: part[0].numpy() for name, part in action.items()})

    def value(self, observation: Any) -> float:
        """The critic's estimate of the discounted return, in raw reward units. It leaves the memory alone.

        It may be called before or after `act`: the object that `act` last got, unchanged, is still that step.
        """
        step = self._step(observation)
        # Python shares small ints, so there the same object may well be a new step.
        if self._last and self._last[0] is observation and not (self._values_first and isinstance(observation, int)):
            _, last_step, last_memory = self._last
            if all(torch.equal(part, last_step.obs[name]) for name, part in step.obs.items()):
                return self._policy.raw_value(last_step, last_memory).item()
        self._values_first = True
        return self._policy.raw_value(step, self._memory).item()

    def _step(self, observation: Any) -> Step:
        obs = {name: part[None].copy() for name, part in self._observations.flatten_one(observation).items()}
        if stray := self._observations.stray(obs):
            raise BadInput(f"The observation {stray[1]}.")
        for name, part in obs.items():
            if not np.isfinite(part).all():
                raise BadInput(f"The observation {name!r} holds NaN or inf.")
        tensors = {name: torch.from_numpy(part) for name, part in obs.items()}
        return Step(tensors, first=torch.tensor([self._last is None]), active=torch.tensor([True]))

    def _mask(self, observation: Any, info: Mapping[str, Any] | None) -> Tensor | None:
        row = self._policy.masks.find(observation, info)
        if row is None:
            if self._expects_masks:
                warnings.warn(
                    "This policy was trained with action masks but was given none, so it may act illegally. Pass the "
                    'env\'s info, or {"action_mask": env.action_masks()}.',
                    stacklevel=3,
                )
            self._expects_masks = False  # once is enough
            return None
        if dead_end := self._policy.masks.dead_end(row[None]):
            raise BadInput(f"The action mask leaves no legal choice for {dead_end[1]!r}.")
        return torch.from_numpy(row[None])


def load_agent(path: str | PathLike[str], trust: bool = False) -> Agent:
    """Load a checkpoint's policy onto the CPU.

    Args:
        path: The checkpoint.
        trust: Allow code that the checkpoint holds or names to run. Without it, such a checkpoint is refused.
    """
    checkpoint = read_checkpoint(Path(path), trust, policy_only=True)
    if (encoder := checkpoint["policy"]["network"].get("encoder")) and not trust:
        name = encoder.get("class_path") if isinstance(encoder, dict) else encoder
        raise BadInput(
            f"{path} has the custom encoder {name}, and importing that runs its code. If you trust the file, "
            "load_agent(path, trust=True) opens it."
        )
    policy = ActorCritic.from_blueprint(checkpoint["policy"])
    weights = checkpoint["state_dict"].items()
    policy.load_state_dict({key.removeprefix("policy."): value for key, value in weights if key.startswith("policy.")})
    return Agent(policy)
