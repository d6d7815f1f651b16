"""An env that is written as pure functions of tensors, which `model.compile` can trace together with the policy."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn


class TensorEnv(nn.Module):
    """Steps a batch of envs. It holds no state itself, and draws random numbers only in `reset` and `noise`.

    A state is a tensor, or a tree of tensors, with one row for each env. Keep constant tensors in buffers, so that they
    move to the run's device.
    """

    observation_space: Space  # of one env
    action_space: Space
    max_episode_steps: int | None = None  # where episodes are truncated

    def __init__(self) -> None:  # `nn.Module`'s signature would seem to accept any argument, such as `render_mode`
        super().__init__()

    def reset(self, count: int, generator: torch.Generator) -> Any:
        """Draw `count` initial states, on the CPU. They are drawn in advance, and most are never used."""
        raise NotImplementedError(f"{type(self).__name__} must define reset(count, generator).")

    def noise(self, count: int, generator: torch.Generator) -> Any:
        """Draw the random numbers for `count` steps of one env, as [count, ...] on the CPU."""
        return None

    def step(self, state: Any, action: Any, noise: Any) -> tuple:
        """Return the next state, the [B] reward and the [B] flag `terminated`. A dict of [B] infos may follow."""
        raise NotImplementedError(f"{type(self).__name__} must define step(state, action, noise).")

    def observe(self, state: Any) -> Any:
        """Return [B, ...] observations, in the form of `observation_space`."""
        return state

    def action_masks(self, state: Any) -> Tensor | None:
        """Return [B, choices], true where a choice is legal."""
        return None
