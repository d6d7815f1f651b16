import json
import os
import random
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

from lit_ppo import PPO, BadInput, Evaluation, Roller, RolloutDataModule, load_agent
from lit_ppo.envs.make import EnvMaker
from tests import toy_simulators as toys
from tests.forks import on_ranks
from tests.helpers import TINY, Spy, assert_equal, checkpoint, cli, fit, refusal, rows, train
from tests.toy_simulators import LIMIT, Reach

SMALL = {"num_envs": 8, "rollout_steps": 12, "passes": 1, "num_minibatches": 1, "total_steps": 192}
TOYS = "--data.env tests.toy_simulators"
CONVENTIONS = {
    "rsl_rl": toys.RslRl,
    "rsl_rl 2": toys.RslRl2,
    "legged_gym": toys.LeggedGym,
    "Isaac Lab": toys.IsaacLab,
    "Isaac Lab in a wrapper": lambda num_envs: gym.wrappers.OrderEnforcing(toys.IsaacLab(num_envs)),
    "mjlab": toys.Mjlab,
    "mjlab without auto_reset": partial(toys.Mjlab, auto_reset=False),
    "ManiSkill": toys.ManiSkill,
    "VMAS": toys.vmas_reach,
    "VMAS with five values": partial(toys.vmas_reach, terminated_truncated=True, dict_spaces=True),
}


@pytest.fixture(autouse=True)
def none_made():
    Reach.made.clear()


class Counts(Callback):
    """Notes how many episodes had ended after each epoch."""

    def __init__(self):
        self.episodes = []

    def on_train_epoch_end(self, trainer, module):
        self.episodes.append(len(Reach.made[0].episodes))


def assert_logs_the_true_episodes(row, episodes):
    assert len(episodes) < 100, "the row averages the last 100 only"
    assert [row["episode/return"], row["episode/length"]] == pytest.approx(np.mean(episodes, 0), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("name", CONVENTIONS)
def test_one_task_behind_each_convention_learns_the_same_policy_and_logs_its_true_episodes(name):
    model, sizes = PPO(learning_rate=0.01, network={"hidden_sizes": [16]}), {"num_envs": 16, "rollout_steps": 16}
    spy, counts = Spy(), Counts()
    train(model, spy, counts, env=CONVENTIONS[name], **sizes, total_steps=256 * 30, gamma=0.5, num_minibatches=2)
    (task,) = Reach.made
    assert_logs_the_true_episodes(spy.rows[0], task.episodes[: counts.episodes[0]])
    agent = model.agent()
    for target in (-0.6, 0.0, 0.6):
        if "VMAS" in name:
            action = agent.act(dict.fromkeys(["left", "right"], np.float32([target, 1])))["left"]
        else:
            action = agent.act({"policy": np.float32([target, 1])})  # the actor needs no other group
        assert action[0] == pytest.approx(target, abs=0.15)
    assert spy.rows[-1]["env/level"] == 3


@pytest.mark.parametrize("name", [name for name in CONVENTIONS if "VMAS" not in name])
def test_a_rollout_keeps_each_step_of_the_reused_buffers_and_only_the_critic_sees_its_group(name):
    train(model := PPO(), spy := Spy(), env=CONVENTIONS[name], **SMALL | {"total_steps": 96})
    (batch,) = spy.batches[0]
    target, time = batch.step.obs["policy"].flatten(0, 1).unbind(1)
    assert (time == 0).equal(batch.step.first.flatten()) and set(time.tolist()) == set(range(LIMIT))
    assert len(set(target.tolist())) == int(batch.step.first.sum())
    other = batch.step._replace(obs=batch.step.obs | {"critic": batch.step.obs["critic"] + 1})
    ours, theirs = model.policy(batch.step, None), model.policy(other, None)
    assert ours.features.equal(theirs.features) and (ours.value != theirs.value).all()


def test_a_simulators_own_logs_are_averaged_over_the_rollout():
    class Rewards(toys.RslRl):
        def advance(self, action):
            ended = super().advance(action)
            paid.append(self.reward.mean().item())
            return ended

    paid = []
    train(None, spy := Spy(), env=Rewards, **SMALL)
    assert [row["env/Reward/mean"] for row in spy.rows] == pytest.approx(np.reshape(paid, (2, 12)).mean(1))
    assert {name for name in spy.rows[0] if name.startswith("env/")} == {"env/Reward/mean", "env/level"}


class Clock(toys.BatchedGymEnv):
    """Pays 1 for ever, until a time-out. Only an episode's first observation differs from the rest."""

    def advance(self, action):
        super().advance(action)
        self.groups["policy"].fill_(1), self.reward.fill_(1), self.failed.fill_(False)
        self.reward.masked_fill_(self.length == 1, -20)
        return self.timed_out


@pytest.mark.parametrize(("is_finite_horizon", "expected"), [(False, 10), (True, 1 / (1 - 0.9 * 0.75))])
def test_a_time_out_with_no_final_observation_bootstraps_from_the_observation_before(is_finite_horizon, expected):
    """The next episode's first observation is worth -11, which would pull the value far below 10.

    Where the limit is the task's own end, one in four of the later steps is terminal.
    """
    env = type("Own", (Clock,), {"cfg": SimpleNamespace(is_finite_horizon=is_finite_horizon)})
    model = PPO(learning_rate=0.02, network={"hidden_sizes": [8]})
    sizes = {"rollout_steps": 10, "total_steps": 80 * 120, "passes": 4}
    train(model, env=env, env_kwargs={"secret": 0}, **SMALL | sizes, gamma=0.9, gae_lambda=0.0)
    assert model.agent().value({"policy": np.ones(2), "critic": np.zeros(1)}) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("env", [toys.Undeclared, toys.UndeclaredNextStep])
def test_a_vector_env_that_does_not_say_how_it_resets_is_refused_with_the_key(env):
    with pytest.raises(BadInput, match=r"Set data\.autoreset"):
        train(env=env, **SMALL)


@pytest.mark.parametrize(("env", "autoreset"), [(toys.Undeclared, "same_step"), (toys.UndeclaredNextStep, "next_step")])
def test_autoreset_says_how_a_vector_env_resets(env, autoreset):
    train(None, spy := Spy(), env=env, autoreset=autoreset, **SMALL)
    assert_logs_the_true_episodes(spy.rows[-1], Reach.made[0].episodes)


@pytest.mark.parametrize("env", ["CartPole-v1", "tests.toy_simulators.SameStep"])
def test_autoreset_is_refused_where_it_contradicts_the_env(capsys, env):
    assert "data.autoreset is only for" in refusal(capsys, f"{TINY} --data.env {env} --data.autoreset next_step")


def test_an_object_of_no_known_convention_is_told_what_it_lacks(capsys):
    message = refusal(capsys, f"{TINY} {TOYS}.Reach")
    assert "For an rsl_rl VecEnv, it lacks num_actions, get_observations, step." in message
    assert "it lacks single_observation_space, single_action_space, reset, step." in message


def test_a_batch_that_subclasses_env_is_made_once_for_training_and_once_for_all_evaluations():
    fit(f"{TINY} {TOYS}.BatchedGymEnv --data.num_envs 4 --evaluation.every_steps 64 --run_dir run")
    assert [own.num_envs for own in Reach.made] == [4, 2]
    assert sum("eval/return" in row for row in rows("run")) == 5


@pytest.mark.parametrize("env", ["IsaacLab", "OnlyOnce"])
def test_a_simulator_that_can_be_made_only_once_is_borrowed_for_the_last_evaluation(capsys, env):
    fit(f"{TINY} {TOYS}.{env} --evaluation.every_steps 64 --run_dir run")
    assert len(Reach.made) == 1
    assert "".join(capsys.readouterr()).count("evaluated only at its end, on the training envs") == 1
    assert ["eval/return" in row for row in rows("run")] == [False] * 9 + [True]
    assert Path("run/checkpoints/best.ckpt").exists()
    Reach.made.clear()
    cli("test --ckpt_path run/checkpoints/best.ckpt --episodes 4")
    assert len(Reach.made) == 1


def test_evaluation_takes_an_env_of_its_own():
    own = "--evaluation.env tests.toy_simulators.RslRl --evaluation.env_kwargs.secret 0 --evaluation.num_envs 6"
    fit(f"{TINY} {TOYS}.IsaacLab {own} --evaluation.episodes 6 --evaluation.every_steps 160 --run_dir run")
    _, evaluated = Reach.made
    assert (type(evaluated), evaluated.secret, evaluated.num_envs) == (toys.RslRl, 0, 6)
    assert sum("eval/return" in row for row in rows("run")) == 2


def test_evaluation_inherits_what_it_does_not_set():
    double = {"class_path": gym.wrappers.TransformReward, "init_args": {"func": lambda reward: 2 * reward}}
    data = SMALL | {"env": "MountainCar-v0", "env_kwargs": {"max_episode_steps": 4}, "wrappers": [double]}
    cases = [({}, -8), ({"env_kwargs": {"max_episode_steps": 7}}, -14), ({"wrappers": []}, -4)]
    cases += [({"env_kwargs": {"goal_velocity": 0.1}}, -8)]
    for settings, expected in cases:
        train(None, Evaluation(episodes=2, **settings), spy := Spy(), **data)
        assert (spy.rows[-1]["eval/return"], spy.rows[-1]["episode/return"]) == (expected, -8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [("env Pendulum-v1", "Box"), ("env Missing-v0", "Missing"), ("env_kwargs.oops 1", "oops"), ("num_envs 0", "0")],
)
def test_bad_settings_of_the_evaluations_env_are_refused_before_training(capsys, options, cause):
    message = refusal(capsys, f"{TINY} --evaluation.{options}")
    assert "evaluation" in message and cause in message


def test_a_simulator_resumes_with_its_weights_optimiser_statistics_rate_and_curve(capsys):
    options = f"--config overlays/robot {TINY} {TOYS}.RslRl --trainer.callbacks [{__name__}.AtTheStart]"
    fit(f"{options} --run_dir run --trainer.max_epochs 4")
    saved, curve = checkpoint("run"), rows("run")
    capsys.readouterr()
    fit(f"{options} --run_dir run")
    assert "new episodes start" in "".join(capsys.readouterr())
    assert_equal(AtTheStart.state, (saved["state_dict"], saved["optimizer_states"][0]["state"]))
    assert rows("run")[:4] == curve and [row["env_steps"] for row in rows("run")] == list(range(32, 321, 32))
    assert AtTheStart.rates[0] > 4e-3  # the KL of so small a run is low, so the rate has risen from 1e-3


class AtTheStart(Callback):
    def on_train_start(self, trainer, module):
        AtTheStart.state = deepcopy((module.state_dict(), trainer.optimizers[0].state_dict()["state"]))
        AtTheStart.rates = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])


def test_staggering_spreads_the_time_outs_and_leaves_the_shortened_episodes_out_of_the_curve():
    sizes = {"num_envs": 40, "rollout_steps": 10, "total_steps": 400}
    train(None, spy := Spy(), env=toys.RslRl, rollout_source="staggered", **SMALL | sizes)
    assert {length for _, length in Reach.made[0].episodes} == {1, 2, 3, 4, 5}
    assert 4 < spy.rows[0]["episode/length"] < 5  # a whole episode has 5 steps, or 3 in a quarter of the cases


def test_actor_keys_choose_the_actors_groups():
    fit(f"{TINY} {TOYS}.RslRl --data.actor_keys [policy,critic] --run_dir run")
    assert load_agent("run/checkpoints/last.ckpt").policy.actor_inputs.keys() == {"policy", "critic"}
    with pytest.raises(BadInput, match="not both"):
        RolloutDataModule(actor_keys=["policy"], critic_keys=["critic"])


def test_a_simulator_combines_with_memory_self_imitation_and_a_cost_limit():
    class Costly(toys.RslRl):
        def step(self, action):
            *result, extras = super().step(action)
            return *result, extras | {"cost": torch.full((self.num_envs,), 2.0)}

    replay = {"admit": "all", "min_size": 1, "batch_size": 8, "updates": 2}
    model = PPO(network={"memory": "gru"}, lagrangian={"cost_limit": 7})
    train(model, spy := Spy(), env=Costly, replay=replay, **SMALL)
    assert spy.rows[-1]["episode/cost"] == pytest.approx(2 * spy.rows[-1]["episode/length"])
    assert spy.rows[-1]["sil/valid_samples"] > 0


class PaysOne(toys.RslRl):
    """Its episodes last `limit` steps."""

    def __init__(self, num_envs, limit):
        super().__init__(num_envs)
        self.limit = limit

    def advance(self, action):
        self.episode_length_buf += 1
        self.reward.fill_(1)
        return self.episode_length_buf >= self.limit


@pytest.mark.parametrize(("limit", "expected"), [(7, 7), (50, 20), (100_000, 20)])
def test_a_simulator_with_no_reset_is_scored_on_whole_episodes_or_on_max_steps(limit, expected):
    evaluation = Evaluation(every_steps=96, episodes=2, max_steps=20)
    train(None, evaluation, spy := Spy(), env=PaysOne, env_kwargs={"limit": limit}, **SMALL | {"total_steps": 480})
    assert [row["eval/return"] for row in spy.rows] == [expected] * 5


def test_mixed_precision_does_not_reach_the_simulators_own_maths():
    class Multiplies(PaysOne):
        def advance(self, action):
            ended = super().advance(action)
            self.reward.copy_(torch.full((self.num_envs, 1), 100.3) @ torch.ones(1))
            return ended

    train(None, spy := Spy(), trainer={"precision": "bf16-mixed"}, env=Multiplies, env_kwargs={"limit": 10}, **SMALL)
    assert spy.rows[0]["episode/return"] == pytest.approx(1003)


class GymnasiumsFive(toys.RslRl):
    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, self.failed, self.timed_out, {}


class NumPyFlags(toys.RslRl):
    def step(self, action):
        obs, reward, dones, extras = super().step(action)
        return obs, reward, dones.numpy(), {"time_outs": extras["time_outs"].numpy()}


class ObservesAfterAResetByIds(toys.RslRl):
    is_ready = False

    def get_observations(self):
        return self.groups if self.is_ready else None

    def reset(self, env_ids):
        self.is_ready = env_ids.tolist() == list(range(self.num_envs))


class TakesNoSeed(toys.Batched):
    def reset(self):
        return super().reset()


@pytest.mark.parametrize("env", [GymnasiumsFive, NumPyFlags, ObservesAfterAResetByIds, TakesNoSeed])
def test_a_simulator_that_strays_from_its_convention_logs_its_true_episodes(env):
    train(None, spy := Spy(), env=env, **SMALL)
    assert_logs_the_true_episodes(spy.rows[-1], Reach.made[0].episodes)


@pytest.mark.parametrize("form", ["groups", "the actor's group", "a tensor"])
def test_a_final_observation_is_used_for_the_groups_that_it_has(form):
    class Shows(toys.RslRl):
        def step(self, action):
            ended = self.advance(action)
            final = {"policy": self.groups["policy"].clone(), "critic": 9 + self.groups["critic"]}
            final = {"groups": final, "the actor's group": {"policy": final["policy"]}, "a tensor": final["policy"]}[
                form
            ]
            self.restart(ended)
            return self.get_observations(), self.reward, ended, {"final_obs": final, "time_outs": ~self.failed}

    segment = Roller(EnvMaker(Shows, {}).vector(4), lambda step, memory: (torch.zeros(4, 1), None, None)).roll(6)
    before = {name: part[segment.ended] for name, part in segment.step.obs.items()}
    assert_equal(segment.ended_obs["policy"], before["policy"] + torch.tensor([0, 1]))
    assert_equal(segment.ended_obs["critic"], before["critic"] + 9 * (form == "groups"))


@pytest.mark.parametrize("batch", [(), (8,)])
def test_a_batch_without_single_spaces_is_made_once_and_told_what_it_lacks(batch):
    class Bare(Reach, gym.Env):
        observation_space, action_space = (gym.spaces.Box(-1, 1, (*batch, size)) for size in (2, 1))

        def reset(self, *, seed=None, options=None):
            return self.groups["policy"], {}

    with pytest.raises(BadInput, match="holds a batch of envs, but lacks single_observation_space, single_action"):
        train(env=Bare, **SMALL)
    assert len(Reach.made) == 1


def test_a_single_env_may_know_how_many_there_are():
    def make(num_envs):
        (env := gym.make("CartPole-v1")).num_envs = num_envs
        return env

    assert train(env=make, **SMALL | {"num_envs": 4}).datamodule.history.env_steps == 192


def draws_its_terrain(num_envs):
    drawn = [random.random(), np.random.rand(), torch.rand(()).item()]
    Path(f"terrain{os.environ['LOCAL_RANK']}").write_text(json.dumps(drawn))
    return toys.LeggedGym(num_envs)


def test_each_rank_draws_a_simulator_of_its_own_and_all_keep_one_adaptive_rate():
    options = f"--config overlays/robot --config overlays/ddp {TINY} --data.env {__name__}.draws_its_terrain"
    on_ranks(2, fit, f"{options} --evaluation.episodes 0 --trainer.callbacks [{__name__}.SavesWeights] --run_dir run")
    assert len({number for own in "01" for number in json.loads(Path(f"terrain{own}").read_text())}) == 6
    assert_equal(torch.load("weights0"), torch.load("weights1"))
    assert len({row["ppo/learning_rate"] for row in rows("run")}) > 1


class SavesWeights(Callback):
    def on_train_end(self, trainer, module):
        torch.save(module.state_dict(), f"weights{trainer.global_rank}")
