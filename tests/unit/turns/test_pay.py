"""A game is trained on what `last()` pays, or refused if its `rewards` say something else."""

from collections import Counter

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from pettingzoo import AECEnv
from pettingzoo.classic import connect_four_v3, rps_v2
from pettingzoo.utils import BaseWrapper, OrderEnforcingWrapper

from lit_ppo import BadInput
from lit_ppo.envs.make import EnvMaker
from lit_ppo.features.agents.joint import REWARD, TURN


class Game(AECEnv):
    """Two players move twice each. Move n pays its player n, and the last one also takes 10 from the other."""

    metadata, possible_agents = {"name": "game"}, ["a", "b"]

    def __init__(self, habit):
        self.habit = habit

    def observation_space(self, agent):
        return Discrete(2)

    action_space = observation_space

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += 1
        paid = {mover: self.moves} | ({"a": -10} if self.moves == 4 else {})
        if self.habit != "running total":
            self._cumulative_rewards[mover] = 0
        if self.habit not in ("stale", "stale in both"):
            self._clear_rewards()
        if self.habit != "only last" and (self.habit != "outcome in both" or self.moves == 4):
            self.rewards.update(paid)
        if self.habit != "only rewards":
            for agent, reward in (self.rewards if self.habit == "stale in both" else paid).items():
                self._cumulative_rewards[agent] += reward
        self.agent_selection = self.agents[self.moves % 2]
        self.terminations = dict.fromkeys(self.agents, self.moves == 4)


class Doubled(BaseWrapper):
    def last(self, observe=True):
        obs, reward, *rest = self.env.last(observe)
        return obs, 2 * reward, *rest


def by_pettingzoos_loop(game):
    totals = Counter()
    game.reset(seed=0)
    for agent in game.agent_iter():
        _, reward, terminated, truncated, _ = game.last()
        totals[agent] += reward
        game.step(None if terminated or truncated else game.possible_agents.index(agent))
    return [totals[agent] for agent in game.possible_agents]


def as_trained_on(make, **options):
    """Return each player's total in a second game, which shows what the first one has left behind."""
    env = EnvMaker(make, {}, **options).make()
    for _ in range(2):
        (obs, _), totals, ended = env.reset(seed=0), 0, False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(dict.fromkeys(env.action_space, int(obs[TURN])))
            assert reward == obs[REWARD].sum()
            totals, ended = totals + obs[REWARD], terminated or truncated
    return np.asarray(totals).tolist()


@pytest.mark.parametrize("habit", ["sound", "only last", "only rewards"])
def test_each_move_is_paid_once_wherever_the_game_says_so(habit):
    assert as_trained_on(lambda: OrderEnforcingWrapper(Game(habit))) == [1 + 3 - 10, 2 + 4]


@pytest.mark.parametrize(
    "make", [lambda: Game("stale in both"), lambda: Doubled(Game("only last")), rps_v2.env, connect_four_v3.env]
)
def test_the_totals_are_those_of_pettingzoos_loop(make):
    assert as_trained_on(make) == by_pettingzoos_loop(make())


@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (lambda: Game("stale"), "'a' 1, but .* add up to 2"),
        (lambda: Game("running total"), "'a' -6, but .* add up to -7"),
        (lambda: Game("outcome in both"), "'a' 1, but .* add up to 0"),
        (lambda: Doubled(Game("sound")), "'a' 2, but .* add up to 1"),
    ],
)
def test_a_game_that_pays_differently_in_the_two_is_refused(make, difference):
    with pytest.raises(BadInput, match=rf"last\(\) paid the player {difference}"):
        as_trained_on(make)


def test_a_policy_that_was_trained_on_such_a_games_rewards_is_scored_on_them():
    assert as_trained_on(lambda: Game("running total"), is_for_scoring=True) == [-6, 6]


def test_what_a_reset_pays_is_no_disagreement():
    class Blinds(Game):
        def reset(self, seed=None, options=None):
            super().reset()
            self.rewards = {"a": -1, "b": -2}
            self._accumulate_rewards()

    assert as_trained_on(lambda: Blinds("sound")) == [-6, 6]
