import random

import numpy as np
import pytest

from lit_ppo.envs.make import EnvMaker
from lit_ppo.features.agents.env import JointEnv
from lit_ppo.support.errors import BadInput
from tests import toy_teams


def play(env):
    results = [env.reset(seed=0)]
    while len(results) == 1 or not any(results[-1][2:4]):
        results.append(env.step(dict.fromkeys(env.action_space, 0)))
    return results


def column(results, name):
    return [result[0][name].tolist() for result in results]


@pytest.mark.parametrize("truncate", [False, True])
def test_agents_keep_their_slots_as_they_join_and_leave(truncate):
    results = play(JointEnv(toy_teams.Crew([(0, 3), (1, 2)], truncate), with_state=True))
    assert column(results, "@active") == [[1, 0], [1, 1], [1, 0], [0, 0]]
    assert column(results, "@first") == [[1, 0], [0, 1], [0, 0], [0, 0]]
    assert column(results, "@reward") == [[0, 0], [1, 0], [2, 4], [3, 0]]
    assert column(results, "@truncated" if truncate else "@terminated") == [[0, 0], [0, 0], [0, 1], [1, 0]]
    assert column(results, "@state") == [[0], [10], [20], [30 * truncate]]
    last = [1, 2] if truncate else [0, 0]
    assert [result[0]["@agents"]["crew_1"].tolist() for result in results] == [[0, 0], [1, 1], last, [0, 0]]
    assert [result[1:4] for result in results[1:]] == [(1, 0, 0), (6, 0, 0), (3, not truncate, truncate)]


def test_an_episode_ends_even_if_the_env_still_lists_its_agents():
    class Untidy(toy_teams.Crew):
        def step(self, actions):
            result, self.agents = super().step(actions), self.possible_agents
            return result

    assert len(play(JointEnv(Untidy([(0, 2)], truncate=True), with_state=False))) == 3


@pytest.mark.parametrize("form", [lambda masks: masks, property])
def test_masks_may_come_from_a_method_or_an_attribute(form):
    masked = type("Masked", (toy_teams.Crew,), {"action_masks": form(lambda _: {"crew_1": [1, 0]})})
    assert play(JointEnv(masked(), with_state=False))[0][1]["action_mask"].tolist() == [1, 1, 1, 0, 1, 1]


class Hidden(toy_teams.Crew):
    def reset(self, seed=None, options=None):
        self.own = random.Random(seed)
        result = super().reset(seed)
        del self.rng
        return result

    def observe(self, i):
        return np.array([i, self.own.random()], np.float32)


@pytest.mark.parametrize("env", [Hidden, "tests.toy_teams.Mixed", "mpe2.simple_spread_v4"])
def test_episodes_differ_but_follow_from_the_first_seed_wherever_the_env_keeps_its_generator(env):
    def starts():
        joint = EnvMaker(env, {}).make()
        return [repr(joint.reset(seed=seed)[0]["@agents"]) for seed in (3, None, None)]

    assert starts() == starts() and len(set(starts())) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reward": lambda *_: [1, 2]}, "the agent 'crew_0' gave the reward"),
        ({"info": lambda *_: {"action_mask": [1]}}, "For the agent 'crew_0': The action mask has 1 entries"),
        ({"step": lambda *_: ({}, {}, {}, {})}, "step must return"),
        ({"step": lambda *_: ({},) * 5}, "'crew_0' is in env.agents, but has no observation"),
        ({"observation_space": None}, "must have possible_agents, observation_space"),
        ({"action_space": lambda *_: 2}, "'crew_0' must have Gymnasium spaces"),
        ({"reset": lambda _, seed=None: None}, "must have PettingZoo's reset"),
        ({"reset": lambda *_, **__: ({}, {}), "state": None}, "in env.agents, from its reset on"),
        ({"action_masks": lambda _, agent: [1, 1]}, "must take no argument"),
        ({"action_masks": lambda _: [[1, 1]] * 3}, "must give a dict by agent, not a list"),
        ({"state": lambda _: {"a": 1}}, "needs a state_space"),
    ],
)
def test_an_env_that_breaks_the_api_is_told_how(change, cause):
    with pytest.raises(BadInput, match=cause):
        play(JointEnv(type("Broken", (toy_teams.Crew,), change)(), with_state=True))
