"""What the adapters share."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lit_ppo.envs.abilities import ABILITIES, Abilities
from lit_ppo.envs.groups import ACTOR_KEYS, registered_for_actor
from lit_ppo.envs.spaces.masks import METHOD
from lit_ppo.support.errors import BadInput

TimeOuts = Literal["flagged", "at_limit"]  # which endings are bootstrapped, where a simulator leaves that open


class Simulator(VectorEnv):
    """Presents `simulator` as a Gymnasium vector env.

    Its metadata has further entries. `actor_keys` lists the groups that its `obs_groups` give the actor, and
    `is_mode_assumed` lets `data.autoreset` correct the reset mode.
    """

    def __init__(self, simulator: Any, num_envs: int, observation: Space, action: Space, mode: AutoresetMode) -> None:
        self.simulator, self.num_envs = simulator, int(num_envs)
        self.single_observation_space, self.observation_space = observation, batch_space(observation, self.num_envs)
        self.single_action_space, self.action_space = action, batch_space(action, self.num_envs)
        self.metadata = {
            "autoreset_mode": mode,
            "render_fps": (self.find("metadata") or {}).get("render_fps"),
            ACTOR_KEYS: registered_for_actor(self.find("obs_groups")),
            ABILITIES: Abilities(can_be_made_again=not is_from(simulator, "isaaclab")),
        }
        self.device = self.find("device") or "cpu"
        if callable(method := self.find(METHOD)):
            setattr(self, METHOD, method)

    def find(self, name: str) -> Any:
        return attribute(self.simulator, name)

    @property
    def max_episode_steps(self) -> int | None:
        limit = self.find("max_episode_length")
        return None if limit is None else int(limit.max() if getattr(limit, "ndim", 0) else limit)

    @property
    def episode_length_buf(self) -> Any:
        """The [B] counters by which the simulator times its episodes out, under rsl_rl's name, or None."""
        return self.find("episode_length_buf")

    @property
    def has_finite_horizon(self) -> bool:
        """Whether its time limit is the task's own end, as an Isaac Lab or mjlab task may say."""
        return bool(getattr(self.find("cfg"), "is_finite_horizon", False))

    def render(self) -> Any:
        frames = self.simulator.render()
        return frames if getattr(frames, "ndim", 0) == 4 else [frames]

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()


def attribute(env: Any, name: str) -> Any:
    """Return the attribute of an env or of the one inside its Gymnasium wrappers, or None."""
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(name):
        return env.get_wrapper_attr(name)
    return getattr(env, name, None)


def is_from(env: Any, package: str) -> bool:
    """Return whether the env's class or one of its bases is the package's, without importing that."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(getattr(env, "unwrapped", env)).__mro__)


def to_gymnasium(space: Any) -> Space:
    """Convert a space of the older Gym, or of a simulator's own classes with the same attributes."""
    if isinstance(space, Space):
        return space
    if isinstance(parts := getattr(space, "spaces", None), Mapping):
        return spaces.Dict([(name, to_gymnasium(part)) for name, part in parts.items()])
    if parts is not None:
        return spaces.Tuple(map(to_gymnasium, parts))
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return spaces.Discrete(space.n)
    if hasattr(space, "low"):
        dtype = np.dtype(getattr(space, "dtype", np.float32))
        low, high = (np.broadcast_to(np.asarray(bound, dtype), space.shape) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=dtype.type)
    raise BadInput(f"data.env has a space of the class {type(space).__name__}, which is not supported.")
