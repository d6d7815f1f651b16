"""A policy in the form that the roller calls."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lit_ppo.envs.spaces.layout import Layout, width_of
from lit_ppo.networks.policy import Policy
from lit_ppo.support.trees import unstack
from lit_ppo.types import Step, Tensors

NOISE_NUMBERS = 2**22  # roughly the largest number of random numbers to draw at once

Call = Callable[..., Any]  # acts like `operator.call`, and may compile the call
Acted = tuple[Tensors, Tensor | None, dict]  # the action, the next memory and the extras


class Actor:
    """Calls `policy.act` at every step. It samples if it has a generator, and is otherwise greedy.

    Args:
        call: Makes the calls of `policy.act`.
        call_steps: Makes a `TensorRoller`'s calls, each of which acts and steps several times.
    """

    def __init__(
        self,
        policy: Policy,
        generator: torch.Generator | None = None,
        call: Call | None = None,
        call_steps: Call | None = None,
    ) -> None:
        self.policy, self.generator = policy, generator
        self._call = call or operator.call
        self.call_steps = call_steps or operator.call
        self._width = sum(map(width_of, Layout(policy.spec.env_spec.action, "action").leaves.values()))
        heads = [head for actor_critic in policy.actor_critics.values() for head in actor_critic.heads.values()]
        self._most_steps = min(head.noise_steps for head in heads)
        self._noise: Iterator[Any] = iter(())
        self._streams = 0

    def __call__(self, step: Step, memory: Tensor | None) -> Acted:
        return self.act(step, memory, self.next_noise(step.first.shape[0]))

    def act(self, step: Step, memory: Tensor | None, noise: Any) -> Acted:
        return self._call(self.policy.act, step, memory, noise)

    def next_noise(self, streams: int) -> Any:
        """Return one step's sampling noise, or None if greedy. It is drawn many steps ahead, which is faster."""
        if self.generator is None:
            return None
        if streams == self._streams and (noise := next(self._noise, None)) is not None:
            return noise
        steps = min(self._most_steps, NOISE_NUMBERS // (streams * self._width or 1) + 1)
        self._streams = streams
        self._noise = iter(unstack(self.policy.noise((steps, streams), self.generator)))
        return next(self._noise)
