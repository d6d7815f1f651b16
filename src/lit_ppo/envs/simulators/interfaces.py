"""Simulators that are known by their interface: a plain batch, and rsl_rl's `VecEnv` in its three forms."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from lit_ppo.envs.arrays import Array
from lit_ppo.envs.infos import UNDER_WAY, BatchStepResult, Options, ResetResult, as_info, five_values
from lit_ppo.envs.inspection import ABILITIES, ACTOR_GROUPS, ACTOR_KEYS, Abilities, registered_for_actor
from lit_ppo.envs.spaces.masks import MASK_METHOD
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import arguments_of

TimeOuts = Literal["flagged", "at_limit"]  # which endings are bootstrapped, where a simulator leaves that open
BATCH_NEEDS = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")
RSL_RL_NEEDS = ("num_envs", "num_actions", "get_observations", "step")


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
        if callable(method := self.find(MASK_METHOD)):
            setattr(self, MASK_METHOD, method)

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


class LimitWatch:
    """Tells which episodes end at the time limit, for a simulator that does not say."""

    def __init__(self, envs: Simulator) -> None:
        self._envs = envs
        self._lengths = torch.zeros(())  # of the episodes under way
        self._latest_survival = torch.tensor(-2.0)  # the latest step that an episode outlived, counted from its limit

    def restart(self) -> None:
        self._lengths = torch.zeros(())

    def before_step(self) -> None:
        counters = self._envs.episode_length_buf  # they come first, since they may have been staggered
        self._lengths = (self._lengths if counters is None else torch.as_tensor(counters).reshape(-1)) + 1

    def after_step(self, ended: Tensor) -> Tensor:
        lengths = self._lengths.to(ended.device)
        limit = torch.as_tensor(self._envs.find("max_episode_length"), device=ended.device).reshape(-1)
        self._lengths = lengths * ~ended
        # Simulators cut an episode one step before, at or one step after their limit. The survivors show which.
        survivals = (lengths - limit).masked_fill(ended, -2)
        self._latest_survival = survivals.max().maximum(self._latest_survival.to(ended.device))
        return ended & (lengths - limit > self._latest_survival)


class RslRlEnvs(Simulator):
    """Adapts a `VecEnv`, which may lack `reset`. It has no spaces, so they are inferred from its observations."""

    _ended: Tensor | None = None

    def __init__(self, simulator: Any, time_outs: TimeOuts | None = None) -> None:
        self.simulator, self._time_outs = simulator, time_outs
        is_settled = time_outs == "flagged" or (time_outs is None and self.has_finite_horizon)
        self._watch = None if is_settled or not self.max_episode_steps else LimitWatch(self)
        if simulator.get_observations() is None:
            self.reset()
        actions = spaces.Box(-np.inf, np.inf, (int(simulator.num_actions),))
        super().__init__(simulator, simulator.num_envs, _space_of(self._observe()), actions, AutoresetMode.SAME_STEP)

    def reset(self, *, seed: int | None = None, options: Options | None = None) -> ResetResult:
        if seed is not None and callable(getattr(self.simulator, "seed", None)):
            self.simulator.seed(seed)
        if hasattr(self.simulator, "reset"):
            parameters = inspect.signature(self.simulator.reset).parameters.values()
            if any(given.name == "env_ids" and given.default is given.empty for given in parameters):
                self.simulator.reset(env_ids=torch.arange(self.simulator.num_envs, device=self.find("device")))
            else:
                self.simulator.reset()
            self._ended = None
            if self._watch is not None:
                self._watch.restart()
        return self._observe(), {} if self._ended is None else {UNDER_WAY: ~self._ended}

    def step(self, actions: Tensor) -> BatchStepResult:
        if self._watch is not None:
            self._watch.before_step()
        result = self.simulator.step(actions)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise BadInput("data.env: the step of an rsl_rl VecEnv must return (observations, rewards, dones, extras).")
        info = dict(as_info(result[-1]))
        if len(result) == 5 and torch.as_tensor(result[2]).dtype == torch.bool:  # Gymnasium's five, not legged_gym's
            obs, reward, terminated, truncated = result[0], *map(torch.as_tensor, result[1:4])
            result = obs, reward, terminated | truncated.bool(), info
            info["time_outs"] = truncated.bool() & ~terminated
        obs, *privileged, reward, dones, _ = result
        obs = _groups(obs, info.pop("observations", None), *privileged)
        self._ended = ended = torch.as_tensor(dones).bool().reshape(-1)
        truncated = self._truncated(ended, info.pop("time_outs", None))
        if "episode" in info:
            info["log"] = {**as_info(info.pop("episode")), **as_info(info.get("log"))}
        if isinstance(obs, dict) and isinstance(info.get("final_obs"), Tensor):
            info["final_obs"] = {next((name for name in ACTOR_GROUPS if name in obs), "policy"): info["final_obs"]}
        return obs, reward, ended & ~truncated, truncated, info

    def _truncated(self, ended: Tensor, time_outs: Array | None) -> Tensor:
        if time_outs is not None:  # they may be left over from an earlier step
            self._watch = None
            return ended & torch.as_tensor(time_outs, device=ended.device).bool().reshape(-1)
        if self._watch is None:
            return torch.zeros_like(ended)
        at_limit = self._watch.after_step(ended)
        if self._time_outs is None and at_limit.any():
            raise BadInput(
                'data.env ended an episode at its max_episode_length, and gives no extras["time_outs"]. Set '
                "data.time_outs to at_limit if the limit only cuts the task short, or to flagged if the task itself "
                "ends there."
            )
        return at_limit

    def _observe(self) -> Any:
        obs = self.simulator.get_observations()
        obs, extras = obs if isinstance(obs, tuple) else (obs, {})
        privileged = getattr(self.simulator, "get_privileged_observations", lambda: None)()
        return _groups(obs, as_info(extras).get("observations"), privileged)


def _groups(obs: Any, others: Any, privileged: Tensor | None = None) -> Any:
    """Return the observation as a dict of groups, or as the one tensor that it is."""
    if not isinstance(obs, Tensor):
        return _as_dict(obs)
    others = {"critic": privileged} if privileged is not None else _as_dict(others or {})
    return {**others, "policy": obs} if others.keys() - {"policy"} else obs


def _as_dict(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return tree
    if not hasattr(tree, "items"):
        raise BadInput(f"data.env: observations must be tensors, or a TensorDict of them, not {type(tree).__name__}.")
    return {name: _as_dict(part) for name, part in tree.items()}


def _space_of(obs: Any) -> Space:
    if isinstance(obs, Mapping):
        return spaces.Dict({name: _space_of(part) for name, part in obs.items()})
    shape = tuple(obs.shape[1:])
    return spaces.Box(0, 255, shape, np.uint8) if obs.dtype == torch.uint8 else spaces.Box(-np.inf, np.inf, shape)
