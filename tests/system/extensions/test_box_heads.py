import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

from lit_ppo import load_agent
from tests.helpers import TINY, assert_same_run, cli, fit, rows

HEADS = pytest.mark.parametrize("head", ["beta", "squashed", "gsde", "bins"])


@HEADS
def test_a_head_solves_pendulum_and_exports(head):
    quiet = "--evaluation.every_steps 1000000 --evaluation.episodes 100 --evaluation.num_envs 50 --wandb.mode disabled"
    fit(f"--config pendulum --model.network.head {head} {quiet} --run_dir run")
    assert rows("run")[-1]["eval/return"] > -200  # a random policy gets -1,200, and the best about -150
    cli("export --ckpt_path run/checkpoints/last.ckpt --output policy.onnx")
    agent, session = load_agent("run/checkpoints/last.ckpt"), onnxruntime.InferenceSession("policy.onnx")
    seen = np.stack([gym.make("Pendulum-v1").reset(seed=seed)[0] for seed in range(8)])
    (actions,) = session.run(None, {session.get_inputs()[0].name: seen})
    np.testing.assert_allclose(actions, [agent.act(obs) for obs in seen], atol=1e-4)


@HEADS
def test_a_head_resumes_exactly_with_the_robot_recipe_memory_and_self_imitation(head):
    replay = "--data.replay '{admit: all, min_size: 1, batch_size: 8, updates: 2}'"
    env = "--data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 7"
    options = f"--config overlays/robot --config overlays/gru {TINY} {env} {replay} --model.network.head {head}"
    fit(f"{options} --run_dir whole")
    fit(f"{options} --run_dir run --trainer.max_epochs 3")
    fit(f"{options} --run_dir run")
    assert_same_run("whole", "run")
