"""Stepping vectorised envs with any policy. Needs no Lightning."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from lit_ppo.batch import Segment, Step, Tensors, map_tensors
from lit_ppo.data.checks import check_finite, check_last_observations, check_mask, check_observation
from lit_ppo.data.episodes import Episodes
from lit_ppo.data.extras import ExtrasRecorder, stack
from lit_ppo.envs.vector import Envs
from lit_ppo.errors import BadInput, count
from lit_ppo.spaces import Arrays, shape_of

Policy = Callable[..., tuple[Any, Any, Any]]


class Roller:
    """Steps a Gymnasium vector env, in any reset mode, and keeps memory and unfinished episodes between calls.

    Args:
        envs: The vector env. It is reset before the first step, and is the caller's to close.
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
        episodes: The count and the records of finished episodes.
    """

    def __init__(
        self,
        envs: VectorEnv,
        policy: Policy,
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
        self.episodes = Episodes(envs.num_envs, count("window", window, low=0), per_env, keep)
        self._envs = Envs(envs)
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
        envs, start_memory = self._envs, deepcopy(self.memory)
        shape = (count("steps", steps), envs.size)
        obs = {name: np.empty(shape + part.shape[1:], part.dtype) for name, part in envs.obs.items()}
        dtypes = envs.actions.dtypes
        actions = {name: np.empty(shape + shape_of(leaf), dtypes[name]) for name, leaf in envs.actions.leaves.items()}
        first, active, terminated, truncated = np.empty((4, *shape), bool)
        reward, cost = np.empty((2, *shape), np.float32)
        ended_obs = [{name: part[:0] for name, part in envs.obs.items()}]
        masks, extras = None, []

        for t in range(shape[0]):
            for name, part in envs.obs.items():
                obs[name][t] = part
            first[t], active[t] = envs.first, envs.active
            if envs.mask is not None:
                check_mask(envs.masks.layout, envs.mask, self.vector_steps)
                masks = np.ones(shape + envs.mask.shape[1:], bool) if masks is None else masks
                masks[t] = envs.mask
            step = self._step({name: part[t] for name, part in obs.items()}, first[t], active[t], envs.mask)
            action, self.memory, extra = self.policy(step, self.memory, **kwargs)
            extras.append(self._extras.flatten(extra))
            action = self._to_arrays(action)
            for name, part in action.items():
                actions[name][t] = part

            outcome = envs.step(action)
            self.vector_steps += 1
            self.env_steps += int(np.count_nonzero(active[t]))
            reward[t], cost[t] = outcome.reward, outcome.cost
            terminated[t], truncated[t] = outcome.terminated, outcome.truncated
            check_finite("reward", {"": reward[t]}, self.vector_steps)
            check_finite("cost", {"": cost[t]}, self.vector_steps)
            check_observation(envs, self.vector_steps)
            if outcome.ended_obs:
                check_last_observations(envs, outcome, self.vector_steps)
                ended_obs.append(outcome.ended_obs)
            self.episodes.add_step(outcome, active[t], self.vector_steps)

        return Segment(
            step=self._step(obs, first, active, masks),
            action=self._tensors(actions),
            **self._tensors({"reward": reward, "cost": cost, "terminated": terminated, "truncated": truncated}),
            extras=stack(extras),
            ended_obs=self._tensors({name: np.concatenate([part[name] for part in ended_obs]) for name in obs}),
            start_memory=start_memory,
            final_step=self._step(*deepcopy((envs.obs, envs.first, envs.active, envs.mask))),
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

    def _tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "mps" and tensor.dtype == torch.float64:
            tensor = tensor.float()  # Apple's GPUs have no float64
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    def _tensors(self, arrays: Arrays) -> Tensors:
        return {name: self._tensor(array) for name, array in arrays.items()}

    def _step(self, obs: Arrays, first: np.ndarray, active: np.ndarray, mask: np.ndarray | None) -> Step:
        legal = None if mask is None else self._tensor(mask)
        return Step(self._tensors(obs), self._tensor(first), self._tensor(active), legal)

    def _to_arrays(self, action: Any) -> Arrays:
        parts = action if isinstance(action, dict) else {"action": action}
        arrays = {}
        for name, leaf in self._envs.actions.leaves.items():
            part = parts.get(name)
            arrays[name] = part.numpy(force=True) if isinstance(part, Tensor) else np.asarray(part)
            if arrays[name].shape != (expected := (self._envs.size, *shape_of(leaf))):
                got = "none" if part is None else arrays[name].shape
                raise BadInput(f"The policy must return {name!r} of shape {expected}, but gave {got}.")
        return arrays
