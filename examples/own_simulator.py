"""A batched simulator in rsl_rl's convention, to make your own.

python -m lit_ppo fit --config overlays/robot --data.env own_simulator.Joints --data.num_envs 64
"""

import torch


class Joints:
    """Each env has joints on springs, and is paid for holding them at a target. It fails if one swings too far."""

    max_episode_length = 100

    def __init__(self, num_envs, joints=12, privileged=True, device="cpu"):
        self.num_envs, self.num_actions, self.privileged, self.device = num_envs, joints, privileged, device
        self.cfg = {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.angle, self.speed, self.target, self.action, self.load = torch.zeros(5, num_envs, joints, device=device)
        self.reset()

    def reset(self, which=None):
        """Start new episodes where the [num_envs] mask is true. A mask, unlike indices, does not wait for a GPU."""
        which = torch.ones_like(self.episode_length_buf, dtype=torch.bool) if which is None else which
        self.episode_length_buf.masked_fill_(which, 0)
        for part, size in ((self.target, 1.0), (self.load, 0.5)):
            part.copy_(torch.where(which[:, None], size * (2 * torch.rand_like(part) - 1), part))
        for part in (self.angle, self.speed, self.action):
            part.masked_fill_(which[:, None], 0.0)

    def get_observations(self):
        """The actor sees `policy`. Only the critic is told the load on each joint."""
        groups = {"policy": torch.cat([self.angle, self.speed, self.target, self.action], dim=1)}
        return groups | {"critic": self.load} if self.privileged else groups

    def step(self, actions):
        self.action.copy_(actions)
        self.speed += 0.1 * (4 * (self.action + self.load - self.angle) - 2 * self.speed)
        self.angle += 0.1 * self.speed
        self.episode_length_buf += 1
        error = (self.angle - self.target).square().mean(1)
        reward = (-4 * error).exp() - 0.01 * actions.square().mean(1)
        failed = self.angle.abs().amax(1) > 3
        time_outs = (self.episode_length_buf >= self.max_episode_length) & ~failed
        self.reset(dones := failed | time_outs)
        return self.get_observations(), reward, dones, {"time_outs": time_outs, "log": {"error": error}}
