"""A trained policy on its own, with no env, Trainer or config."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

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
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode."""
        self._memory = None
        self._first = True

    def act(self, observation: Any, info: dict[str, Any] | None = None, deterministic: bool = True) -> Any:
        """An action for `env.step`: the likeliest, or one sampled with torch's global generator."""
        noise = None if deterministic else self._policy.noise(1, torch.default_generator)
        action, self._memory, _ = self._policy.act(self._step(observation), self._memory, noise)
        self._first = False
        return self._actions.unflatten({name: part[0].numpy() for name, part in action.items()})

    def value(self, observation: Any) -> float:
        """The critic's estimate of the discounted return, in raw reward units."""
        return self._policy.raw_value(self._step(observation)).item()

    def _step(self, observation: Any) -> Step:
        self._observations.check(observation)
        obs = self._observations.flatten(observation)
        for name, part in obs.items():
            if not np.isfinite(part).all():
                raise BadInput(f"The observation {name!r} holds NaN or inf.")
        tensors = {name: torch.from_numpy(part[None].copy()) for name, part in obs.items()}
        return Step(tensors, first=torch.tensor([self._first]), active=torch.tensor([True]))


def load_agent(path: str | PathLike[str], trust: bool = False) -> Agent:
    """Load a checkpoint's policy onto the CPU.

    Args:
        path: The checkpoint.
        trust: Allow code that the checkpoint holds or names to run. Without it, such a checkpoint is refused.
    """
    checkpoint = read_checkpoint(Path(path), trust)
    policy = ActorCritic.from_blueprint(checkpoint["policy"])
    weights = checkpoint["state_dict"].items()
    policy.load_state_dict({key.removeprefix("policy."): value for key, value in weights if key.startswith("policy.")})
    return Agent(policy)
