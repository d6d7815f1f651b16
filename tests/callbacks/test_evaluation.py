import pytest
from gymnasium.vector import AutoresetMode

from lit_ppo.runtime.callbacks.evaluation import Evaluation
from lit_ppo.envs.make import EnvMaker
from tests import toy_envs
from tests.helpers import TINY, assert_equal, checkpoint, fit, make_policy, rows


def returns(env, envs, kwargs=None, seed=0, **options):
    scores = Evaluation(**options).scores(make_policy(toy_envs.Sign), EnvMaker(env, kwargs or {}), envs, seed)
    return [score.reward for score in scores]


@pytest.mark.parametrize("envs", [1, 2, 3, 4, 10, 16])
def test_short_episodes_are_not_favoured(envs):
    assert sorted(returns(toy_envs.LengthBySeed, envs)) == [1] * 5 + [100] * 5


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_nor_in_a_users_vector_env_of_a_fixed_size(mode):
    assert sum(returns(lambda: toy_envs.vector(mode, 4, toy_envs.LengthBySeed), 8)) / 10 == 50.5


def test_episodes_differ_but_are_the_same_ones_however_many_envs_run_them():
    class Lottery(toy_envs.Counter):
        def reward(self, action):
            return self.np_random.random()

    alone = returns(Lottery, 1)
    assert alone == returns(Lottery, 4) != returns(Lottery, 4, seed=1) and len(set(alone)) == 10


def test_actions_are_greedy_unless_asked():
    class PaysTheAction(toy_envs.Constant):
        def reward(self, action):
            return float(action)

    assert set(returns(PaysTheAction, 4, {"length": 100})) in ({0}, {100})
    assert all(30 < total < 70 for total in returns(PaysTheAction, 4, {"length": 100}, deterministic=False))


def test_an_endless_episode_is_cut_with_a_message_and_training_goes_on(capsys):
    endless = "--data.env tests.toy_envs.Constant --data.env_kwargs.length 1e9"
    fit(f"{TINY} --run_dir run {endless} --evaluation.max_steps 37")
    assert [row["eval/return"] for row in rows("run")] == [37] * 10
    assert "2 of 2 evaluation episodes were cut at evaluation.max_steps = 37" in capsys.readouterr().out


def test_it_runs_every_so_many_steps_and_at_the_end():
    fit(f"{TINY} --run_dir run --evaluation.every_steps 120")
    assert [row["env_steps"] for row in rows("run") if "eval/return" in row] == [128, 256, 320]


@pytest.mark.parametrize("env", ["Pendulum-v1", "tests.toy_envs.GlobalRandom"])
def test_training_and_its_statistics_are_the_same_with_it_on_and_off(env):
    options = f"{TINY} --data.env {env} --data.normalize_rewards true --evaluation.deterministic false"
    fit(f"{options} --run_dir on")
    fit(f"{options} --run_dir off --evaluation.episodes 0")
    assert_equal(checkpoint("on")["state_dict"], checkpoint("off")["state_dict"])
    evaluated = rows("on")
    assert all(row.pop("eval/return") is not None for row in evaluated) and evaluated == rows("off")
