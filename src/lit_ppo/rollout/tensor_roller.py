"""Stepping a `TensorEnv` in a loop that has no host sync, and so can be compiled."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.infos import Info, infos_of
from lit_ppo.envs.spaces.layout import Layout, shape_of
from lit_ppo.envs.stepper import Ending
from lit_ppo.envs.tensor_env import Draws, State, TensorVectorEnv, Transition
from lit_ppo.networks.layers import full_precision
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.recording import Recorded, check_last_observations, check_mask, check_observation, next_step
from lit_ppo.rollout.roller import Actor, Roller
from lit_ppo.support.errors import BadInput, count
from lit_ppo.support.imports import contained
from lit_ppo.support.trees import concat, index_tensors, leaves, map_tensors, tensors_in
from lit_ppo.types import Segment, Step, Tensors

DRAWN_BYTES = 2**24  # roughly the most that the first states which are drawn ahead may take


class Position(NamedTuple):
    """What one step hands to the next."""

    state: State
    first: Tensor
    memory: Tensor | None


class Chance(NamedTuple):
    """The random numbers for some steps, [steps, B, ...], or for one."""

    draws: Draws
    noise: Tensors | None


class Block(NamedTuple):
    """The records of some steps, [steps, B, ...], or of one. The observations are in the dtypes that the env gave."""

    step: Step
    action: Tensors
    extras: Tensors
    result: Transition


TakeStep = Callable[[Position, Chance], tuple[Position, Block]]


class TensorRoller(Roller):
    """Gives the segments that a `Roller` would, but checks and counts the steps only once all are taken.

    Only a plain `Actor` takes this path. Any other policy, such as a rollout source's wrapper around one, is stepped
    one step at a time, as in `Roller`.
    """

    envs: TensorVectorEnv

    def __init__(self, envs: TensorVectorEnv, policy: Callable[..., tuple], **options: Any) -> None:
        super().__init__(envs, policy, **options)
        envs.to(self.device)
        self._obs = TensorLayout(self._stepper.observations, self.num_envs, self.device)
        self._actions = TensorLayout(self._stepper.actions, self.num_envs, self.device)

    def roll(self, steps: int, /, **kwargs: Any) -> Segment:
        if type(self.policy) is not Actor or kwargs:
            return super().roll(steps, **kwargs)
        with torch.no_grad(), contained(self._title):
            start_memory = self._begin()
            taken = self._take_blocks(self.policy, count("steps", steps))
            return self._finish(self._recorded(taken), start_memory)

    def _take_blocks(self, actor: Actor, steps: int) -> Block:
        position = Position(self.envs.state, torch.as_tensor(self._stepper.first), self.memory)
        at_once = max(DRAWN_BYTES // sum(part.nbytes for part in tensors_in(position.state)), 1)
        blocks = []
        for done in range(0, steps, at_once):
            size = min(at_once, steps - done)
            with full_precision(self.device):
                chance = Chance(self.envs.draw(size), actor.noise(size, self.num_envs))
            position, block = (actor.scan or scan)(partial(self._act_and_step, actor.policy), position, chance)
            blocks.append(block)
        self.memory = position.memory
        with full_precision(self.device):
            self._stepper.show(*self.envs.go_to(position.state), position.first)
        return _join(blocks)

    def _act_and_step(self, policy: Policy, position: Position, chance: Chance) -> tuple[Position, Block]:
        state, first, memory = position
        with full_precision(self.device):  # mixed precision is for the policy, not for the physics
            obs, mask = self.envs.observe(state)
        mask = None if mask is None else mask.reshape(self.num_envs, -1).eq(1)
        step = Step(self._obs.flatten(obs), first, torch.ones_like(first), mask)

        # An index outside its space is reported afterwards. Until then it must not reach an embedding.
        seen = step._replace(obs=self._obs.clamp(self._obs.cast(step.obs)))
        action, memory, extras = policy.act(seen, memory, chance.noise)
        action = self._actions.cast(self._actions.reshape(action))
        extras = {name: torch.as_tensor(part).clone() for name, part in leaves(extras or {}).items()}

        with full_precision(self.device):
            state, result = self.envs.transition(state, self._actions.unflatten(action), chance.draws)
        result = result._replace(final_obs=self._obs.flatten(result.final_obs))
        return Position(state, result.terminated | result.truncated, memory), Block(step, action, extras, result)

    def _recorded(self, taken: Block) -> Recorded:
        """Check the steps, and return them as the ordinary roller records them."""
        step = taken.step._replace(obs=self._read(taken.step.obs))
        result = taken.result._replace(final_obs=self._read(taken.result.final_obs))
        self._extras.copy(map_tensors(itemgetter(0), taken.extras))  # only to refuse reserved names
        if not self._is_sound(step, result):
            self._raise_first_fault(step, result)
        self.vector_steps += len(result.reward)
        ended = result.terminated | result.truncated
        infos = {key: result.info[key].float() for key in self.info_keys if key in result.info}
        segment = Segment(
            step=step,
            action=taken.action,
            extras=taken.extras,
            reward=result.reward,
            terminated=result.terminated,
            truncated=result.truncated,
            infos=infos,
            ended_obs={name: part[ended] for name, part in result.final_obs.items()},
            start_memory=None,
            final_step=next_step(self._stepper),
            final_memory=None,
        )
        return Recorded(segment, dict.fromkeys(infos, step.active), self._last_infos(ended, result.info))

    def _read(self, obs: Tensors) -> Tensors:
        """Convert [T, B] observations to their spaces' dtypes, or refuse them."""
        flat = self._stepper.read(self._obs.unflatten(obs), *tensors_in(obs)[0].shape[:2])
        return {name: torch.as_tensor(part) for name, part in flat.items()}

    def _is_sound(self, step: Step, result: Transition) -> bool:
        """Check all steps at once."""
        stepper, layout = self._stepper, self._stepper.observations
        is_cut = result.truncated & ~result.terminated
        shown = {name: result.final_obs[name][is_cut] for name in layout.ranges}
        seen = map_tensors(lambda part: part.flatten(0, 1), step)
        return (
            all(part.isfinite().all() for part in tensors_in((step.obs, result.final_obs, stepper.obs)))
            and not any(layout.find_out_of_range(obs, stepper.arrays.convert) for obs in (seen.obs, shown, stepper.obs))
            and (seen.action_mask is None or not stepper.masks.layout.find_empty_mask(seen.action_mask))
        )

    def _raise_first_fault(self, step: Step, result: Transition) -> None:
        stepper, steps = self._stepper, len(result.reward)
        for t in range(steps):
            before = self.vector_steps + t
            check_mask(stepper, None if step.action_mask is None else step.action_mask[t], before)
            after = stepper.obs if t + 1 == steps else map_tensors(itemgetter(t + 1), step.obs)
            check_observation(stepper, after, before + 1)
            envs = (result.terminated[t] | result.truncated[t]).nonzero()[:, 0]
            ending = Ending(envs.tolist(), envs, map_tensors(itemgetter((t, envs)), result.final_obs), [])
            check_last_observations(stepper, ending, result.terminated[t], before + 1)

    def _last_infos(self, ended: Tensor, info: Tensors) -> list[Info]:
        """Read the T steps of B envs as one batch of T * B."""
        columns = {}
        for key, part in info.items():
            values = part.numpy(force=True)
            is_for_all_envs = values.ndim == 1
            columns[key] = values.repeat(self.num_envs) if is_for_all_envs else np.concatenate(values)
        return infos_of(columns, np.flatnonzero(ended.numpy(force=True)), ended.numel())


class TensorLayout:
    """A `Layout`'s conversions for batches of tensors, without NumPy, so that they can be compiled."""

    def __init__(self, layout: Layout, size: int, device: torch.device) -> None:
        self._layout, self._device = layout, device
        self._shapes = {name: (size, *shape_of(leaf)) for name, leaf in layout.leaves.items()}
        self._dtypes = {name: getattr(torch, dtype.name) for name, dtype in layout.dtypes.items()}
        self._bounds = {
            name: [torch.tensor(bound, dtype=self._dtypes[name], device=device) for bound in (low, end - 1)]
            for name, (low, end) in layout.ranges.items()
        }

    def flatten(self, value: Any) -> Tensors:
        return self.reshape(self._layout.entries(value))

    def reshape(self, flat: Mapping[str, Tensor] | Tensor) -> Tensors:
        by_path = flat if isinstance(flat, Mapping) else {self._layout.root: flat}
        parts = {name: torch.as_tensor(by_path[name], device=self._device) for name in self._shapes}
        for name, shape in self._shapes.items():
            if parts[name].numel() != math.prod(shape):
                raise BadInput(f"{name!r} must have the shape {shape}, but has {tuple(parts[name].shape)}.")
        return {name: parts[name].reshape(shape) for name, shape in self._shapes.items()}

    def cast(self, flat: Tensors) -> Tensors:
        return {name: flat[name].to(dtype) for name, dtype in self._dtypes.items()}

    def unflatten(self, flat: Tensors) -> Any:
        return self._layout.unflatten(flat, lambda part, dtype: part)

    def clamp(self, flat: Tensors) -> Tensors:
        """Bring Discrete and MultiDiscrete entries into their spaces."""
        return flat | {name: flat[name].clamp(*bounds) for name, bounds in self._bounds.items()}


def scan(take_step: TakeStep, position: Position, chance: Chance) -> tuple[Position, Block]:
    """Take a step with each row of `chance`, and return the last position and all records."""
    blocks = []
    for time in range(len(tensors_in(chance)[0])):
        position, block = take_step(position, index_tensors(chance, time))
        blocks.append(index_tensors(block, None))
    return position, _join(blocks)


def _join(blocks: list[Block]) -> Block:
    first = blocks[0]
    for block in blocks:
        if sorted(block.extras) != sorted(first.extras):
            raise BadInput(f"The policy's extras changed between steps, from {[*first.extras]} to {[*block.extras]}.")
        if sorted(block.result.info) != sorted(first.result.info):
            raise BadInput("data.env: a TensorEnv's step must give the same infos at every step.")
    return concat(blocks)
