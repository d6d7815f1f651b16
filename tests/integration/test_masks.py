import pytest
import torch

from lit_ppo import load_agent
from lit_ppo.support.errors import BadInput
from tests import toy_envs
from tests.helpers import TINY, Spy, fit, rows, train


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_an_env_that_raises_on_an_illegal_action_never_does_in_training_evaluation_or_deployment(source):
    picky = f"--data.env tests.toy_envs.Picky --data.env_kwargs.source {source}"
    fit(f"{TINY} {picky} --config overlays/gru --data.total_steps 96 --run_dir run")
    assert "eval/return" in rows("run")[-1]
    agent, env = load_agent("run/checkpoints/last.ckpt"), toy_envs.Picky(source, length=100)
    observation, info = env.reset(seed=0)
    taken = set()
    for step in range(100):
        info = {"action_mask": env.action_masks()} if source == "method" else info
        taken.add(action := agent.act(observation, info, deterministic=step % 2))
        observation, _, _, _, info = env.step(action)
    assert taken == {-1, 0, 1, 2}


def test_an_agent_refuses_a_missing_mask_and_an_empty_one():
    train(env=toy_envs.Picky, rollout_steps=4, total_steps=1).save_checkpoint("a.ckpt")
    agent = load_agent("a.ckpt")
    for info in (None, {}):
        with pytest.raises(BadInput, match="trained with action masks"):
            agent.act([0, 0], info)
    with pytest.raises(BadInput, match="no legal choice"):
        agent.act([0, 0], {"action_mask": [0] * 4})


def test_of_stacked_frames_the_newest_mask_counts():
    stack = {"class_path": "gymnasium.wrappers.FrameStackObservation", "stack_size": 3}
    data = {"env": toy_envs.Picky, "env_kwargs": {"source": "observation"}, "wrappers": [stack]}
    train(None, spy := Spy(), rollout_steps=8, total_steps=1, **data)
    step = spy.batches[0][0].step
    assert torch.equal(step.action_mask, step.obs["action_mask"][..., -1, :].bool())
