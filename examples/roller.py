"""The roller without Lightning: REINFORCE on CartPole, in a loop of your own.

python roller.py
"""

from statistics import fmean

import gymnasium as gym
import torch
from torch.distributions import Categorical

from lit_ppo import Roller

torch.manual_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
optimizer = torch.optim.Adam(network.parameters(), lr=0.02)


def policy(step, memory):
    """Gives the action, the next memory, and any extras to record."""
    return Categorical(logits=network(step.obs["obs"])).sample(), memory, None


envs = gym.make_vec("CartPole-v1", num_envs=32)
roller = Roller(envs, policy, seed=0, window=50)
for epoch in range(1, 31):
    segment = roller.roll(200)  # [200, 32]; unfinished episodes carry over to the next call
    returns, later = torch.zeros_like(segment.reward), 0.0
    for t in reversed(range(len(returns))):
        returns[t] = later = segment.reward[t] + 0.98 * later * ~segment.ended[t]

    real = segment.step.active  # false at the filler step of an env that resets on the next step
    log_prob = Categorical(logits=network(segment.step.obs["obs"][real])).log_prob(segment.action["action"][real])
    loss = -(log_prob * (returns - returns.mean(dim=1, keepdim=True))[real]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if epoch % 5 == 0:
        print(f"{roller.env_steps:,} steps, return {fmean(episode.reward for episode in roller.episodes.recent):.0f}")
envs.close()
