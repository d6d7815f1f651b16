"""The policy sees text, the order of items, and which node is which."""

from itertools import count

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, OneOf, Sequence, Text, Tuple

from lit_ppo import PPO, BadInput, load_agent
from tests import toy_teams
from tests.helpers import train

SIZES = {"num_envs": 4, "rollout_steps": 32, "total_steps": 768, "passes": 4, "num_minibatches": 2}
RING = np.array([[0, 1], [1, 2], [2, 3], [3, 0]])
# For each space, observations whose index is the right answer.
QUIZZES = {
    "a goal": (Dict(view=Discrete(1), goal=Text(5)), [{"view": 0, "goal": own} for own in ("left", "right")]),
    "word order": (Text(20), ["red before blue", "blue before red"]),
    "the end of a long text": (Tuple([Text(900)]), [("and so on " * 80 + own,) for own in ("yes", "no")]),
    "spaces": (Text(3), ["x  ", " x ", "  x"]),
    "lines": (Sequence(Text(3)), [("a", "b"), ("b", "a")]),
    "items with text": (Sequence(Dict(name=Text(3))), [({"name": "cat"},), ({"name": "dog"},)]),
    "an option of text": (OneOf([Text(3), Discrete(2)]), [(0, "yes"), (0, "no")]),
    "two items": (Sequence(Box(0, 1, (1,)), stack=True), [np.float32([[0], [1]]), np.float32([[1], [0]])]),
    "a permutation": (Sequence(Discrete(3)), [(0, 1, 2), (0, 2, 1), (1, 0, 2)]),
    "a marked node": (Graph(Discrete(2), None), [GraphInstance(own, None, RING) for own in np.eye(4, dtype=int)]),
}


class Quiz(gym.Env):
    def __init__(self, name):
        self.observation_space, self.questions = QUIZZES[name]
        self.action_space = Discrete(len(self.questions))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers(len(self.questions))
        return self.questions[self.answer], {}

    def step(self, action):
        return self.questions[0], float(action == self.answer), True, False, {}


def answers(env, name, network=None, **data):
    model = PPO(network=network or {})
    train(model, env=env, env_kwargs={"name": name}, max_items=4, **SIZES | data).save_checkpoint("quiz.ckpt")
    return list(map(load_agent("quiz.ckpt").act, QUIZZES[name][1]))


@pytest.mark.parametrize("name", QUIZZES)
def test_the_policy_learns_from_it(name):
    assert answers(Quiz, name) == list(range(len(QUIZZES[name][1])))


def test_text_comes_through_workers_and_from_a_vector_env():
    def vector(num_envs, name):
        return gym.vector.SyncVectorEnv([lambda: Quiz(name)] * num_envs, autoreset_mode="SameStep")

    assert answers(Quiz, "a goal", vectorization="async", num_workers=1) == answers(vector, "a goal") == [0, 1]


def test_a_set_has_no_order():
    assert len(set(answers(Quiz, "two items", {"ordered": False}, total_steps=128))) == 1


def test_agents_that_come_and_go_each_see_their_text():
    class Talkers(toy_teams.Crew):
        def observation_space(self, agent):
            return Dict(heard=Text(3))

        def observe(self, i):
            return {"heard": str(self.rng.choice(["yes", "no"]))}

    train(model := PPO(), env=Talkers, multi_agent={"method": "ippo"}, **SIZES | {"total_steps": 256})
    values = [model.agent().value({"crew_0": {"heard": heard}})["crew_0"] for heard in ("yes", "no")]
    assert values[0] != values[1]


@pytest.mark.parametrize(
    ("env", "is_seen"),
    [("MiniGrid-Empty-5x5-v0", False), ("MiniGrid-Fetch-5x5-N2-v0", True), ("BabyAI-GoToLocalS5N2-v0", True)],
)
def test_a_mission_is_seen_unless_its_space_holds_only_one(env, is_seen):
    train(model := PPO(), env=env, **SIZES | {"total_steps": 1})
    assert ("mission/@words" in model.policy.spec.leaves) == is_seen


def test_a_mission_that_changes_though_its_space_holds_only_one_is_refused():
    def vary(env):
        numbers = count()
        return gym.wrappers.TransformObservation(env, lambda obs: obs | {"mission": f"go {next(numbers)}"}, None)

    with pytest.raises(BadInput, match="ordered_placeholders"):
        train(env="MiniGrid-Empty-5x5-v0", env_kwargs={"max_steps": 5}, wrappers=[vary], **SIZES)


def test_a_value_that_is_no_text_is_refused_by_name():
    train(model := PPO(), env=Quiz, env_kwargs={"name": "a goal"}, **SIZES | {"total_steps": 1})
    with pytest.raises(BadInput, match="'goal' must be text, not 7"):
        model.agent().act({"view": 0, "goal": 7})
