"""Stepping vectorised envs with any policy. Needs no Lightning."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from lit_ppo.envs.arrays import Array, Flat
from lit_ppo.envs.infos import DEFAULT_INFO_KEYS, Options, check_info_keys
from lit_ppo.envs.inspection import abilities_of, name_of
from lit_ppo.envs.restore import pack_options
from lit_ppo.envs.spaces.layout import Layout, shape_of, width_of
from lit_ppo.envs.stepper import Outcome, Stepper
from lit_ppo.networks.layers import full_precision
from lit_ppo.networks.policy import Policy
from lit_ppo.rollout.episodes import Episodes
from lit_ppo.rollout.recording import (
    Extras,
    Recorded,
    Recording,
    check_last_observations,
    check_mask,
    check_observation,
    check_rewards_finite,
)
from lit_ppo.support.errors import BadInput, TrainingError, count
from lit_ppo.support.imports import contained, describe_exit
from lit_ppo.support.packing import unpack
from lit_ppo.support.trees import as_tensors, concat, map_tensors
from lit_ppo.types import Segment, Step, Tensors

FIRST_ROOM = 64  # the steps that a recording of whole episodes has room for before it grows
NOISE_NUMBERS = 2**22  # roughly the largest number of random numbers to draw at once

Acted = tuple[Tensors, Tensor | None, dict]  # the action, the next memory and the extras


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
        env_steps: Transitions, summed over the envs. An inactive step does not count.
        env_seconds: Time spent stepping and resetting the envs. It is not saved.
        reset_options: The `options` that the envs get at each reset from now on. They are saved.
        episodes: The count and the records of finished episodes.
        logs: What a simulator logged by itself during the last `roll`.
    """

    def __init__(
        self,
        envs: VectorEnv,
        policy: Callable[..., tuple[Any, Any, Mapping | None]],
        *,
        seed: int | None = None,
        memory: Any = None,
        device: torch.device | str = "cpu",
        window: int = 100,
        per_env: bool = False,
        keep: bool = False,
        info_keys: Iterable[str] | None = (),
    ) -> None:
        asked_keys = check_info_keys(info_keys)
        self.envs, self.policy, self.memory = envs, policy, memory
        self.device = torch.device(device)
        self.num_envs = envs.num_envs
        self.info_keys = asked_keys | DEFAULT_INFO_KEYS
        self.vector_steps = self.env_steps = 0
        self.env_seconds = 0.0
        self.reset_options: Options = {}
        self.episodes = Episodes(envs.num_envs, count("window", window, low=0), per_env, keep, self.info_keys)
        self._stepper = Stepper(envs, asked_keys)
        self.logs = self._stepper.logs
        self._title = f"data.env ({name_of(envs)})"
        self._action_shapes = {
            name: (envs.num_envs, *shape_of(leaf)) for name, leaf in self._stepper.actions.leaves.items()
        }
        self._extras = Extras()
        self._seed = seed
        self._started = False

    @torch.no_grad()
    @contained("The policy")  # entered once for all steps; it also covers the env's warning filters
    def roll(self, steps: int, /, **kwargs: Any) -> Segment:
        """Take `steps` steps in each env. Keyword arguments go to the policy."""
        steps = count("steps", steps)
        start_memory = self._begin()
        recording = Recording(self._stepper, steps)
        for _ in range(steps):
            self._take_step(recording, kwargs)
        return self._finish(recording.result(), start_memory)

    def _take_step(self, recording: Recording, kwargs: Mapping[str, Any], playing: Array | None = None) -> Outcome:
        """Show the policy what the envs show, and give them its action. If given, only the `playing` envs count."""
        stepper = self._stepper
        if stepper.mask is not None:
            check_mask(stepper, stepper.mask, self.vector_steps)
        step = recording.add_step(playing)
        if step.first.device != self.device:
            step = as_tensors(step, self.device)

        action, self.memory, extras = self.policy(step, self.memory, **kwargs)
        action = self._for_envs(action)
        recording.add_action(action, self._extras.copy(extras))

        outcome = self._step_envs(action)
        if playing is not None:
            outcome = outcome.of(playing)
        check_observation(stepper, stepper.obs, self.vector_steps)
        if outcome.ending is not None:
            check_last_observations(stepper, outcome.ending, outcome.terminated, self.vector_steps)
        recording.add_outcome(outcome)
        return outcome

    def step(self, **kwargs: Any) -> Segment:
        """Take one step in each env."""
        return self.roll(1, **kwargs)

    @torch.no_grad()
    @contained("The policy")
    def roll_episodes(self, seeds: Sequence[int] | int | None = None, /, **kwargs: Any) -> Segment:
        """Reset the envs as `reset` does, and play one episode in each. Keyword arguments go to the policy.

        The segment is as long as the longest episode, and the others are padded with inactive steps.
        """
        self.reset(seeds)
        stepper = self._stepper
        if stepper.under_way:
            raise BadInput("roll_episodes needs envs that can start new episodes, but data.env has no reset.")
        start_memory = self._begin()
        recording = Recording(stepper, FIRST_ROOM)
        self._started = False  # if this is interrupted, the envs that wait need a reset
        playing = stepper.arrays.full((self.num_envs,), True, bool)
        while playing.any():
            recording.make_room(playing)
            outcome = self._take_step(recording, kwargs, playing)
            if outcome.ending is not None:
                playing = playing & ~(outcome.terminated | outcome.truncated)
                stepper.let_wait(~playing)
        with full_precision(self.device):
            stepper.stop_waiting()
        check_observation(stepper, stepper.obs, self.vector_steps)
        self._started = True
        segment = self._finish(recording.result(), start_memory)
        self.episodes.leave_out(stepper.under_way)
        return segment

    def reset(self, seed: Sequence[int] | int | None = None) -> None:
        """Start new episodes, from a seed for each env or from `seed + i`. Unfinished ones are dropped."""
        self._stepper.set_reset_options(self.reset_options)
        with contained(self._title), torch.no_grad(), full_precision(self.device):
            self._stepper.reset(self._checked_seeds(seed))
        self.episodes.restart()
        self.episodes.leave_out(self._stepper.under_way)
        self._started = True
        check_observation(self._stepper, self._stepper.obs, self.vector_steps)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        return self._stepper.mode

    @property
    def has_lacked_a_mask(self) -> bool:
        """Whether an env has given no action mask at some step."""
        return self._stepper.masks.was_left_out

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain data, provided that the memory is made of tensors."""
        return {
            "envs": self._stepper.snapshot() if self._started else None,
            "first": self._stepper.first.tolist(),
            "memory": map_tensors(lambda tensor: tensor.to("cpu", copy=True), self.memory),
            "vector_steps": self.vector_steps,
            "env_steps": self.env_steps,
            "reset_options": pack_options(self.reset_options),
            "episodes": self.episodes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume in mid-episode. After a `CannotRestore`, only the options and the finished episodes are loaded."""
        self._started = False
        self.reset_options = unpack(state["reset_options"])
        self.episodes.load_finished(state["episodes"])
        self._stepper.set_reset_options(self.reset_options)
        self._stepper.restore(state["envs"], state["first"])
        self._started = True
        self.memory = map_tensors(lambda tensor: tensor.to(self.device, copy=True), state["memory"])
        self.vector_steps, self.env_steps = state["vector_steps"], state["env_steps"]
        self.episodes.load_unfinished(state["episodes"])

    def _begin(self) -> Any:
        """Get ready for a segment, and return the memory at its start."""
        if not self._started:
            self.reset(self._seed)
        self._stepper.set_reset_options(self.reset_options)
        self.logs.clear()
        self._env_precision = full_precision(self.device)  # mixed precision is for the policy, not for the physics
        return deepcopy(self.memory)

    def _for_envs(self, action: Any) -> Flat:
        """Return a policy's action by path, in the envs' kind of array."""
        parts = action if isinstance(action, dict) else {"action": action}
        flat = {}
        for name, shape in self._action_shapes.items():
            if (part := parts.get(name)) is not None:
                flat[name] = self._stepper.arrays.take(part, self._stepper.actions.dtypes[name])
            if part is None or flat[name].shape != shape:
                given = "none" if part is None else tuple(flat[name].shape)
                raise BadInput(f"The policy must return {name!r} of shape {shape}, but gave {given}.")
        return flat

    def _step_envs(self, action: Flat) -> Outcome:
        started = time.perf_counter()
        try:
            with self._env_precision:
                outcome = self._stepper.step(action)
        except SystemExit as stop:
            raise TrainingError(describe_exit(self._title, stop)) from None
        self.env_seconds += time.perf_counter() - started
        self.vector_steps += 1
        return outcome

    def _finish(self, recorded: Recorded, start_memory: Any) -> Segment:
        """Check and count the steps that were just taken, and return them as a segment."""
        segment = recorded.segment
        before = self.vector_steps - len(segment.reward)
        reward = segment.reward.float()
        given = {key: values.float() for key, values in segment.infos.items()}
        check_rewards_finite(given | {"reward": reward}, before + 1)
        self.episodes.add(recorded, before)
        self.env_steps += int(segment.step.active.sum())

        infos = {key: given.get(key, torch.zeros_like(reward)) for key in self.info_keys}
        segment = as_tensors(segment._replace(reward=reward, infos=infos), self.device)
        return segment._replace(start_memory=start_memory, final_memory=deepcopy(self.memory))

    def _checked_seeds(self, seeds: Sequence[int] | int | None) -> list[int] | int | None:
        """Return one seed as it is, and several as a list of ints."""
        given = seeds.tolist() if isinstance(seeds, np.ndarray | np.integer | torch.Tensor) else seeds
        if not isinstance(given, Sequence):
            return given
        if not abilities_of(self.envs).seeds_each_env:
            raise BadInput(
                f"{self._title} is a batch that cannot be given a seed for each env. Use single envs, with "
                "data.vectorization sync or async, or a TensorEnv."
            )
        if len(given) != self.num_envs:
            raise BadInput(f"The roller got {len(given)} seeds for {self.num_envs} envs.")
        return [count("Each of the seeds", seed, low=0) for seed in given]


class Actor:
    """A `Policy` in the form that the roller calls. It samples if it has a generator, and is otherwise greedy.

    Args:
        act: A compiled form of `policy.act`.
        scan: A compiled form of the loop in which a `TensorRoller` takes its steps.
    """

    def __init__(
        self,
        policy: Policy,
        generator: torch.Generator | None = None,
        act: Callable[[Step, Tensor | None, Tensors | None], Acted] | None = None,
        scan: Callable[..., tuple] | None = None,
    ) -> None:
        self.policy, self.generator = policy, generator
        self.act = act or policy.act
        self.scan = scan
        self._width = sum(map(width_of, Layout(policy.spec.env_spec.action, "action").leaves.values()))
        heads = [head for actor_critic in policy.actor_critics.values() for head in actor_critic.heads.values()]
        self._most_steps = min(head.noise_steps for head in heads)
        self._noise: Tensors = {}  # [steps, B, ...]: it is drawn many steps ahead, which is faster
        self._streams = self._drawn = self._used = 0

    def __call__(self, step: Step, memory: Tensor | None) -> Acted:
        if self.generator is None:
            return self.act(step, memory, None)
        self._draw(step.first.shape[0], self.generator)
        noise = {name: part[self._used] for name, part in self._noise.items()}
        self._used += 1
        return self.act(step, memory, noise)

    def noise(self, steps: int, streams: int) -> Tensors | None:
        """Return the [steps, B, ...] noise that so many calls would sample with, or None if greedy."""
        blocks = []
        while steps and self.generator is not None:
            self._draw(streams, self.generator)
            taken = min(steps, self._drawn - self._used)
            blocks.append({name: part[self._used : self._used + taken] for name, part in self._noise.items()})
            self._used += taken
            steps -= taken
        return concat(blocks)

    def _draw(self, streams: int, generator: torch.Generator) -> None:
        """Draw more noise, unless some is left."""
        if streams != self._streams or self._used == self._drawn:
            self._drawn = min(self._most_steps, NOISE_NUMBERS // (streams * self._width or 1) + 1)
            self._noise = self.policy.noise((self._drawn, streams), generator)
            self._streams = streams
            self._used = 0
