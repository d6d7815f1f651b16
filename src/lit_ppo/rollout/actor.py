"""A policy in the form that the roller calls."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lit_ppo.envs.spaces.layout import Layout, width_of
from lit_ppo.networks.policy import Policy
from lit_ppo.support.trees import unstack
from lit_ppo.types import Step

NOISE_NUMBERS = 2**22  # roughly the largest number of random numbers to draw at once


class Actor:
    """Calls `policy.act` at every step. It samples if it has a generator, and is otherwise greedy."""

    def __init__(self, policy: Policy, generator: torch.Generator | None = None, call: Callable | None = None) -> None:
        self.policy, self.generator, self._call = policy, generator, call or operator.call
        self._width = sum(map(width_of, Layout(policy.spec.env_spec.action, "action").leaves.values()))
        self._most_steps = min(head.noise_steps for own in policy.actor_critics.values() for head in own.heads.values())
        self._noise: Iterator[Any] = iter(())
        self._streams = 0

    def __call__(self, step: Step, memory: Tensor | None) -> Any:
        return self.act(step, memory, self.next_noise(step.first.shape[0]))

    def act(self, step: Step, memory: Tensor | None, noise: Any) -> Any:
        return self._call(self.policy.act, step, memory, noise)

    def next_noise(self, streams: int) -> Any:
        """Return one step's sampling noise, or None if greedy. It is drawn many steps ahead, which is faster."""
        noise = None
        if self.generator is not None and (streams != self._streams or (noise := next(self._noise, None)) is None):
            steps = min(self._most_steps, NOISE_NUMBERS // (streams * self._width or 1) + 1)
            self._streams, self._noise = streams, iter(unstack(self.policy.noise((steps, streams), self.generator)))
            noise = next(self._noise)
        return noise
