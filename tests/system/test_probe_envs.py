"""Learning to solve tiny envs whose right values and actions are known."""

import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, flatten

from lit_ppo import PPO
from tests import toy_envs
from tests.helpers import train

PROBE = {"num_envs": 4, "rollout_steps": 25, "passes": 4, "num_minibatches": 2, "total_steps": 5000, "gamma": 0.9}


def probe(env, model=None, **data):
    model = PPO(learning_rate=0.01, **(model or {}))
    train(model, env=env, **PROBE | data)
    return model.agent()


@pytest.mark.parametrize("normalize_values", [False, True])
def test_a_time_limit_is_not_the_end_of_the_world(normalize_values):
    options = {"normalize_values": normalize_values}
    cut = probe(toy_envs.Constant, options, env_kwargs={"truncate": True})
    assert cut.value([1.0]) == pytest.approx(1 / (1 - 0.9), abs=0.3)
    ended = probe(toy_envs.Constant, options, env_kwargs={"truncate": False})
    assert 2 < ended.value([1.0]) < 4.1  # 4.1 is the return from the first of the five steps


@pytest.mark.parametrize(
    ("model", "data"), [({"normalize_values": False}, {}), ({}, {}), ({"huber_delta": 1}, {"normalize_rewards": True})]
)
def test_values_are_discounted_and_in_raw_reward_units(model, data):
    agent = probe(toy_envs.PaysAtTheEnd, model, gamma=0.5, **data)
    assert [agent.value([t]) for t in range(3)] == pytest.approx([0.25, 0.5, 1], abs=0.03)


@pytest.mark.parametrize("shared", [False, True])
def test_a_discrete_policy_is_learnt(shared):
    agent = probe(toy_envs.Sign, {"network": {"shared": shared}}, total_steps=1500)
    assert [agent.act([-1.0]), agent.act([1.0])] == [0, 1]
    assert agent.value([1.0]) == pytest.approx(1, abs=0.1)


def test_a_continuous_policy_is_learnt():
    agent = probe(toy_envs.Aim)
    assert [agent.act([x])[0] for x in (-1.0, 1.0)] == pytest.approx([130, 170], abs=4)


@pytest.mark.parametrize(
    ("space", "memory", "best"),
    [
        (Box(-1, 1, (2, 3)), "lstm", [[1, -1, 1], [1, -1, -1]]),
        (Dict(kind=Discrete(3), force=Box(-1, 1, (2,))), None, {"kind": 2, "force": [1, -1]}),
    ],
)
def test_every_part_of_a_shaped_or_nested_action_is_learnt(space, memory, best):
    class Agreeing(toy_envs.Constant):
        """Pays the action's dot product with the best one."""

        action_space = space

        def reward(self, action):
            return float(flatten(space, action) @ flatten(space, best))

    network = {"hidden_sizes": [8]} | ({"memory": memory, "memory_size": 4} if memory else {})
    agent = probe(Agreeing, {"network": network}, num_envs=8, rollout_steps=16, passes=2, total_steps=640, gamma=0)
    assert np.sign(flatten(space, agent.act([1.0]))).tolist() == flatten(space, best).tolist()


def test_the_entropy_bonus_keeps_the_policy_random():
    entropy = {}
    for coef in (0, 10):
        trainer = train(PPO(learning_rate=0.01, entropy_coef=coef), env=toy_envs.Sign, **PROBE | {"total_steps": 1500})
        entropy[coef] = trainer.callback_metrics["loss/entropy"].item()
    assert entropy[0] < 0.3 and entropy[10] > 0.95 * math.log(2)


@pytest.mark.parametrize(("cell", "low", "high"), [("gru", 0.95, 1), ("lstm", 0.95, 1), (None, 0.35, 0.65)])
def test_recall_is_solved_with_memory_and_stays_at_chance_without(cell, low, high):
    model = PPO(
        learning_rate=0.01, network={"hidden_sizes": [16]} | ({"memory": cell, "memory_size": 16} if cell else {})
    )
    sizes = {"num_envs": 16, "rollout_steps": 32, "passes": 4, "num_minibatches": 2, "total_steps": 10_000}
    trainer = train(model, env=toy_envs.Recall, env_kwargs={"length": 6}, **sizes)
    assert low <= trainer.callback_metrics["episode/return"] <= high

    agent, answers = model.agent(), []
    for cue in (-1, 1):
        agent.reset()
        answers.append([agent.act([x]) for x in (cue, 0, 0, 0, 0, 0)][-1])
    assert (answers == [0, 1]) if cell else (answers[0] == answers[1])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 64, 64), "uint8"), ((64, 64, 3), "uint8"), ((7, 7, 3), "uint8"), ((4,) * 2, "float64")]
)
def test_images_grids_and_tables_are_learnt_from(shape, dtype):
    sizes = {"rollout_steps": 8, "passes": 2, "num_minibatches": 2, "total_steps": 1280}
    model = PPO(network={"shared": True})
    trainer = train(model, env=toy_envs.BrightSide, env_kwargs={"shape": shape, "dtype": dtype}, **sizes)
    assert trainer.callback_metrics["episode/return"] > 0.8
