"""GRPO (Shao et al. 2024): groups of episodes from one start, advantages relative to the group, and no critic.

python -m lit_ppo fit --config grpo.yaml
"""

import torch

from lit_ppo import RolloutSource


class Groups(RolloutSource):
    """Plays one episode in each env. Each `size` envs in a row are a group, and start from the same seed."""

    columns = ("reward",)  # puts the rewards in `rollout.extras`

    def __init__(self, size=4):
        super().__init__()
        if size < 2:
            raise ValueError("a group needs at least two episodes to compare")
        self.size = size

    def collect(self, actor, steps):
        # The run seeds torch for each rank and epoch, so ranks play other starts, and a resume plays the same ones.
        seeds = torch.randint(2**31, (self.roller.num_envs,))
        group = torch.arange(self.roller.num_envs) // self.size
        self.roller.policy = actor
        return [self.roller.roll_episodes(seeds[group])]

    def select(self, rollouts):
        return {name: rollout._replace(advantage=self.advantage(rollout)) for name, rollout in rollouts.items()}

    def advantage(self, rollout):
        """Give each step its episode's return, less the group's mean, over the group's deviation."""
        returns = rollout.extras["reward"].sum(0)  # [B]; the padding after an episode's end earns 0
        relative = [(group - group.mean()) / (group.std(correction=0) + 1e-8) for group in returns.split(self.size)]
        return torch.cat(relative) * rollout.step.active
