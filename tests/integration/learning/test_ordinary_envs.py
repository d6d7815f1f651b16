"""Ordinary ways to write and name an env train, and a mistake is described in the user's terms."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics
from pettingzoo.utils import BaseParallelWrapper

from lit_ppo import BadInput, Roller
from lit_ppo.envs.make import EnvMaker
from lit_ppo.runs.storage.trust import check_trusted
from tests.helpers import Spy, train
from tests.slipping_envs import Agents, Task, make_envs, roll
from tests.toy_envs import Counter
from tests.toy_teams import Crew

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "num_minibatches": 1, "total_steps": 16}


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("top_game.py", "from tests.toy_games import Higher as env"),
        ("top_crew.py", "from tests.toy_teams import Crew as parallel_env"),
        ("top_package/__init__.py", "from tests.toy_envs import Counter as env"),
    ],
)
def test_a_module_that_is_in_no_package_trains(file, source):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(source)
    assert train(env=Path(file).parts[0].removesuffix(".py"), **SMALL).model.is_finished


def test_an_id_without_its_version_is_not_taken_for_a_file_or_a_folder():
    Path("CartPole.py").write_text("raise SystemExit")
    with pytest.warns(UserWarning, match="latest versioned"):
        assert EnvMaker("CartPole", {}).make().spec.id == "CartPole-v1"


def test_a_module_with_no_env_function_is_told_what_to_name():
    Path("mine.py").write_text("")
    with pytest.raises(BadInput, match=r"no function called env or parallel_env.* mine\.MyEnv"):
        EnvMaker("mine", {}).make()


@pytest.mark.parametrize(("name", "with_own_files"), [("this", True), ("mine", False)])
def test_a_file_needs_trust_to_name_a_module_that_is_not_the_users(name, with_own_files):
    Path("mine.py").write_text("raise SystemExit")
    with pytest.raises(BadInput, match="--trust"):
        check_trusted(Path("downloaded"), {"data": {"env": name}}, with_own_files)


class NoOptions(Counter):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NoArguments(Counter):
    def reset(self):
        return super().reset()


class Unaware(gym.Wrapper):
    def reset(self, seed=None):
        return self.env.reset(seed=seed)


class CrewWithoutOptions(Crew):
    def reset(self, seed=None):
        return super().reset(seed)


@pytest.mark.parametrize(
    ("env", "wrappers", "length"),
    [
        (NoOptions, [], 3),
        (NoOptions, [RecordEpisodeStatistics], 3),
        (lambda: RecordEpisodeStatistics(NoArguments()), [], 3),
        (Counter, [Unaware, RecordEpisodeStatistics], 3),
        (lambda: SyncVectorEnv([NoOptions] * 2), [], 3),
        (CrewWithoutOptions, [BaseParallelWrapper], 5),
    ],
)
def test_a_reset_that_takes_no_options_trains(env, wrappers, length):
    train(None, spy := Spy(), env=env, wrappers=wrappers, **SMALL)
    assert spy.rows[-1]["episode/length"] == length


def test_such_a_reset_is_named_if_it_would_lose_options():
    roller = Roller(EnvMaker(NoOptions, {}, [RecordEpisodeStatistics]).vector(1), print)
    roller.reset_options = {"level": 2}
    with pytest.raises(BadInput, match=r"NoOptions\.reset takes no options, so it cannot be given level"):
        roller.reset()


def changing(base, place, value):
    """Return a wrapper that replaces one of the five results of a step."""

    class Changed(base):
        def step(self, action):
            result = list(super().step(action))
            result[place] = value
            return result

    return Changed


@pytest.mark.parametrize(
    ("env", "wrapper", "words"),
    [
        (Task, changing(gym.Wrapper, 1, [1.0, 0.0]), r"reward \[1\.0, 0\.0\]"),
        (Task, changing(gym.Wrapper, 1, {"red": 1.0}), r"reward \{'red': 1\.0\}"),
        (Task, changing(gym.Wrapper, 2, np.zeros(3, bool)), "terminated flag"),
        (lambda: SyncVectorEnv([Task] * 2), changing(VectorWrapper, 1, np.ones((2, 3))), r"shape \(2, 3\)"),
    ],
)
def test_several_agents_in_one_gymnasium_env_are_sent_to_pettingzoo(env, wrapper, words):
    with pytest.raises(BadInput, match=f"{words}.* several agents, write the env as a PettingZoo ParallelEnv"):
        roll(EnvMaker(env, {}, [wrapper]).vector(2))


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (partial(Task, show=lambda _: [0, 0]), r"the observation of the agent '7' has shape \(2,\)"),
        (partial(Task, Dict(arm=Box(0, 1, (1,))), lambda _: {"arm": None}), "the entry 'arm' of the agent '7' is None"),
    ],
)
def test_an_agents_observation_is_named_as_the_env_gave_it(task, words):
    with pytest.raises(BadInput, match=words):
        roll(EnvMaker(lambda: Agents(task()), {}).vector(2))


def test_a_batchs_shape_is_not_passed_off_as_its_spaces():
    envs = changing(VectorWrapper, 0, np.zeros((2, 3)))(make_envs("vector"))
    with pytest.raises(BadInput, match=r"shape \(2, 3\), but its space has shape \(1,\), so a batch of 2 needs"):
        roll(envs)
