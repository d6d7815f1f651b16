"""The state of wrappers, from training to a resume, an evaluation, a test and an agent."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo.utils import BaseParallelWrapper

from lit_ppo import PPO, BadInput, Evaluation, RolloutDataModule, load_agent
from tests import toy_envs
from tests.forks import on_ranks
from tests.helpers import TINY, Spy, assert_same_run, cli, fit, make_trainer, rows, train
from tests.unit.envs.test_wrapper_state import Tally

NORMALISED = f"{TINY} --data.total_steps 128 --data.env_kwargs.max_episode_steps 13 --data.env Pendulum-v1"
NORMALISED += " --data.wrappers [gymnasium.wrappers.NormalizeObservation,gymnasium.wrappers.NormalizeReward]"
TALLIED = f"{TINY} --data.env tests.toy_envs.Counter --data.wrappers [{Tally.__module__}.Tally]"
LAST = "run/checkpoints/last.ckpt"


class TeamTally(BaseParallelWrapper):
    total = 0

    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        self.total += 1
        return obs, dict.fromkeys(rewards, float(self.total)), *rest

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def straight_and_paused(options):
    fit(f"{options} --run_dir run")
    fit(f"{options} --run_dir paused --trainer.max_epochs 1")
    fit(f"{options} --run_dir paused")


@pytest.mark.parametrize(
    "options",
    [
        NORMALISED,
        f"{NORMALISED} --data.vectorization async",
        f"{TINY} --data.total_steps 64 --data.env tests.toy_teams.Crew --data.wrappers [{__name__}.TeamTally]",
    ],
)
def test_a_resume_is_exact(options, capsys):
    straight_and_paused(options)
    assert "not exact" not in capsys.readouterr().out
    assert_same_run("run", "paused")


def test_a_resume_is_exact_on_two_ranks():
    assert "not exact" not in on_ranks(2, straight_and_paused, f"{NORMALISED} --config overlays/ddp")
    assert_same_run("run", "paused")


def frozen_return(total):
    return pytest.approx(3 * total + 0.3)


def test_the_state_of_training_reaches_all_that_plays_the_policy(capsys):
    fit(f"{TALLIED} --data.total_steps 64 --run_dir run")
    assert [row["eval/return"] for row in rows("run")] == [frozen_return(16), frozen_return(32)]
    cli(f"test --ckpt_path {LAST} --episodes 3 --data.vectorization async")
    assert "return  mean 96.3 " in capsys.readouterr().out
    data = RolloutDataModule(toy_envs.Counter, wrappers=[Tally])
    assert make_trainer().validate(PPO.load_from_checkpoint(LAST), data)[0]["eval/return"] == frozen_return(32)
    fit(f"{TALLIED} --data.total_steps 32 --init_from {LAST} --run_dir warm")
    assert rows("warm")[0]["eval/return"] == frozen_return(48)
    fit(f"--ckpt_path {LAST} --data.num_envs 3 --data.total_steps 112 --run_dir wider")
    assert "not exact" in capsys.readouterr().out and rows("wider")[-1]["eval/return"] == frozen_return(48)


def test_the_single_envs_of_a_users_vector_env_give_their_state_to_evaluation():
    spy, sizes = Spy(), {"rollout_steps": 8, "passes": 1, "total_steps": 12}
    train(
        None, Evaluation(), spy, env=lambda: gym.vector.SyncVectorEnv([lambda: Tally(toy_envs.Counter())] * 2), **sizes
    )
    assert spy.rows[-1]["eval/return"] == frozen_return(6)  # two of the eight steps only reset


def test_a_vector_envs_normalisers_keep_their_statistics():
    wrappers = "[gymnasium.wrappers.vector.NormalizeObservation,gymnasium.wrappers.vector.NormalizeReward]"
    straight_and_paused(f"{TINY} --data.total_steps 40 --data.vectorization native --data.wrappers {wrappers}")
    envs = gym.wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1", 1))
    load_agent("paused/checkpoints/last.ckpt", env=envs)
    assert envs.obs_rms.count == pytest.approx(2 * 2 * 17, abs=0.01)  # two envs, and twice a reset and 16 steps


def test_an_agent_gets_the_state_and_whatever_lacks_it_refuses():
    wrappers = "--data.wrappers [gymnasium.wrappers.NormalizeObservation]"
    fit(f"{TINY} --data.env tests.toy_envs.Counter {wrappers} --data.total_steps 32 --run_dir run")
    load_agent(LAST, env=(env := gym.wrappers.NormalizeObservation(toy_envs.Counter())))
    seen = np.array([0, 1, 2, 3] * 5 + [0, 1])
    assert env.reset()[0] == pytest.approx(-seen.mean() / seen.std(), abs=1e-3)
    with pytest.raises(BadInput, match=r"NormalizeObservation.*env="):
        load_agent(LAST)
    cli(f"export --ckpt_path {LAST}", code=2)
    cli(f"export --ckpt_path {LAST} --wrapped")
    assert Path("policy.onnx").exists()
