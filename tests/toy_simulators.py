"""One small task behind each simulator's convention.

The stand-ins follow the source of rsl_rl 6.1, 2.2 and 1.0, Isaac Lab 2.3, mjlab 1.6 and ManiSkill 3.0. Like the real
ones, they write into the same tensors at every step.
"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

LIMIT = 5


def box(size):
    return Box(-np.inf, np.inf, (size,))


class Reach:
    """Pays 1 - (action - target - secret)^2. An episode fails after 3 steps if its target is above 0.5.

    `policy` holds the target and the time, and `critic` the secret. `episodes` lists each true return and length.
    """

    made = []  # noqa: RUF012
    max_episode_length = LIMIT

    def __init__(self, num_envs, secret=0.1, device="cpu"):
        self.num_envs, self.secret, self.device, self.episodes = num_envs, secret, device, []
        self.groups = {
            name: torch.zeros(num_envs, size, device=device) for name, size in (("policy", 2), ("critic", 1))
        }
        self.reward, self.total, self.length = (torch.zeros(num_envs, device=device) for _ in range(3))
        self.failed, self.timed_out = (torch.zeros(num_envs, dtype=torch.bool, device=device) for _ in range(2))
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.extras, self.all = {}, ~self.failed
        self.seed(0)
        self.restart(self.all)
        Reach.made.append(self)

    def seed(self, seed):
        self.random = torch.Generator().manual_seed(seed)

    def restart(self, which):
        drawn = (2 * torch.rand(2, self.num_envs, 1, generator=self.random) - 1).to(self.device)
        new = {"policy": torch.cat([drawn[0], 0 * drawn[0]], 1), "critic": self.secret * drawn[1]}
        for name, part in self.groups.items():
            part.copy_(torch.where(which[:, None], new[name], part))
        for part in (self.total, self.length, self.episode_length_buf):
            part.masked_fill_(which, 0)

    def advance(self, action, live=None):
        """Take a step, and return which episodes ended."""
        assert isinstance(action, torch.Tensor) and action.shape == (self.num_envs, 1)
        seen = self.groups["policy"]
        self.reward.copy_(1 - (action[:, 0] - seen[:, 0] - self.groups["critic"][:, 0]).square())
        seen[:, 1] += 1
        self.total += self.reward
        self.length += 1
        self.episode_length_buf += 1
        self.failed.copy_((seen[:, 0] > 0.5) & (seen[:, 1] >= 3))
        self.timed_out.copy_(self.episode_length_buf >= LIMIT)
        ended = (self.failed | self.timed_out) & (self.all if live is None else live)
        if self.device == "cpu":
            self.episodes += zip(self.total[ended].tolist(), self.length[ended].tolist(), strict=True)
        self.extras["log"] = {"/Reward/mean": self.reward.mean(), "level": 3, "name": "text"}
        return ended


class RslRl(Reach):
    num_actions = 1

    def get_observations(self):
        from tensordict import TensorDict

        return TensorDict(self.groups, [self.num_envs])

    def step(self, action):
        self.restart(ended := self.advance(action))
        return self.get_observations(), self.reward, ended.long(), self.extras | {"time_outs": ~self.failed}


class RslRl2(RslRl):
    def get_observations(self):
        return self.groups["policy"], {"observations": self.groups}

    def step(self, action):
        (obs, groups), reward, dones, extras = super().step(action)
        return obs, reward, dones, extras | groups


class LeggedGym(RslRl):
    def get_observations(self):
        return self.groups["policy"]

    def get_privileged_observations(self):
        return self.groups["critic"]

    def reset(self):
        self.restart(self.all)

    def step(self, action):
        obs, reward, dones, extras = super().step(action)
        return obs, self.groups["critic"], reward, dones, {"time_outs": extras["time_outs"], "episode": extras["log"]}


class Batched(Reach):
    single_observation_space, single_action_space = Dict(policy=box(2), critic=box(1)), box(1)

    def reset(self, seed=None, env_ids=None, options=None):
        if seed is not None:
            self.seed(seed)
        self.restart(self.all if env_ids is None else (~self.all).index_fill(0, env_ids, True))
        return self.groups, self.extras

    def step(self, action):
        self.restart(self.advance(action))
        return self.groups, self.reward, self.failed, self.timed_out, self.extras


class BatchedGymEnv(Batched, gym.Env):
    def __init__(self, num_envs, **kwargs):
        super().__init__(num_envs, **kwargs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)


class OnlyOnce(BatchedGymEnv):
    def __init__(self, num_envs):
        if Reach.made:
            raise RuntimeError("Simulation context already exists. Cannot create a new one.")
        super().__init__(num_envs)


class IsaacLab(BatchedGymEnv):
    __module__ = "isaaclab.envs"
    is_vector_env = True
    cfg = SimpleNamespace(is_finite_horizon=False)


class Mjlab(Batched):
    is_vector_env = True
    single_action_space = SimpleNamespace(shape=(1,), dtype="float32", low=-np.inf, high=np.inf)

    def __init__(self, num_envs, auto_reset=True):
        super().__init__(num_envs)
        self.cfg = SimpleNamespace(auto_reset=auto_reset)
        own = {
            name: SimpleNamespace(shape=part.shape[1:], low=-np.inf, high=np.inf) for name, part in self.groups.items()
        }
        self.single_observation_space = SimpleNamespace(spaces=own)

    def step(self, action):
        if self.cfg.auto_reset:
            return super().step(action)
        assert (self.episode_length_buf < LIMIT).all(), "an env that ended must be reset before the next step"
        self.advance(action)
        return self.groups, self.reward, self.failed, self.timed_out, self.extras


class ManiSkill(Batched, VectorEnv):
    __module__ = "mani_skill.vector.wrappers.gymnasium"

    def step(self, action):
        info = {}
        if (ended := self.advance(action)).any():
            final = {name: part.clone() for name, part in self.groups.items()}
            last = {"episode": {"level": 3 * ended}, "success": self.reward > 0.5}
            info = {"final_observation": final, "_final_observation": ended, "final_info": last, "_final_info": ended}
            self.restart(ended)
        return self.groups, self.reward, self.failed, self.timed_out, info


class Undeclared(Batched, VectorEnv):
    """Resets in the same step, and does not say so."""


class SameStep(Undeclared):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012


class UndeclaredNextStep(Undeclared):
    def reset(self, seed=None, options=None):
        self.ended = ~self.all
        return Batched.reset(self, seed)

    def step(self, action):
        before, self.ended = self.ended, self.advance(action, ~self.ended)
        self.restart(before)
        return self.groups, self.reward * ~before, self.failed & ~before, self.timed_out & ~before, self.extras


def mirror_observation(obs):
    obs["policy"][:, 0] *= -1
    return obs


def vmas_reach(num_envs, **kwargs):
    """The same task as a real VMAS scenario, for two agents that are paid half each."""
    import vmas
    from vmas.simulator.core import Agent, World
    from vmas.simulator.scenario import BaseScenario

    class Scenario(BaseScenario):
        def make_world(self, batch_dim, device, **_):
            self.task, world = Reach(batch_dim), World(batch_dim, device)
            for name in ("left", "right"):
                world.add_agent(Agent(name, u_range=2))
            return world

        def reset_world_at(self, env_index=None):
            self.task.restart(self.task.all if env_index is None else torch.arange(self.task.num_envs) == env_index)

        def post_step(self):
            self.task.advance(self.world.agents[0].action.u[:, :1])

        def observation(self, agent):
            return self.task.groups["policy"]

        def reward(self, agent):
            return self.task.reward / 2

        def done(self):
            return self.task.failed

        def info(self, agent):
            return {"level": torch.full((self.task.num_envs,), 3.0)}

    return vmas.make_env(Scenario(), num_envs, max_steps=LIMIT, **kwargs)
