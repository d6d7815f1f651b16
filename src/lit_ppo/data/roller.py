"""Stepping vectorised envs with any policy. Needs no Lightning."""

import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from lit_ppo.batch import Segment, Step, as_tensors, map_tensors
from lit_ppo.data.checks import check_earnings, check_last_observations, check_mask, check_observation
from lit_ppo.data.episodes import Episodes
from lit_ppo.data.extras import ExtrasRecorder, stack
from lit_ppo.envs.arrays import Array, NumPyArrays, TorchArrays, library_of
from lit_ppo.envs.vector import Ending, Envs
from lit_ppo.errors import BadInput, count
from lit_ppo.spaces import Arrays, Layout, shape_of


class Roller:
    """Steps a Gymnasium vector env, in any reset mode, and keeps memory and unfinished episodes between calls.

    Args:
        envs: The vector env. It is reset before the first step, and is the caller's to close. If it gives tensors,
            they stay tensors, and it is given its actions as tensors on its own device.
        policy: `(step, memory, **kwargs) -> (action, memory, extras)`, called without gradients. The action goes to
            the envs as it is: a [B, ...] tensor or array, or a dict of them by path. The policy clears its own memory
            where `step.first` is true. Extras are None, or a dict, nested or not, of values to record at each step.
        seed: For the first reset; env i gets `seed + i`.
        memory: The policy's first memory.
        device: Where steps and segments are put.
        window: How many episodes `episodes.recent` holds.
        per_env: Also record each env's episodes in `episodes.per_env`.
        keep: Also record every episode in `episodes.kept`, until that is cleared.

    Attributes:
        vector_steps: Calls of the vector env's `step`.
        env_steps: Real transitions, summed over the envs.
        env_seconds: Time spent stepping and resetting the envs. It is not saved.
        episodes: The count and the records of finished episodes.
    """

    def __init__(
        self,
        envs: VectorEnv,
        policy: Callable[..., tuple[Any, Any, Any]],
        *,
        seed: int | None = None,
        memory: Any = None,
        device: torch.device | str = "cpu",
        window: int = 100,
        per_env: bool = False,
        keep: bool = False,
    ) -> None:
        self.policy = policy
        self.memory = memory
        self.device = torch.device(device)
        self.vector_steps = 0
        self.env_steps = 0
        self.env_seconds = 0.0
        self.episodes = Episodes(envs.num_envs, count("window", window, low=0), per_env, keep)
        self._envs = Envs(envs)
        self._action_shapes = {
            name: (envs.num_envs, *shape_of(leaf)) for name, leaf in self._envs.actions.leaves.items()
        }
        self._extras = ExtrasRecorder()
        self._seed = seed
        self._started = False

    def reset(self, seed: int | None = None) -> None:
        """Start new episodes, dropping the unfinished ones. Counters and records stay."""
        self._envs.reset(seed)
        self.episodes.running[:] = 0
        self._started = True
        check_observation(self._envs, self.vector_steps)

    def step(self, **kwargs: Any) -> Segment:
        """A segment of one step."""
        return self.roll(1, **kwargs)

    @torch.no_grad()
    def roll(self, steps: int, /, **kwargs: Any) -> Segment:
        """Take `steps` steps in each env. Keyword arguments go to the policy."""
        if not self._started:
            self.reset(self._seed)
        envs, start_memory, before = self._envs, deepcopy(self.memory), self.vector_steps
        shape, arrays = (count("steps", steps), envs.size), envs.arrays
        obs, actions = (_blank(layout, shape, arrays) for layout in (envs.observations, envs.actions))
        first, active, terminated, truncated = arrays.empty((4, *shape), bool)
        reward, cost = arrays.empty((2, *shape), arrays.real)
        masks, extras, endings = None, [], {}
        takes_arrays = getattr(self.policy, "takes_arrays", False)

        for t in range(shape[0]):
            for name, part in envs.obs.items():
                obs[name][t] = part
            first[t], active[t] = envs.first, envs.active
            if envs.mask is not None:
                check_mask(envs.masks.layout, envs.mask, self.vector_steps)
                masks = arrays.full(shape + envs.mask.shape[1:], True, bool) if masks is None else masks
                masks[t] = envs.mask
            step = Step({name: part[t] for name, part in obs.items()}, first[t], active[t], envs.mask)
            step = step if takes_arrays else as_tensors(step, self.device)
            action, self.memory, extra = self.policy(step, self.memory, **kwargs)
            extras.append(self._extras.flatten(extra))
            action = self._for_envs(action)
            for name, part in action.items():
                actions[name][t] = part

            started = time.perf_counter()
            reward[t], cost[t], terminated[t], truncated[t], ending = envs.step(action)
            self.env_seconds += time.perf_counter() - started
            self.vector_steps += 1
            check_observation(envs, self.vector_steps)
            if ending is not None:
                check_last_observations(envs, ending, terminated[t], self.vector_steps)
                endings[t] = ending

        earned = [torch.as_tensor(part).float() for part in (reward, cost)]
        check_earnings(earned[0], earned[1], before + 1)
        self._count(reward, active, cost, endings, before)
        seen: Any = (Step(obs, first, active, masks), actions, *earned, terminated, truncated)
        return Segment(  # type: ignore[misc]
            *as_tensors(seen, self.device),
            extras=stack(extras),
            ended_obs=as_tensors(_last_observations(obs, endings), self.device),
            start_memory=start_memory,
            final_step=as_tensors(deepcopy(Step(envs.obs, envs.first, envs.active, envs.mask)), self.device),
            final_memory=deepcopy(self.memory),
        )

    def state_dict(self) -> dict[str, Any]:
        """Plain data, provided that the memory is made of tensors."""
        return {
            "envs": self._envs.snapshot() if self._started else None,
            "first": self._envs.first.tolist(),
            "memory": map_tensors(lambda tensor: tensor.to("cpu", copy=True), self.memory),
            "vector_steps": self.vector_steps,
            "env_steps": self.env_steps,
            "episodes": self.episodes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on in mid-episode. Raises `CannotRestore`, having loaded nothing, unless the envs can be replayed."""
        self._started = False
        self._envs.restore(state["envs"])
        self._started = True
        self._envs.first = np.array(state["first"])
        self.memory = map_tensors(lambda tensor: tensor.to(self.device, copy=True), state["memory"])
        self.vector_steps, self.env_steps = state["vector_steps"], state["env_steps"]
        self.episodes.load_state_dict(state["episodes"])

    def _count(self, reward: Array, active: Array, cost: Array, endings: dict[int, Ending], before: int) -> None:
        """On the host, from one copy for the whole segment."""
        steps = torch.stack([torch.as_tensor(part) for part in (reward, active, cost)], dim=1)
        self.episodes.add(steps.numpy(force=True), endings, before)
        self.env_steps += int(active.sum())

    def _for_envs(self, action: Any) -> Arrays:
        parts = action if isinstance(action, dict) else {"action": action}
        arrays = {}
        for name, expected in self._action_shapes.items():
            if (part := parts.get(name)) is not None:
                arrays[name] = self._envs.arrays.take(part)
            if part is None or arrays[name].shape != expected:
                got = "none" if part is None else tuple(arrays[name].shape)
                raise BadInput(f"The policy must return {name!r} of shape {expected}, but gave {got}.")
        return arrays


def _blank(layout: Layout, shape: tuple[int, ...], arrays: NumPyArrays | TorchArrays) -> dict[str, Array]:
    return {name: arrays.empty(shape + shape_of(leaf), layout.dtypes[name]) for name, leaf in layout.leaves.items()}


def _last_observations(obs: dict[str, Array], endings: dict[int, Ending]) -> dict[str, Array]:
    """[K, ...]. The segment's own `obs` give the shapes and dtypes, since K may be 0."""
    return {
        name: library_of(part).concatenate([part[0, :0], *(ending.obs[name] for ending in endings.values())])
        for name, part in obs.items()
    }
