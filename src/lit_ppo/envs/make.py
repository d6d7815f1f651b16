"""From `data.env` to a Gymnasium vector env."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from lit_ppo.envs.restore import Restorable
from lit_ppo.errors import BadInput, one_line, suggestion
from lit_ppo.imports import find_modules_in_working_directory, resolve
from lit_ppo.spaces import Spec

# The extra that supplies an env, by a word in its id or its entry point.
EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "ale/": "atari", "minigrid": "minigrid"}


@dataclass(frozen=True)
class EnvMaker:
    """`env` is a Gymnasium id, or a class or function, or the dotted path of one, that returns an Env or VectorEnv."""

    env: str | Callable[..., Any]
    kwargs: dict[str, Any]

    def vector(self, num_envs: int, check: Callable[[Spec, int], None] | None = None) -> VectorEnv:
        """`check` sees the spaces and the number of envs once the first exists, before any more are made."""
        first = self._make(num_envs)
        try:
            if check is not None:
                check(spec_of(first), first.num_envs if isinstance(first, VectorEnv) else num_envs)
        except BadInput:
            first.close()
            raise
        if isinstance(first, VectorEnv):
            return first
        envs = [first, *(self._make(num_envs) for _ in range(num_envs - 1))]
        if len({id(env.unwrapped) for env in envs}) < num_envs:
            raise BadInput("data.env returned the same env twice. It must make a new one at each call.")
        # Resetting by hand gives each episode's last observation with no filler step and no object arrays.
        makers = [partial(Restorable, StepAdapter(env, index)) for index, env in enumerate(envs)]
        return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)

    def _make(self, num_envs: int) -> Any:
        factory, kwargs = self._factory(), dict(self.kwargs)
        if "num_envs" in inspect.signature(factory).parameters:
            kwargs.setdefault("num_envs", num_envs)
        try:
            env = factory(**kwargs)
        except Exception as error:
            given = f" with data.env_kwargs {self.kwargs}" if self.kwargs else ""
            raise BadInput(f"data.env {self.env!r} cannot be made{given}. {self._explain(error)}") from error
        if not isinstance(env, gym.Env | VectorEnv):
            raise BadInput(f"data.env {self.env!r} gave a {type(env).__name__}, not a Gymnasium Env or VectorEnv.")
        return env

    def _factory(self) -> Callable[..., Any]:
        factory = self.env
        if isinstance(factory, str):
            if "." not in factory or ":" in factory or "-" in factory or factory in gym.registry:
                find_modules_in_working_directory()  # for the module in "module:Id"
                return partial(gym.make, factory)
            factory = resolve("data.env", factory)
        if not callable(factory):
            raise BadInput(f"data.env must be an id, or a class or function that makes an env, not {self.env!r}.")
        return factory

    def _explain(self, error: Exception) -> str:
        name = str(self.env)
        if isinstance(error, gym.error.DependencyNotInstalled | gym.error.NamespaceNotFound | ImportError):
            source = f"{name} {gym.registry[name].entry_point if name in gym.registry else ''}".lower()
            for word, extra in EXTRAS.items():
                if word in source:
                    return f'It needs the {extra} extra: pip install ".[{extra}]" in the lit_ppo checkout.'
        if isinstance(error, gym.error.UnregisteredEnv):
            return f"No env is registered under that id.{suggestion(name, gym.registry)}"
        return one_line(error)


class StepAdapter(gym.Wrapper):
    """Moves the cost of a six-value `step` into the info, and says which env an error came from."""

    def __init__(self, env: gym.Env, index: int) -> None:
        super().__init__(env)
        self.index = index

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        try:
            obs, reward, terminated, truncated, info = five_values(self.env.step(action))
        except Exception as error:
            error.add_note(f"Raised in the step of env {self.index}.")
            raise
        if "cost" in info:
            # A vector env takes the array's dtype from the first env, where an int 0 would round the others down.
            info = {**info, "cost": float(info["cost"])}
        return obs, reward, terminated, truncated, info


def five_values(result: tuple) -> tuple:
    if len(result) != 6:
        return result
    obs, reward, cost, terminated, truncated, info = result
    return obs, reward, terminated, truncated, {**info, "cost": cost}


def spec_of(env: gym.Env | VectorEnv) -> Spec:
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    names = [f"{prefix}observation_space", f"{prefix}action_space"]
    for name in names:
        if not isinstance(getattr(env, name, None), gym.Space):
            raise BadInput(f"data.env: {type(env).__name__} must set {name} to a Gymnasium space.")
    return Spec(*(getattr(env, name) for name in names))
