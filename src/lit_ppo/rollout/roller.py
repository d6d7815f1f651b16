"""Stepping vectorised envs with any policy. Needs no Lightning."""

import time
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.envs.adapter import name_of
from lit_ppo.envs.arrays import Array, NumPyArrays, TorchArrays, library_of
from lit_ppo.envs.infos import ALWAYS, check_info_keys
from lit_ppo.envs.spaces.layout import Arrays, Layout, shape_of
from lit_ppo.envs.vector import Ending, Envs, pack_options
from lit_ppo.networks.layers import full_precision
from lit_ppo.rollout.checks import check_last_observations, check_mask, check_observation, check_rewards_finite
from lit_ppo.rollout.episodes import Episodes
from lit_ppo.rollout.extras import ExtrasRecorder, stack
from lit_ppo.support.errors import BadInput, TrainingError, count
from lit_ppo.support.imports import contained, describe_exit
from lit_ppo.support.packing import unpack
from lit_ppo.support.trees import as_tensors, map_tensors, unstack
from lit_ppo.types import Segment, Step


class Roller:
    """Steps a Gymnasium vector env, in any reset mode, and keeps memory and unfinished episodes between calls.

    Args:
        envs: The vector env. It is reset before the first step, and the caller must close it. If it returns tensors,
            they stay tensors, and it gets its actions as tensors on its own device.
        policy: `(step, memory, **kwargs) -> (action, memory, extras)`, called without gradients. The action goes to
            the envs as it is: a [B, ...] tensor or array, or a dict of them by path. The policy clears its own memory
            where `step.first` is true. Extras are None, or a dict, nested or not, of values to record at each step.
        seed: For the first reset; env i gets `seed + i`.
        memory: The policy's initial memory.
        device: Where steps and segments are put.
        window: How many episodes `episodes.recent` holds.
        per_env: Also record each env's episodes in `episodes.per_env`.
        keep: Also record every episode in `episodes.kept`, until that is cleared.
        info_keys: Entries of `info` to record, as in `data.info_keys`.

    Attributes:
        vector_steps: Calls of the vector env's `step`.
        env_steps: Transitions, summed over the envs. A step that only resets an env does not count.
        env_seconds: Time spent stepping and resetting the envs. It is not saved.
        reset_options: The `options` that the envs get at each reset from now on. They are saved.
        episodes: The count and the records of finished episodes.
        logs: What a simulator logged by itself during the last `roll`.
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
        info_keys: Any = (),
    ) -> None:
        self.policy = policy
        self.memory = memory
        self.device = torch.device(device)
        self.vector_steps = 0
        self.env_steps = 0
        self.env_seconds = 0.0
        asked_keys = check_info_keys(info_keys)
        self.envs, self.num_envs, self.info_keys = envs, envs.num_envs, asked_keys | ALWAYS
        self.episodes = Episodes(envs.num_envs, count("window", window, low=0), per_env, keep, self.info_keys)
        self.reset_options: dict[str, Any] = {}
        self._envs = Envs(envs, asked_keys)
        self.logs = self._envs.logs
        self._title = f"data.env ({name_of(envs)})"
        self._action_shapes = {
            name: (envs.num_envs, *shape_of(leaf)) for name, leaf in self._envs.actions.leaves.items()
        }
        self._extras = ExtrasRecorder()
        self._seed = seed
        self._started = False

    @property
    def autoreset_mode(self) -> AutoresetMode:
        return self._envs.mode

    @property
    def has_lacked_a_mask(self) -> bool:
        """Whether an env has given no action mask at some step."""
        return self._envs.masks.was_left_out

    def reset(self, seed: int | None = None) -> None:
        """Start new episodes, dropping the unfinished ones. Counters and records stay."""
        self._envs.reset_options = self.reset_options
        with contained(self._title), torch.no_grad(), full_precision(self.device):
            self._envs.reset(seed)
        self.episodes.restart()
        self.episodes.leave_out(self._envs.under_way)
        self._started = True
        check_observation(self._envs, self.vector_steps, self._envs.obs)

    def step(self, **kwargs: Any) -> Segment:
        """Take one step in each env."""
        return self.roll(1, **kwargs)

    @torch.no_grad()
    @contained("The policy")  # entered once for all steps; it also covers the env's warning filters
    def roll(self, steps: int, /, **kwargs: Any) -> Segment:
        """Take `steps` steps in each env. Keyword arguments go to the policy."""
        if not self._started:
            self.reset(self._seed)
        envs, start_memory, before = self._envs, deepcopy(self.memory), self.vector_steps
        shape, arrays = (count("steps", steps), envs.size), envs.arrays
        envs.set_reset_options(self.reset_options)
        obs, actions = (_blank(layout, shape, arrays) for layout in (envs.observations, envs.actions))
        first, active, terminated, truncated = arrays.empty((4, *shape), bool)
        reward, infos = arrays.empty(shape, arrays.real), {}
        masks, unseen_end, extras, endings = None, None, [], {}
        self.logs.clear()
        # On the CPU these tensors share the arrays' memory, so a step needs no conversion.
        views = unstack(map_tensors(torch.as_tensor, Step(obs, first, active), np.ndarray))
        must_move = torch.as_tensor(first).device != self.device

        for t, step in enumerate(views):
            for name, part in envs.obs.items():
                obs[name][t] = part
            first[t], active[t] = envs.first, envs.active
            if envs.mask is not None:
                check_mask(envs.masks.layout, envs.mask, self.vector_steps)
                masks = arrays.full(shape + envs.mask.shape[1:], True, bool) if masks is None else masks
                masks[t] = envs.mask
                step = step._replace(action_mask=torch.as_tensor(masks[t]))
            step = as_tensors(step, self.device) if must_move else step
            action, self.memory, extra = self.policy(step, self.memory, **kwargs)
            extras.append(self._extras.flatten(extra))
            action = self._for_envs(action)
            for name, part in action.items():
                actions[name][t] = part

            started = time.perf_counter()
            try:
                with full_precision(self.device):  # mixed precision is for the policy, not for a simulator's physics
                    reward[t], terminated[t], truncated[t], given, ending = envs.step(action)
            except SystemExit as stop:
                raise TrainingError(describe_exit(self._title, stop)) from None
            self.env_seconds += time.perf_counter() - started
            self.vector_steps += 1
            check_observation(envs, self.vector_steps, envs.obs)
            for key, values in given.items():
                if key not in infos:
                    infos[key] = arrays.full((shape[0], 2, envs.size), 0, arrays.real)
                infos[key][t, 0], infos[key][t, 1] = values
            if ending is not None:
                is_shown = bool(ending.obs)
                for name in obs.keys() - ending.obs.keys():  # the previous observation fills its place
                    ending.obs[name] = obs[name][t, ending.index]
                    unseen_end = arrays.full(shape, False, bool) if unseen_end is None else unseen_end
                    unseen_end[t] = truncated[t] & ~terminated[t]
                if is_shown:
                    check_last_observations(envs, ending, terminated[t], self.vector_steps)
                endings[t] = ending

        rewards = torch.as_tensor(reward).float()
        numbers = {key: torch.as_tensor(part)[:, 0].float() for key, part in infos.items()}
        check_rewards_finite(numbers | {"reward": rewards}, before + 1)
        self._count(reward, active, infos, endings, before)
        numbers = {key: numbers.get(key, torch.zeros_like(rewards)) for key in self.info_keys}
        seen: Any = (Step(obs, first, active, masks), actions, rewards, terminated, truncated, numbers)
        return Segment(  # type: ignore[misc]
            *as_tensors(seen, self.device),
            extras=stack(extras),
            ended_obs=as_tensors(_last_observations(obs, endings), self.device),
            start_memory=start_memory,
            final_step=as_tensors(deepcopy(Step(envs.obs, envs.first, envs.active, envs.mask)), self.device),
            final_memory=deepcopy(self.memory),
            unseen_end=as_tensors(unseen_end, self.device),
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain data, provided that the memory is made of tensors."""
        return {
            "envs": self._envs.snapshot() if self._started else None,
            "first": self._envs.first.tolist(),
            "memory": map_tensors(lambda tensor: tensor.to("cpu", copy=True), self.memory),
            "vector_steps": self.vector_steps,
            "env_steps": self.env_steps,
            "reset_options": pack_options(self.reset_options),
            "episodes": self.episodes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume in mid-episode. Raise `CannotRestore` if the envs cannot be replayed to the saved state."""
        self._started, self.reset_options = False, unpack(state["reset_options"])
        self._envs.reset_options = self.reset_options
        self._envs.restore(state["envs"])
        self._started = True
        self._envs.first = self._envs.arrays.convert(np.array(state["first"]), bool)
        self.memory = map_tensors(lambda tensor: tensor.to(self.device, copy=True), state["memory"])
        self.vector_steps, self.env_steps = state["vector_steps"], state["env_steps"]
        self.episodes.load_state_dict(state["episodes"])

    def _count(self, reward: Array, active: Array, infos: dict, endings: dict[int, Ending], before: int) -> None:
        """Add the segment to the episode statistics, with one copy from the device to the host."""
        steps = torch.stack([torch.as_tensor(part) for part in (reward, active)], dim=1)
        on_host: Any = map_tensors(lambda part: part.numpy(force=True), (steps, infos))  # type: ignore[arg-type,return-value]
        self.episodes.add(*on_host, endings, before)  # type: ignore[call-arg]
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
    """Return the final observations as [K, ...]. `obs` supplies the shapes and dtypes, since K may be 0."""
    each = [ending.obs for ending in endings.values()]
    return {
        name: library_of(part).concatenate([part[0, :0], *(own[name] for own in each)]) for name, part in obs.items()
    }
