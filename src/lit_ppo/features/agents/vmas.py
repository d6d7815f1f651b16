"""A VMAS env as one Gymnasium vector env of tensors, with the spaces of `joint.py`."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from lit_ppo.features.agents.joint import ACTIVE, AGENTS, FIRST, RETURNS, REWARD, TERMINATED, TRUNCATED, joint_spec
from lit_ppo.toolkit import DEFAULT_INFO_KEYS, SUM_REDUCTIONS, Simulator, Spec, to_gymnasium

if TYPE_CHECKING:
    from vmas.simulator.environment import Environment

Value = TypeVar("Value")
MAX_STEPS = 100  # most scenarios have no end of their own


class VmasEnvs(Simulator):
    """All agents act at every step, and end together. The reward is their sum.

    `info_keys` that are summed over an episode are summed over the agents, and the others are averaged.
    """

    _last_seeded: ClassVar[int] = 0  # the id of the instance that last seeded VMAS's shared generator

    def __init__(self, simulator: "Environment", info_keys: Mapping[str, str]) -> None:
        self._names = [agent.name for agent in simulator.agents]
        self._info_keys = {**info_keys, **DEFAULT_INFO_KEYS}
        seen = self._by_name(simulator.observation_space.spaces)
        actions = self._by_name(simulator.action_space.spaces)
        spec = joint_spec({name: Spec(to_gymnasium(seen[name]), to_gymnasium(actions[name])) for name in seen}, None)
        super().__init__(simulator, simulator.num_envs, spec.observation, spec.action, AutoresetMode.DISABLED)
        self._returns = torch.zeros(self.num_envs, len(self._names), device=self.device)

    @property
    def max_episode_steps(self) -> int | None:
        return self.find("max_steps")

    @property
    def episode_length_buf(self) -> Tensor:
        return self.find("steps")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if (which := (options or {}).get("reset_mask")) is None:
            super().reset(seed=seed)
            self._seed()
            obs = self.simulator.reset()
            which = torch.ones(self.num_envs, dtype=torch.bool, device=self.device)
            self._rewards = torch.zeros_like(self._returns)
        elif which.all():  # `reset_at` takes about as long for one env
            obs = self.simulator.reset()
        else:
            *others, last = which.nonzero()[:, 0].tolist()
            for index in others:
                self.simulator.reset_at(index, return_observations=False)
            obs = self.simulator.reset_at(last)
        self._returns = self._returns * ~which[:, None]
        no = torch.zeros_like(which)
        return self._joint(obs, self._rewards * ~which[:, None], which, no, no), {}

    def step(self, actions: dict[str, Tensor]) -> tuple:
        if VmasEnvs._last_seeded != id(self):
            self._seed()
        by_agent = [actions[name].reshape(self.num_envs, -1) for name in self._names]
        obs, rewards, *ends, infos = self.simulator.step(by_agent)
        terminated, truncated = ends if len(ends) == 2 else self._split(*ends)
        truncated = truncated & ~terminated
        self._rewards = torch.stack([reward.reshape(-1) for reward in self._by_name(rewards).values()], dim=1).float()
        self._returns = self._returns + self._rewards
        joint = self._joint(obs, self._rewards, torch.zeros_like(terminated), terminated, truncated)
        return joint, self._rewards.sum(1), terminated, truncated, self._info(self._by_name(infos))

    def render(self) -> tuple[np.ndarray]:
        return (self.simulator.render(mode="rgb_array"),)

    def _seed(self) -> None:
        """Reseed VMAS. Its envs share one generator, so training would otherwise repeat an evaluation's draws."""
        self.simulator.seed(int(self.np_random.integers(np.iinfo(np.int32).max)))
        VmasEnvs._last_seeded = id(self)

    def _split(self, dones: Tensor) -> tuple[Tensor, Tensor]:
        """Tell time-outs from terminations in a step of four values."""
        limit = self.max_episode_steps
        truncated = torch.zeros_like(dones) if limit is None else self.episode_length_buf >= limit
        scenario = self.find("scenario")
        return dones & (~truncated if scenario is None else scenario.done()), dones & truncated

    def _joint(self, obs: Any, rewards: Tensor, first: Tensor, terminated: Tensor, truncated: Tensor) -> dict[str, Any]:
        flags = {ACTIVE: ~(terminated | truncated), FIRST: first, TERMINATED: terminated, TRUNCATED: truncated}
        by_agent = {name: flag[:, None].expand_as(rewards) for name, flag in flags.items()}
        return {AGENTS: self._by_name(obs), REWARD: rewards, **by_agent}

    def _info(self, infos: dict[str, Any]) -> dict[str, Any]:
        by_key: dict[str, list[Tensor]] = {}
        for info in infos.values():
            for key, value in (info or {}).items():
                if isinstance(value, Tensor) and value.numel() == self.num_envs:
                    by_key.setdefault(key, []).append(value.reshape(-1).float())
        means = {key: torch.stack(values).mean(0) for key, values in by_key.items()}
        sums = {key: means[key] * len(by_key[key]) for key in means if self._info_keys.get(key) in SUM_REDUCTIONS}
        return means | sums | {"log": means, RETURNS: dict(zip(self._names, self._returns.unbind(1), strict=True))}

    def _by_name(self, each: Mapping[str, Value] | Sequence[Value]) -> dict[str, Value]:
        values = [each[name] for name in self._names] if isinstance(each, Mapping) else each
        return dict(zip(self._names, values, strict=True))


def make(scenario: str, /, num_envs: int, render_mode: str | None = None, **kwargs: Any) -> "Environment":
    kwargs = {"max_steps": MAX_STEPS, "terminated_truncated": True} | kwargs
    return import_module("vmas").make_env(scenario, num_envs, **kwargs)
