"""A batch of a `TensorEnv`: its time limit, its resets, and its interface as a Gymnasium vector env."""

from operator import itemgetter
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.spaces.masks import KEY, MASK_SOURCE, MaskLayout, has_mask_entry
from lit_ppo.envs.tensor_env import TensorEnv
from lit_ppo.support.errors import BadInput, count_or_none
from lit_ppo.support.trees import as_tensors, map_tensors, rows_where, tensors_in, tensors_like


class State(NamedTuple):
    env: Any  # the `TensorEnv`'s own
    elapsed: Tensor  # the steps of each episode so far


class Transition(NamedTuple):
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: dict[str, Tensor]
    final_obs: Any  # from before any reset


class TensorEnvs(VectorEnv):
    """Resets each env in the step that ends its episode. `observe` and `transition` are pure, and can be compiled."""

    state: State

    def __init__(self, env: TensorEnv, num_envs: int) -> None:
        if "training" not in vars(env):
            raise BadInput(f"data.env: {type(env).__name__}.__init__ must call super().__init__().")
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(env, name, None), Space):
                raise BadInput(f"data.env: {type(env).__name__} must set {name} to a Gymnasium space.")
            vars(self).update({f"single_{name}": space, name: batch_space(space, num_envs)})
        self.simulator, self.num_envs, self.metadata = env, num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.max_episode_steps = count_or_none("data.env's max_episode_steps", env.max_episode_steps)
        self.device = next((buffer.device for buffer in env.buffers()), torch.device("cpu"))
        self.generator = torch.Generator()
        self.options: dict[str, Any] = {}  # keyword arguments for the env's `reset`
        self._takes_masks = MaskLayout(env.action_space).applies
        self._shows_mask = has_mask_entry(env.observation_space)

    def to(self, device: torch.device) -> None:
        self.simulator, self.device = self.simulator.to(device), device

    @property
    def episode_length_buf(self) -> Tensor:
        """The counters by which episodes time out, under rsl_rl's name."""
        return self.state.elapsed

    def draw(self, steps: int) -> tuple[Any, Any]:
        """Return [steps, B, ...] first states and noise, for that many calls of `transition`."""
        count = steps * self.num_envs
        drawn = self.simulator.reset(count, self.generator, **self.options), self.simulator.noise(count, self.generator)
        _check_tensors("the result of reset", drawn[0])
        _check_tensors("the result of noise", () if drawn[1] is None else drawn[1])
        if any(part.shape[:1] != (count,) for part in tensors_in(drawn)):
            raise BadInput("data.env: reset and noise must return tensors with `count` rows.")
        return map_tensors(lambda part: part.to(self.device).unflatten(0, (steps, -1)), drawn)

    def observe(self, state: State) -> tuple[Any, Tensor | None]:
        """Return a copy of the observation, and any action mask."""
        obs, mask = self._observation(state.env), self.simulator.action_masks(state.env)
        if mask is not None and getattr(mask, "dtype", None) is not torch.bool:
            raise BadInput("data.env: action_masks must return a tensor of booleans, which are true where legal.")
        reads_observation = mask is None or self.metadata.get(MASK_SOURCE) == "observation"
        if reads_observation and self._shows_mask and not isinstance(mask := obs[KEY], Tensor):
            raise BadInput(f"data.env: a TensorEnv's {KEY} must be one tensor of [B, choices]. Join its parts.")
        return obs, mask if self._takes_masks else None

    def transition(self, state: State, action: Any, start: Any, noise: Any) -> tuple[State, Transition]:
        """Step every env, and put those whose episode has ended at their `start`."""
        result = self.simulator.step(state.env, map_tensors(torch.clone, action), noise)
        after, reward, terminated, info = _four_values(result)
        _check_tensors("the state", after)
        if _form(after) != _form(start):
            raise BadInput(f"data.env: reset gives a state of {_form(start)}, but step gives {_form(after)}.")
        reward, terminated = self._per_env("reward", reward).float(), self._per_env("terminated", terminated).bool()
        info = {key: self._per_env(f"info[{key!r}]", part) for key, part in info.items()}
        elapsed, limit = state.elapsed + 1, self.max_episode_steps
        truncated = torch.zeros_like(terminated) if limit is None else elapsed >= limit
        ended, stepped = terminated | truncated, iter(tensors_like(start, after))
        # A state is always contiguous, since a compiled graph is for one layout.
        env = map_tensors(lambda first: rows_where(ended, first, next(stepped)).contiguous(), start)
        return State(env, elapsed * ~ended), Transition(reward, terminated, truncated, info, self._observation(after))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.options = options or {}
        first = map_tensors(lambda part: part[0].clone(memory_format=torch.contiguous_format), self.draw(1)[0])
        self.state = State(first, torch.zeros(self.num_envs, dtype=torch.long, device=self.device))
        return self.present()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        start, noise = map_tensors(itemgetter(0), self.draw(1))
        self.state, result = self.transition(self.state, as_tensors(actions, self.device), start, noise)
        obs, info = self.present()
        return obs, *result[:3], info | result.info | {"final_obs": result.final_obs}

    def present(self) -> tuple[Any, dict[str, Any]]:
        """Return the present observation and info, as `reset` does."""
        obs, mask = self.observe(self.state)
        return obs, {} if mask is None else {KEY: mask}

    def render(self) -> Any:
        raise BadInput("A TensorEnv has no video. Give test a Gymnasium env with the same spaces, as --data.env.")

    def snapshot(self) -> dict[str, Any]:
        parts = [part.to("cpu", copy=True) for part in tensors_in(self.state)]
        return {"parts": parts, "generator": self.generator.get_state()}

    def restore(self, snapshot: Any) -> None:
        """Load a snapshot. Call `reset` first, since the new state gives the structure to load into."""
        saved = snapshot["parts"] if isinstance(snapshot, dict) else []
        if [(own.shape, own.dtype) for own in saved] != [(own.shape, own.dtype) for own in tensors_in(self.state)]:
            raise CannotRestore("the checkpoint has another number of envs, or another form of their state")
        parts = iter(saved)
        self.state = map_tensors(lambda _: next(parts).to(self.device, copy=True), self.state)
        self.generator.set_state(snapshot["generator"].cpu())

    def _observation(self, env_state: Any) -> Any:
        _check_tensors("the observation", obs := self.simulator.observe(env_state))
        return map_tensors(torch.clone, obs)

    def _per_env(self, name: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor) or value.numel() != self.num_envs:
            raise BadInput(f"data.env: step must give {name} as a tensor with one number for each env.")
        return value.reshape(self.num_envs).clone()


def _four_values(result: Any) -> tuple:
    if isinstance(result, tuple) and len(result) == 3:
        return (*result, {})
    if isinstance(result, tuple) and len(result) == 4 and isinstance(result[3], dict):
        return result
    raise BadInput(
        "data.env: step must return (state, reward, terminated), and may add a dict of infos. "
        "For a time limit, set max_episode_steps."
    )


def _check_tensors(what: str, tree: Any) -> None:
    """Refuse any other leaf, since it could be neither reset nor saved for each env."""
    if isinstance(tree, dict | tuple | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            _check_tensors(what, child)
    elif not isinstance(tree, Tensor):
        raise BadInput(
            f"data.env: {what} must be tensors, or dicts and tuples of them, but has the type {type(tree).__name__}."
        )


def _form(tree: Any) -> Any:
    """Return each tensor's dtype and shape. `torch.where` would silently convert or broadcast one that differs."""
    return map_tensors(lambda part: (part.dtype, list(part.shape)), tree)  # type: ignore[arg-type,return-value]
