"""`examples/from_sb3.py`, against Stable-Baselines3's own actions, values and probabilities."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from examples.from_sb3 import convert
from lit_ppo import BadInput, load_agent
from tests.helpers import ROOT, cli, fit, rows, run, step_of

SMALL = "--data.num_envs 2 --data.rollout_steps 16 --data.total_steps 64 --evaluation.episodes 0 --wandb.mode disabled"


def with_actions(space):
    env = gym.wrappers.TransformAction(gym.make("CartPole-v1"), lambda action: 0, space)
    return gym.wrappers.TimeLimit(env, 20)


def uneven():
    return with_actions(Box(np.array([0, -300], "f4"), np.array([3, 100], "f4")))


def choices():
    return with_actions(MultiDiscrete([3, 4]))


def bits():
    return with_actions(MultiBinary(3))


def trained(env, **policy):
    """With large output weights, so that the actions depend on the observations."""
    theirs = stable_baselines3.PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, policy_kwargs=policy).learn(64)
    theirs.policy.action_net.weight.data.normal_(std=0.5)
    theirs.save("model.zip")
    return theirs


@pytest.mark.parametrize(
    ("env", "policy"),
    [
        ("Acrobot-v1", {}),
        ("Pendulum-v1", {"net_arch": {"pi": [5], "vf": [7, 3]}, "activation_fn": torch.nn.ReLU}),
        (uneven, {"log_std_init": -1}),
        (choices, {"net_arch": []}),
        (bits, {}),
    ],
)
def test_it_acts_the_same_and_trains_on(env, policy):
    made = gym.make(env) if isinstance(env, str) else env()
    name = env if isinstance(env, str) else f"{__name__}.{env.__name__}"
    theirs = trained(made, **policy)
    convert("model.zip", name, "out.ckpt")
    agent = load_agent("out.ckpt")
    observations = np.random.default_rng(0).normal(size=(200, *made.observation_space.shape)).astype("f4")
    actions = theirs.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose([agent.act(observation) for observation in observations], actions, atol=1e-4)
    assert len(np.unique(actions, axis=0)) > 1

    values, _, entropy = theirs.policy.evaluate_actions(torch.tensor(observations), torch.tensor(actions))
    output, scaler = agent.policy(step_of(observations), None), agent.policy.heads["action"].scaler
    torch.testing.assert_close(output.value, values[:, 0])
    torch.testing.assert_close(
        output.distribution.entropy() + (scaler.radius.log().sum() if scaler.is_box else 0), entropy
    )

    fit(f"--data.env {name} --init_from out.ckpt {SMALL} --run_dir new")
    assert len(rows("new")) == 2


def test_the_script_with_vec_normalize():
    envs = VecNormalize(make_vec_env("Pendulum-v1"))
    theirs = trained(envs)
    envs.save("statistics.pkl")
    with pytest.raises(BadInput, match="--vec_normalize"):
        convert("model.zip", "Pendulum-v1", "out.ckpt")
    with pytest.raises(BadInput, match="unlike CartPole-v1"):
        convert("model.zip", "CartPole-v1", "out.ckpt", "statistics.pkl")
    script = str(ROOT / "examples/from_sb3.py")
    run([sys.executable, script, "model.zip", "Pendulum-v1", "out.ckpt", "--vec_normalize", "statistics.pkl"])

    agent, observations = load_agent("out.ckpt"), np.random.default_rng(0).normal(size=(50, 3)).astype("f4")
    actions = theirs.predict(envs.normalize_obs(observations), deterministic=True)[0]
    np.testing.assert_allclose([agent.act(observation) for observation in observations], actions, atol=1e-4)
    cli("test --ckpt_path out.ckpt --episodes 1")
    fit(f"--ckpt_path out.ckpt {SMALL} --run_dir resumed")
    assert len(rows("resumed")) == 2
