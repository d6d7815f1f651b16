"""What the adapters share, and the adapter of a plain batch."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from lit_ppo.envs.abilities import ABILITIES, Abilities
from lit_ppo.envs.adapter import five_values
from lit_ppo.envs.arrays import Array
from lit_ppo.envs.groups import ACTOR_KEYS, registered_for_actor
from lit_ppo.envs.infos import BatchStepResult, Options, ResetResult
from lit_ppo.envs.spaces.masks import METHOD
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import arguments_of

TimeOuts = Literal["flagged", "at_limit"]  # which endings are bootstrapped, where a simulator leaves that open
BATCH_NEEDS = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


class Simulator(VectorEnv):
    """Presents `simulator` as a Gymnasium vector env.

    Its metadata has further entries. `actor_keys` lists the groups that its `obs_groups` give the actor, and
    `is_mode_assumed` lets `data.autoreset` correct the reset mode.
    """

    def __init__(self, simulator: Any, num_envs: int, observation: Space, action: Space, mode: AutoresetMode) -> None:
        self.simulator, self.num_envs = simulator, int(num_envs)
        self.single_observation_space, self.single_action_space = observation, action
        self.observation_space = batch_space(observation, self.num_envs)
        self.action_space = batch_space(action, self.num_envs)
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
    def episode_length_buf(self) -> Array | None:
        """The [B] counters by which the simulator times its episodes out, under rsl_rl's name, or None."""
        return self.find("episode_length_buf")

    @property
    def has_finite_horizon(self) -> bool:
        """Whether its time limit is the task's own end, as an Isaac Lab or mjlab task may say."""
        return bool(getattr(self.find("cfg"), "is_finite_horizon", False))

    def render(self) -> tuple:
        frames = self.simulator.render()
        return tuple(frames) if getattr(frames, "ndim", 0) == 4 else (frames,)

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()


def attribute(env: Any, name: str) -> Any:
    """Return the attribute of an env or of the one inside its Gymnasium wrappers, or None."""
    is_inside = hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(name)
    return env.get_wrapper_attr(name) if is_inside else getattr(env, name, None)


def is_from(env: object, package: str) -> bool:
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


class BatchedEnvs(Simulator):
    """Adapts an env with Gymnasium's five-value step that holds a whole batch but is no `VectorEnv`, as Isaac Lab's.

    Same-step reset is assumed, unless the env's metadata declares another mode.
    """

    def __init__(self, simulator: Any) -> None:
        observation, action = (to_gymnasium(attribute(simulator, name)) for name in BATCH_NEEDS[1:3])
        mode = (attribute(simulator, "metadata") or {}).get("autoreset_mode")
        num_envs = attribute(simulator, "num_envs")
        super().__init__(simulator, num_envs, observation, action, mode or AutoresetMode.SAME_STEP)
        self.metadata["is_mode_assumed"] = mode is None
        self._limit_is_the_end = self.has_finite_horizon

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        given: dict[str, Any] = {"seed": seed} if arguments_of(self.simulator.reset) & {"seed", "**"} else {}
        return self.simulator.reset(**given, **{"options": options} if options else {})

    def step(self, actions: Any) -> BatchStepResult:
        if isinstance(self.single_action_space, spaces.Discrete) and is_from(self.simulator, "isaaclab"):
            actions = actions[:, None]
        obs, reward, terminated, truncated, info = five_values(self.simulator.step(actions))
        return obs, reward, terminated | truncated if self._limit_is_the_end else terminated, truncated, info
