"""One way to step a Gymnasium vector env, whichever of the three reset modes it has."""

from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from lit_ppo.batch import map_tensors
from lit_ppo.envs.adapter import five_values, spec_of
from lit_ppo.envs.infos import info_of
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.vector_masks import VectorMasks
from lit_ppo.errors import BadInput
from lit_ppo.plain import plain
from lit_ppo.spaces import Arrays, Layout


class Outcome(NamedTuple):
    """What one action in each env earned. The first four are [B], and zero or false at a filler step."""

    reward: np.ndarray
    cost: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    ended: np.ndarray  # [K]: the envs whose episode ended
    ended_obs: Arrays  # [K, ...]: their last observations; empty if K is 0
    ended_infos: list[dict[str, Any]]


class Envs:
    """`obs`, `mask`, `first` and `active` describe the step that is about to be taken. It may overwrite `obs`."""

    obs: Arrays
    mask: np.ndarray | None

    def __init__(self, vector: VectorEnv) -> None:
        self.vector = vector
        self.size = vector.num_envs
        self.mode = AutoresetMode(vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        spec = spec_of(vector)
        self.observations = Layout(spec.observation, "obs")
        self.actions = Layout(spec.action, "action")
        self.masks = VectorMasks(vector, spec.action)
        self.first = np.ones(self.size, bool)
        self.active = np.ones(self.size, bool)

    def reset(self, seed: int | None) -> None:
        """Gymnasium gives env i the seed `seed + i`."""
        obs, info = self.vector.reset(seed=seed)
        if not isinstance(info, dict):
            raise BadInput(f"data.env: a vector env's info must be a dict, not a {type(info).__name__}.")
        self.first = np.ones(self.size, bool)
        self.active = np.ones(self.size, bool)
        self.obs, self.mask = self.observations.flatten(obs), self.masks.read(obs, info, self.active)

    def step(self, action: Arrays) -> Outcome:
        obs, reward, terminated, truncated, info = five_values(self.vector.step(self.actions.unflatten(action)))
        self.obs = self.observations.flatten(obs)
        reward, cost = np.asarray(reward, np.float64), self._cost(info)
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)

        if self.mode is AutoresetMode.NEXT_STEP:
            # The step after an ending ignores its action and only delivers the next episode's first observation.
            reward, cost = np.where(self.active, reward, 0.0), np.where(self.active, cost, 0.0)
            terminated, truncated = terminated & self.active, truncated & self.active
            done = terminated | truncated
            self.first, self.active = ~self.active, ~done
        else:
            self.first = done = terminated | truncated
        self.mask = self.masks.read(obs, info, self.active if self.mode is AutoresetMode.SAME_STEP else ~done)
        ended = done.nonzero()[0]
        if not len(ended):
            return Outcome(reward, cost, terminated, truncated, ended, {}, [])

        if self.mode is AutoresetMode.SAME_STEP:
            ended_obs = self._final_obs(info["final_obs"], ended)
            info = info.get("final_info", info)
            cost = np.where(done, self._cost(info), cost)
        elif "final_obs" in info or "final_observation" in info:
            raise BadInput(
                'data.env: the vector env resets in the same step. It must set metadata["autoreset_mode"] to '
                'AutoresetMode.SAME_STEP, and give info["final_obs"].'
            )
        else:
            ended_obs = {name: part[ended] for name, part in self.obs.items()}
        infos = [info_of(info, index) for index in ended]
        outcome = Outcome(reward.copy(), cost, terminated, truncated, ended, ended_obs, infos)
        if self.mode is AutoresetMode.DISABLED:
            self._reset_some(done)
        return outcome

    def _reset_some(self, which: np.ndarray) -> None:
        obs, info = self.vector.reset(options={"reset_mask": which.copy()})
        self.obs = self.observations.flatten(obs)
        if (mask := self.masks.read(obs, info, which)) is not None:
            self.mask = mask if self.mask is None else mask & self.mask  # each allows all in the other's rows

    def _cost(self, info: dict[str, Any]) -> np.ndarray:
        return np.array(info["cost"], np.float64) if "cost" in info else np.zeros(self.size)

    def _final_obs(self, final: Any, ended: np.ndarray) -> Arrays:
        if isinstance(final, np.ndarray) and final.dtype == object:
            return self.observations.stack(list(final[ended]))
        return {name: part[ended] for name, part in self.observations.flatten(final).items()}

    def snapshot(self) -> list[dict[str, Any]] | None:
        vector: Any = self.vector
        return plain(vector.call("snapshot")) if vector.metadata.get("restorable") else None

    def restore(self, snapshots: list[dict[str, Any]] | None) -> None:
        """Put each env back where it was. After a `CannotRestore` the envs need a `reset`."""
        vector: Any = self.vector
        if snapshots is None or not vector.metadata.get("restorable"):
            raise CannotRestore("an env that comes as a VectorEnv cannot be replayed")
        if len(snapshots) != self.size:
            raise CannotRestore(f"the checkpoint has {len(snapshots)} envs a rank and this run has {self.size}")
        vector.set_attr("to_restore", map_tensors(methodcaller("numpy"), snapshots))
        self.reset(seed=None)
        if problem := next(filter(None, vector.get_attr("restore_problem")), None):
            raise CannotRestore(problem)
