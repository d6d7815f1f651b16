"""Stepping a `TensorEnv` several steps at a time, in a function that has no host sync and so can be compiled."""

import operator
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ppo.envs.infos import infos_of
from lit_ppo.envs.spaces.tensor_layout import TensorLayout
from lit_ppo.envs.tensor_envs import State, TensorEnvs, Transition
from lit_ppo.envs.vector import Ending
from lit_ppo.networks.layers import full_precision
from lit_ppo.rollout.actor import Actor
from lit_ppo.rollout.checks import check_last_observations, check_mask, check_observation, check_rewards_finite
from lit_ppo.rollout.roller import Roller
from lit_ppo.support.errors import BadInput, count
from lit_ppo.support.imports import contained
from lit_ppo.support.trees import as_tensors, concat, leaves, map_tensors, tensors_in
from lit_ppo.types import Segment, Step, Tensors

BLOCK = 8  # steps in one call; they are unrolled, so more would take longer to compile


class Steps(NamedTuple):
    """The records of some steps, [steps, B, ...]. The observations are in the dtypes that the env gave."""

    step: Step
    action: Tensors
    extras: Tensors
    result: Transition


class TensorRoller(Roller):
    """Gives the segments that a `Roller` would, but checks and counts the steps only once all are taken.

    Only a plain `Actor` takes this path. Any other policy, such as a rollout source's wrapper around one, is stepped
    one step at a time, as in `Roller`.
    """

    envs: TensorEnvs
    call: Callable[..., Any] = operator.call  # `model.compile` replaces it with a compiled call

    def __init__(self, envs: TensorEnvs, policy: Callable, **options: Any) -> None:
        super().__init__(envs, policy, **options)
        envs.to(self.device)
        self._obs = TensorLayout(self._envs.observations, self.num_envs, self.device)
        self._actions = TensorLayout(self._envs.actions, self.num_envs, self.device)

    def roll(self, steps: int, /, **kwargs: Any) -> Segment:
        if type(self.policy) is not Actor or kwargs:
            return super().roll(steps, **kwargs)
        with torch.no_grad(), contained(self._title):
            return self._roll(self.policy, count("steps", steps))

    def _roll(self, actor: Actor, steps: int) -> Segment:
        self._envs.set_reset_options(self.reset_options)
        if not self._started:
            self.reset(self._seed)
        envs, start_memory, blocks = self.envs, deepcopy(self.memory), []
        first = self._envs.first
        for size in [BLOCK] * (steps // BLOCK) + [1] * (steps % BLOCK):
            noise = [actor.next_noise(self.num_envs) for _ in range(size)]
            with full_precision(self.device):
                draws = envs.draw(size)
            envs.state, first, self.memory, block = self.call(
                self._take_steps, actor, envs.state, first, self.memory, draws, noise
            )
            blocks.append(block)
        step, action, extras, result = _join(blocks)
        step = step._replace(obs=self._envs.read(self._obs.unflatten(step.obs), steps, self.num_envs))
        result = result._replace(final_obs=self._envs.read(self._obs.unflatten(result.final_obs), steps, self.num_envs))
        self._extras.flatten({name: part[0] for name, part in extras.items()})  # only to refuse reserved names
        with full_precision(self.device):
            self._envs.show(*envs.present(), first)
        ended = result.terminated | result.truncated
        ended_obs = {name: part[ended] for name, part in result.final_obs.items()}
        infos = {key: result.info[key].float() for key in self.info_keys if key in result.info}
        self._check(step, result)
        check_rewards_finite(infos | {"reward": result.reward}, self.vector_steps + 1)
        given = {key: torch.stack([part, torch.ones_like(part)], dim=1) for key, part in infos.items()}
        self._count(result.reward, step.active, given, self._endings(ended, result.info), self.vector_steps)
        self.vector_steps += steps
        infos = {key: infos.get(key, torch.zeros_like(result.reward)) for key in self.info_keys}
        final_step = as_tensors(deepcopy(Step(self._envs.obs, first, self._envs.active, self._envs.mask)), self.device)
        columns: Any = step, action, *result[:3], infos, extras, ended_obs
        return Segment(*columns, start_memory, final_step, deepcopy(self.memory))  # type: ignore[call-arg]

    def _take_steps(self, actor: Actor, state: State, first: Tensor, memory: Any, draws: Any, noise: list) -> tuple:
        """Act and step once for each entry of `noise`. Return the new state, `first`, the memory and the records."""
        envs, records = self.envs, []
        for t, own_noise in enumerate(noise):
            with full_precision(self.device):  # mixed precision is for the policy, not for the physics
                obs, mask = envs.observe(state)
            mask = None if mask is None else mask.reshape(self.num_envs, -1).eq(1)
            step = Step(self._obs.flatten(obs), first, torch.ones_like(first), mask)
            # An index outside its space is reported afterwards. Until then it must not reach an embedding.
            seen = step._replace(obs=self._obs.clamp(self._obs.cast(step.obs)))
            action, memory, extras = actor.act(seen, memory, own_noise)
            extras = {name: torch.as_tensor(part).clone() for name, part in leaves(extras or {}).items()}
            action = self._actions.cast(
                self._actions.reshape(action if isinstance(action, dict) else {"action": action})
            )
            start, env_noise = map_tensors(lambda part: part[t], draws)  # noqa: B023 (called at once)
            with full_precision(self.device):
                state, result = envs.transition(state, self._actions.unflatten(action), start, env_noise)
            record = Steps(step, action, extras, result._replace(final_obs=self._obs.flatten(result.final_obs)))
            records.append(map_tensors(lambda part: part[None], record))
            first = result.terminated | result.truncated
        return state, first, memory, _join(records)

    def _check(self, step: Any, result: Transition) -> None:
        """Check all steps at once. If that finds a fault, go through them in order to report the first."""
        layout, masks, convert = self._envs.observations, self._envs.masks.layout, self._envs.arrays.convert
        ended, is_cut = result.terminated | result.truncated, result.truncated & ~result.terminated
        shown = {name: part[is_cut] for name, part in result.final_obs.items() if layout.has_ranges}
        seen = map_tensors(lambda part: part.flatten(0, 1), step)
        is_sound = (
            all(part.isfinite().all() for part in tensors_in((step.obs, result.final_obs, self._envs.obs)))
            and not any(layout.find_out_of_range(obs, convert) for obs in (seen.obs, shown, self._envs.obs))
            and (seen.action_mask is None or not masks.find_empty_mask(seen.action_mask))
        )
        for t, is_over in enumerate(() if is_sound else ended):
            at, envs = self.vector_steps + t, is_over.nonzero()[:, 0]
            if step.action_mask is not None:
                check_mask(masks, step.action_mask[t], at)
            after = self._envs.obs if t + 1 == len(ended) else {name: part[t + 1] for name, part in step.obs.items()}
            check_observation(self._envs, at + 1, after)
            last = {name: part[t, envs] for name, part in result.final_obs.items()}
            check_last_observations(self._envs, Ending(envs.tolist(), envs, last, []), result.terminated[t], at + 1)

    def _endings(self, ended: Tensor, info: Tensors) -> dict[int, Ending]:
        is_over, endings = ended.numpy(force=True), {}
        on_host = {key: part.numpy(force=True) for key, part in info.items()}
        for t in np.flatnonzero(is_over.any(1)).tolist():
            (envs,) = is_over[t].nonzero()
            infos = infos_of({key: part[t] for key, part in on_host.items()}, envs, self.num_envs)
            endings[t] = Ending(envs.tolist(), envs, {}, infos)
        return endings


def _join(parts: list[Steps]) -> Steps:
    for part in parts:
        if sorted(part.extras) != sorted(parts[0].extras):
            raise BadInput(f"The policy's extras changed between steps, from {[*parts[0].extras]} to {[*part.extras]}.")
        if sorted(part.result.info) != sorted(parts[0].result.info):
            raise BadInput("data.env: a TensorEnv's step must give the same infos at every step.")
    return concat(parts)
