"""Acting quickly, with `policy.act` still the only place that says how.

A small network's step is mostly the Python between its torch calls, and then torch's cost for each call. So the first
step is taped, and the others play the tape: in NumPy, if that has all of its calls.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_ppo.batch import Step, as_tensors, map_tensors
from lit_ppo.networks.policy import Policy
from lit_ppo.speed import in_numpy
from lit_ppo.speed.tape import Tape, arrays_in

NOISE_STEPS, NOISE_NUMBERS = 128, 2**22  # the most that is drawn at once


class QuickActor:
    """`policy.act` for a roller, while the weights stay as they are. It samples if it has a generator."""

    takes_arrays = True  # so the roller leaves its steps as the envs gave them

    def __init__(self, policy: Policy, streams: int, generator: torch.Generator | None = None) -> None:
        self.policy, self.device, self.streams, self.generator = policy, policy.device, streams, generator
        self._block: Any = None
        self._noise: Iterator[tuple] = iter(())
        self._players: dict[bool, Callable[..., Any]] = {}  # for steps with a mask, and without

    def __call__(self, step: Step, memory: Tensor | None) -> Any:
        noise = () if self.generator is None else next(self._noise, None)
        if noise is None:
            noise = self._next_block()
        inputs = [*step.obs.values(), step.first, step.active]  # in the order of `arrays_in`
        if has_mask := step.action_mask is not None:
            inputs.append(step.action_mask)
        if memory is not None:
            inputs.append(memory)
        inputs += noise
        if has_mask not in self._players:
            self._players[has_mask] = self._player(step, memory, inputs)
        return self._players[has_mask](inputs)

    def _next_block(self) -> tuple:
        """Draws for many steps, since a draw at each is slow. Gives the first step's noise."""
        assert self.generator is not None
        numbers = self.streams * sum(head.size for head in self.policy.heads.values())  # type: ignore[misc]
        steps = min(NOISE_STEPS, NOISE_NUMBERS // (numbers or 1) + 1)
        self._block = self.policy.noise((steps, self.streams), self.generator)
        self._noise = zip(*(part.numpy() if part.is_cpu else part for part in arrays_in([self._block])), strict=True)
        return next(self._noise)

    def _player(self, step: Step, memory: Tensor | None, inputs: list[Any]) -> Callable[[list[Any]], Any]:
        act = partial(self._act, (step, memory, self._block))
        tape = Tape(act, as_tensors(inputs, self.device)) if _is_plain(self.policy) else None
        if tape is None or not tape.is_faithful:
            return lambda inputs: act(as_tensors(inputs, self.device))
        if self.device.type == "cpu" and all(type(part) is np.ndarray for part in inputs) and in_numpy.can_play(tape):
            in_numpy.convert(tape)
            return tape.play
        return lambda inputs: tape.play(as_tensors(inputs, self.device))

    def _act(self, form: tuple, inputs: list[Tensor]) -> Any:
        given = iter(inputs)
        step, memory, noise = map_tensors(lambda _: next(given), form, (Tensor, np.ndarray))
        return self.policy.act(step, memory, noise)


def _is_plain(policy: Policy) -> bool:
    """Whether it does nothing that a tape would miss: no code of the user's, and no turning autocast off and on."""
    if policy.network.encoder or torch.is_autocast_enabled(policy.device.type):
        return False
    return all(
        type(part).__module__.startswith(("lit_ppo.", "torch."))
        and not (part._forward_hooks or part._forward_pre_hooks)
        for part in policy.modules()
    )
