"""A batch of a `TensorEnv`: its time limit, its resets, and its face as a Gymnasium vector env."""

from operator import itemgetter
from typing import Any, NamedTuple

import torch
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from lit_ppo.core.masks import KEY, MaskLayout, has_mask_entry
from lit_ppo.core.tensor_env import TensorEnv
from lit_ppo.core.trees import as_tensors, map_tensors, rows_where, tensors_in, tensors_like
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.support.errors import BadInput, count_or_none, one_line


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
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(env, name, None), Space):
                raise BadInput(f"data.env: {type(env).__name__} must set {name} to a Gymnasium space.")
            vars(self).update({f"single_{name}": space, name: batch_space(space, num_envs)})
        self.simulator, self.num_envs, self.metadata = env, num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.max_episode_steps = count_or_none("data.env's max_episode_steps", env.max_episode_steps)
        self.device = next((buffer.device for buffer in env.buffers()), torch.device("cpu"))
        self.generator = torch.Generator()
        self.options: dict[str, Any] = {}  # keyword arguments for the env's `reset`
        self._shows_mask = has_mask_entry(env.observation_space) and MaskLayout(env.action_space).applies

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
        if not tensors_in(drawn[0]) or any(part.shape[:1] != (count,) for part in tensors_in(drawn)):
            raise BadInput("data.env: reset and noise must return tensors with `count` rows.")
        return map_tensors(lambda part: part.to(self.device).unflatten(0, (steps, -1)), drawn)

    def observe(self, state: State) -> tuple[Any, Tensor | None]:
        """Return a copy of the observation, and any action mask."""
        obs, mask = map_tensors(torch.clone, self.simulator.observe(state.env)), self.simulator.action_masks(state.env)
        if mask is not None and getattr(mask, "dtype", None) is not torch.bool:
            raise BadInput("data.env: action_masks must return a tensor of booleans, which are true where legal.")
        return obs, obs[KEY] if mask is None and self._shows_mask else mask

    def transition(self, state: State, action: Any, start: Any, noise: Any) -> tuple[State, Transition]:
        """Step every env, and put those whose episode has ended at their `start`."""
        result = self.simulator.step(state.env, map_tensors(torch.clone, action), noise)
        if not isinstance(result, tuple) or len(result) not in (3, 4):
            raise BadInput("data.env: step must return (state, reward, terminated), and may add an info.")
        reward, terminated = self._per_env("reward", result[1]).float(), self._per_env("terminated", result[2]).bool()
        info = {key: self._per_env(f"info[{key!r}]", part) for key, part in (result[3] if result[3:] else {}).items()}
        elapsed, limit = state.elapsed + 1, self.max_episode_steps
        truncated = torch.zeros_like(terminated) if limit is None else elapsed >= limit
        ended, stepped = terminated | truncated, iter(_same_form(start, result[0]))
        # A state is always contiguous, since a compiled graph is for one layout.
        env = map_tensors(lambda first: rows_where(ended, first, next(stepped)).contiguous(), start)
        final_obs = map_tensors(torch.clone, self.simulator.observe(result[0]))
        return State(env, elapsed * ~ended), Transition(reward, terminated, truncated, info, final_obs)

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
        """Take a snapshot's tensors. A reset must come first, since it shows the state's form."""
        saved = snapshot["parts"] if isinstance(snapshot, dict) else []
        if [(own.shape, own.dtype) for own in saved] != [(own.shape, own.dtype) for own in tensors_in(self.state)]:
            raise CannotRestore("the checkpoint has another number of envs, or another form of their state")
        parts = iter(saved)
        self.state = map_tensors(lambda _: next(parts).to(self.device, copy=True), self.state)
        self.generator.set_state(snapshot["generator"].cpu())

    def _per_env(self, name: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor) or value.numel() != self.num_envs:
            raise BadInput(f"data.env: step must give {name} as a tensor with one number for each env.")
        return value.reshape(self.num_envs).clone()


def _same_form(first: Any, stepped: Any) -> list[Tensor]:
    """List a stepped state's tensors, and refuse any that `torch.where` would silently broadcast or convert."""
    problem = "data.env: step must return a state with the structure, shapes and dtypes that reset gives"
    try:
        parts = tensors_like(first, stepped)
    except (LookupError, TypeError) as error:
        raise BadInput(f"{problem} ({one_line(error)}).") from error
    for old, new in zip(tensors_in(first), parts, strict=True):
        if not isinstance(new, Tensor):
            raise BadInput(f"{problem}, but a tensor became a {type(new).__name__}.")
        if old.shape != new.shape or old.dtype != new.dtype:
            raise BadInput(f"{problem}, but {old.dtype} of {list(old.shape)} became {new.dtype} of {list(new.shape)}.")
    return parts
