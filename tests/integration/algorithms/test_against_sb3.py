"""One update beside Stable-Baselines3's, from the same weights and the same rollout."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Discrete
from pytorch_lightning import Callback
from stable_baselines3.common.vec_env import DummyVecEnv

from lit_ppo import PPO
from tests.helpers import train

ENVS, STEPS = 3, 24
SETTINGS = {"learning_rate": 0.01, "clip_range": 0.1, "max_grad_norm": 0.5}
DISCOUNTS = {"gamma": 0.9, "gae_lambda": 0.8}


class Scripted(gym.Env):
    """Ignores seeds, so that both libraries meet the same episodes. They are cut and ended in turn."""

    observation_space = Box(-np.inf, np.inf, (4,))

    def __init__(self, index, action_space):
        self.index, self.action_space, self.rng = index, action_space, np.random.default_rng(index)
        self.episodes = index

    def reset(self, *, seed=None, options=None):
        self.t, self.episodes = 0, self.episodes + 1
        return self.rng.normal(size=4).astype(np.float32), {}

    def step(self, action):
        self.t += 1
        ended, is_cut = self.t == 5 + self.index, self.episodes % 2 == 0
        obs, reward = self.rng.normal(size=4).astype(np.float32), self.rng.normal() + float(np.sum(action))
        return obs, reward, ended and not is_cut, ended and is_cut, {}


def pairs(ours, theirs):
    """Each of our weights, and the one that does its job there."""
    parts = [
        (ours.actor, theirs.mlp_extractor.policy_net),
        (ours.critic, theirs.mlp_extractor.value_net),
        (ours.heads["action"].output, theirs.action_net),
        (ours.value_head, theirs.value_net),
    ]
    found = [pair for own, other in parts for pair in zip(own.parameters(), other.parameters(), strict=True)]
    found += [(ours.heads["action"].log_std, theirs.log_std)] if hasattr(theirs, "log_std") else []
    assert len(found) == len(list(ours.parameters())) == len(list(theirs.parameters()))
    return found


@pytest.mark.parametrize("passes", [1, 4])
@pytest.mark.parametrize("action_space", [Discrete(3), Box(-1, 1, (2,))])
def test_advantages_losses_and_new_weights_are_equal(action_space, passes):
    """One minibatch a pass. From the second pass on, the clip is at work."""
    envs = DummyVecEnv([lambda index=index: Scripted(index, action_space) for index in range(ENVS)])
    sizes = {"n_steps": STEPS, "batch_size": ENVS * STEPS, "n_epochs": passes}
    peer = sb3.PPO("MlpPolicy", envs, ent_coef=0.02, vf_coef=0.7, device="cpu", **sizes, **SETTINGS, **DISCOUNTS)
    batches = []

    class Start(Callback):
        def on_fit_start(self, trainer, module):
            for own, other in pairs(module.policy, peer.policy):
                own.data = other.data.add_(torch.randn_like(other), alpha=0.1).clone()

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            batches.append(batch)

    indices, raw = iter(range(ENVS)), {"normalize_observations": False, "normalize_values": False}
    network = {"hidden_sizes": [64, 64], "activation": "tanh", "layer_norm": False}
    model = PPO(entropy_coef=0.02, value_coef=0.7, anneal=False, network=network, **raw, **SETTINGS)
    sizes = {"num_envs": ENVS, "rollout_steps": STEPS, "passes": passes, "num_minibatches": 1, "total_steps": 1}
    row = train(
        model, Start(), env=lambda: Scripted(next(indices), action_space), **sizes, **DISCOUNTS
    ).callback_metrics

    # The peer rolls its own envs, and works out everything itself. Only its draws are replaced, by ours.
    batch = batches[0]
    seen, drawn = batch.step.obs["obs"][0], batch.action["action"][0]

    def place(obs):
        distances, index = torch.cdist(torch.as_tensor(obs), seen, p=1).min(1)
        assert (distances == 0).all()
        return index

    def forward(obs):
        values, log_prob, _ = peer.policy.evaluate_actions(obs, drawn[place(obs)])
        return drawn[place(obs)], values, log_prob

    peer.policy.forward = forward
    peer.learn(ENVS * STEPS)

    buffer, logged = peer.rollout_buffer, peer.logger.name_to_value
    order, advantages = place(buffer.observations), torch.as_tensor(buffer.advantages).flatten()
    assert buffer.episode_starts.sum() >= 3 * ENVS  # so every env was both cut and ended
    for ours, theirs in [
        (batch.log_prob, buffer.log_probs),
        (batch.value, buffer.values),
        (batch.target, buffer.returns),
        (batch.target - batch.value, advantages),
        (batch.advantage, (advantages - advantages.mean()) / advantages.std()),
    ]:
        torch.testing.assert_close(ours[0, order], torch.as_tensor(theirs).flatten(), atol=1e-5, rtol=1e-5)
    assert [
        row[name].item() for name in ("loss/policy", "loss/value", "loss/entropy", "ppo/clip_fraction")
    ] == pytest.approx(
        [
            logged["train/policy_gradient_loss"],
            logged["train/value_loss"],
            -logged["train/entropy_loss"],
            logged["train/clip_fraction"],
        ],
        rel=1e-5,
        abs=1e-6,
    )
    assert (row["ppo/clip_fraction"] > 0.1) == (passes > 1) and row["ppo/grad_norm"] > SETTINGS["max_grad_norm"]
    for own, other in pairs(model.policy, peer.policy):
        torch.testing.assert_close(own, other, atol=2e-5, rtol=0)  # they moved by about 0.01 a pass
