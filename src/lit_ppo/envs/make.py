"""From `data.env` to a Gymnasium vector env."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from lit_ppo.envs.adapter import Adapter, spec_of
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
        makers = [partial(Restorable, Adapter(env, index)) for index, env in enumerate(envs)]
        return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode.DISABLED)

    def _make(self, num_envs: int) -> Any:
        factory, kwargs = self._factory(), dict(self.kwargs)
        if _takes_num_envs(factory):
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


def _takes_num_envs(factory: Callable[..., Any]) -> bool:
    try:
        return "num_envs" in inspect.signature(factory).parameters
    except ValueError:  # compiled classes have no signature
        return False
