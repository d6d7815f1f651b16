import warnings

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from lit_ppo import load_agent
from lit_ppo.support.errors import BadInput
from lit_ppo.core.masks import MaskLayout
from tests import toy_envs
from tests.helpers import TINY, Spy, fit, rows, train

HYBRID = Dict(force=Box(-1, 1, (1,)), kind=Discrete(2), pair=MultiDiscrete([1, 2]))


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (HYBRID, [True, False, True, True, True]),
        (HYBRID, {"kind": np.array([1, 0], np.int8), "pair": ([1], [1.0, 1.0])}),
        (HYBRID, {"kind": torch.tensor([1, 0]), "force": None}),
        (MultiDiscrete([2, 3]), (np.array([1, 0]), np.array([1, 1, 1]))),
        (Tuple([Discrete(2), Box(0, 1), Discrete(3)]), ([1, 0], None, None)),
    ],
)
def test_flat_and_structured_masks_give_one_row(space, mask):
    assert MaskLayout(space).row(mask).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1], "has 2 entries.*has 5 choices"),
        ([0, 0, 0, -np.inf, 0], "only true or 1"),
        ({"knid": [1, 1]}, "'knid'"),
        (([1], [1, 1], [1, 1]), r"parts of \[1, 2, 2\] entries.*\[2, 1, 2\]"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(mask, message):
    with pytest.raises(BadInput, match=message):
        MaskLayout(HYBRID).row(mask)


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_an_env_that_raises_on_an_illegal_action_never_does_in_training_evaluation_or_deployment(source):
    fit(f"{TINY} --data.env tests.toy_envs.Picky --data.env_kwargs.source {source} --config overlays/gru --run_dir run")
    assert "eval/return" in rows("run")[-1]
    agent, env = load_agent("run/checkpoints/last.ckpt"), toy_envs.Picky(source, length=100)
    observation, info = env.reset(seed=0)
    taken = set()
    for step in range(100):
        info = {"action_mask": env.action_masks()} if source == "method" else info
        taken.add(action := agent.act(observation, info, deterministic=step % 2))
        observation, _, _, _, info = env.step(action)
    assert taken == {-1, 0, 1, 2}


def test_an_agent_warns_once_without_a_mask_and_refuses_an_empty_one():
    train(env=toy_envs.Picky, rollout_steps=4, total_steps=1).save_checkpoint("a.ckpt")
    agent = load_agent("a.ckpt")
    with warnings.catch_warnings(record=True, action="always") as caught:
        agent.act([0, 0]), agent.act([0, 0])
    assert ["trained with action masks" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(BadInput, match="no legal choice"):
        agent.act([0, 0], {"action_mask": [0] * 4})


def test_of_stacked_frames_the_newest_mask_counts():
    stack = {"class_path": "gymnasium.wrappers.FrameStackObservation", "stack_size": 3}
    data = {"env": toy_envs.Picky, "env_kwargs": {"source": "observation"}, "wrappers": [stack]}
    train(None, spy := Spy(), rollout_steps=8, total_steps=1, **data)
    step = spy.batches[0][0].step
    assert torch.equal(step.action_mask, step.obs["action_mask"][..., -1, :].bool())
