"""An env that is written as pure functions of tensors, which `model.compile` can trace together with the policy.

You write a `TensorEnv`. `TensorVectorEnv` adds its time limit and its resets, and makes it a Gymnasium vector env.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor, nn

from lit_ppo.envs.infos import BatchStepResult, Options, ResetResult
from lit_ppo.envs.inspection import ABILITIES, Abilities
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.spaces.masks import MASK_KEY, MASK_SOURCE_KEY, MaskLayout, mask_entry
from lit_ppo.support.errors import BadInput, count_or_none
from lit_ppo.support.trees import as_tensors, map_tensors, rows_where, tensors_in, tensors_like


class TensorEnv(nn.Module):
    """Steps a batch of envs. It holds no state itself, and draws random numbers only in `reset` and `noise`.

    A state is a tensor, or a tree of tensors, with one row for each env. Keep constant tensors in buffers, so that they
    move to the run's device.
    """

    observation_space: Space  # of one env
    action_space: Space
    max_episode_steps: int | None = None  # where episodes are truncated

    def __init__(self) -> None:  # `nn.Module`'s signature would seem to accept any argument, such as `render_mode`
        super().__init__()

    def reset(self, count: int, generator: torch.Generator) -> Any:
        """Draw `count` initial states, on the CPU. They are drawn in advance, and most are never used."""
        raise NotImplementedError(f"{type(self).__name__} must define reset(count, generator).")

    def noise(self, count: int, generator: torch.Generator) -> Any:
        """Draw the random numbers for `count` steps of one env, as [count, ...] on the CPU."""
        return None

    def step(self, state: Any, action: Any, noise: Any) -> tuple:
        """Return the next state, the [B] reward and the [B] flag `terminated`. A dict of [B] infos may follow."""
        raise NotImplementedError(f"{type(self).__name__} must define step(state, action, noise).")

    def observe(self, state: Any) -> Any:
        """Return [B, ...] observations, in the form of `observation_space`."""
        return state

    def action_masks(self, state: Any) -> Tensor | None:
        """Return [B, choices], true where a choice is legal."""
        return None


class State(NamedTuple):
    env: Any  # the `TensorEnv`'s own
    elapsed: Tensor  # the steps of each episode so far


class Draws(NamedTuple):
    start: Any  # the first states of the episodes that may begin
    noise: Any


class Transition(NamedTuple):
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: dict[str, Tensor]
    final_obs: Any  # from before any reset


class TensorVectorEnv(VectorEnv):
    """Resets each env in the step that ends its episode. `observe` and `transition` are pure, and can be compiled."""

    state: State

    def __init__(self, env: TensorEnv, num_envs: int) -> None:
        if "training" not in vars(env):
            raise BadInput(f"data.env: {type(env).__name__}.__init__ must call super().__init__().")
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, name, None), Space):
                raise BadInput(f"data.env: {type(env).__name__} must set {name} to a Gymnasium space.")
        self.simulator, self.num_envs = env, num_envs
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, ABILITIES: Abilities(seeds_each_env=True)}
        self.max_episode_steps = count_or_none("data.env's max_episode_steps", env.max_episode_steps)
        self.device = next((buffer.device for buffer in env.buffers()), torch.device("cpu"))
        self.generator = torch.Generator()
        self.options: Options = {}  # keyword arguments for the env's `reset`
        self._takes_masks = MaskLayout(env.action_space).applies
        self._shows_mask = mask_entry(env.observation_space) is not None

    def to(self, device: torch.device) -> None:
        self.simulator, self.device = self.simulator.to(device), device

    def start_episodes_with(self, options: Options) -> None:
        self.options = options

    @property
    def episode_length_buf(self) -> Tensor:
        """The counters by which episodes time out, under rsl_rl's name."""
        return self.state.elapsed

    def draw(self, steps: int) -> Draws:
        """Return [steps, B, ...] first states and noise, for that many calls of `transition`."""
        return map_tensors(lambda part: part.unflatten(0, (steps, -1)), self._draw(steps * self.num_envs))

    def _draw(self, count: int) -> Draws:
        start = self.simulator.reset(count, self.generator, **self.options)
        drawn = Draws(start, self.simulator.noise(count, self.generator))
        _check_tensors("the result of reset", drawn.start)
        _check_tensors("the result of noise", () if drawn.noise is None else drawn.noise)
        if any(part.shape[:1] != (count,) for part in tensors_in(drawn)):
            raise BadInput("data.env: reset and noise must return tensors with `count` rows.")
        return map_tensors(lambda part: part.to(self.device), drawn)

    def observe(self, state: State) -> tuple[Any, Tensor | None]:
        """Return a copy of the observation, and any action mask."""
        obs, mask = self._observation(state.env), self.simulator.action_masks(state.env)
        if mask is not None and getattr(mask, "dtype", None) is not torch.bool:
            raise BadInput("data.env: action_masks must return a tensor of booleans, which are true where legal.")
        reads_observation = mask is None or self.metadata.get(MASK_SOURCE_KEY) == "observation"
        if reads_observation and self._shows_mask and not isinstance(mask := obs[MASK_KEY], Tensor):
            raise BadInput(f"data.env: a TensorEnv's {MASK_KEY} must be one tensor of [B, choices]. Join its parts.")
        return obs, mask if self._takes_masks else None

    def transition(self, state: State, action: Any, drawn: Draws) -> tuple[State, Transition]:
        """Step every env, and put those whose episode has ended at the drawn start."""
        result = self.simulator.step(state.env, map_tensors(torch.clone, action), drawn.noise)
        after, reward, terminated, info = _four_values(result)
        _check_tensors("the state", after)
        if _form(after) != _form(drawn.start):
            raise BadInput(f"data.env: reset gives a state of {_form(drawn.start)}, but step gives {_form(after)}.")
        reward = self._per_env("reward", reward).float()
        terminated = self._per_env("terminated", terminated).bool()
        info = {key: self._per_env(f"info[{key!r}]", part) for key, part in info.items()}
        elapsed = state.elapsed + 1
        truncated = (
            torch.zeros_like(terminated) if self.max_episode_steps is None else elapsed >= self.max_episode_steps
        )
        ended = terminated | truncated
        stepped = iter(tensors_like(drawn.start, after))
        # A state is always contiguous, since a compiled graph is for one layout.
        env = map_tensors(lambda first: rows_where(ended, first, next(stepped)).contiguous(), drawn.start)
        return State(env, elapsed * ~ended), Transition(reward, terminated, truncated, info, self._observation(after))

    def reset(self, *, seed: Sequence[int] | int | None = None, options: Options | None = None) -> ResetResult:
        """Given a seed for each env, draw each first state from its own. The noise is still drawn for all."""
        self.options = options or {}
        seeds = seed if isinstance(seed, Sequence) else [seed]
        starts = []
        for each in seeds:
            if each is not None:
                self.generator.manual_seed(each)
            starts.append(self._draw(self.num_envs // len(seeds)).start)
        rows = (torch.cat(parts) for parts in zip(*(tensors_like(starts[0], start) for start in starts), strict=True))
        first = map_tensors(lambda _: next(rows).contiguous(), starts[0])
        return self.go_to(State(first, torch.zeros(self.num_envs, dtype=torch.long, device=self.device)))

    def step(self, actions: Any) -> BatchStepResult:
        state, result = self.transition(self.state, as_tensors(actions, self.device), self._draw(self.num_envs))
        obs, info = self.go_to(state)
        info |= result.info | {"final_obs": result.final_obs}
        return obs, result.reward, result.terminated, result.truncated, info

    def go_to(self, state: State) -> ResetResult:
        """Take this state, and return its observation and info."""
        self.state = state
        obs, mask = self.observe(state)
        return obs, {} if mask is None else {MASK_KEY: mask}

    def render(self) -> NoReturn:
        raise BadInput("A TensorEnv has no video. Give test a Gymnasium env with the same spaces, as --data.env.")

    def snapshot(self) -> dict[str, Any]:
        parts = [part.to("cpu", copy=True) for part in tensors_in(self.state)]
        return {"parts": parts, "generator": self.generator.get_state()}

    def restore(self, snapshot: dict[str, Any] | list | None) -> ResetResult:
        """Load a snapshot, as if by a `reset`. Call that first, since its state gives the structure to load into."""
        if not isinstance(snapshot, dict) or _form(snapshot["parts"]) != _form(tensors_in(self.state)):
            raise CannotRestore("the checkpoint has another number of envs, or another form of their state")
        parts = iter(snapshot["parts"])
        self.generator.set_state(snapshot["generator"].cpu())
        return self.go_to(map_tensors(lambda _: next(parts).to(self.device, copy=True), self.state))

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
