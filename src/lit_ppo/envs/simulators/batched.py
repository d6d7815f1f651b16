"""An env with Gymnasium's five-value step that holds a whole batch but is no `VectorEnv`, as Isaac Lab's does."""

from typing import Any

from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode

from lit_ppo.envs.adapter import five_values
from lit_ppo.envs.simulators.base import Simulator, attribute, is_from, to_gymnasium
from lit_ppo.support.imports import arguments_of

NEEDS = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


class BatchedEnvs(Simulator):
    """Adapts such an env. Same-step reset is assumed, unless the env's metadata declares another mode."""

    def __init__(self, simulator: Any) -> None:
        observation, action = (to_gymnasium(attribute(simulator, name)) for name in NEEDS[1:3])
        mode = (attribute(simulator, "metadata") or {}).get("autoreset_mode")
        num_envs = attribute(simulator, "num_envs")
        super().__init__(simulator, num_envs, observation, action, mode or AutoresetMode.SAME_STEP)
        self.metadata["is_mode_assumed"] = mode is None
        self._limit_is_the_end = self.has_finite_horizon

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        given: dict[str, Any] = {"seed": seed} if arguments_of(self.simulator.reset) & {"seed", "**"} else {}
        return self.simulator.reset(**given, **{"options": options} if options else {})

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if isinstance(self.single_action_space, Discrete) and is_from(self.simulator, "isaaclab"):
            actions = actions[:, None]
        obs, reward, terminated, truncated, info = five_values(self.simulator.step(actions))
        return obs, reward, terminated | truncated if self._limit_is_the_end else terminated, truncated, info
