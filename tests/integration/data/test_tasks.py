"""`data.tasks` and `evaluation.tasks`. Each expected return follows from the env's arguments."""

from collections import Counter
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo import PPO, BadInput, Evaluation, RolloutDataModule
from lit_ppo.envs.tasks import Task, read_tasks, task_of_each_env
from lit_ppo.runs.storage.trust import untrusted
from tests.forks import on_ranks
from tests.helpers import TINY, Spy, assert_same_run, cli, fit, make_trainer, refusal, rows, train


class Pays(gym.Env):
    """Pays `pay` at each of `length` steps, and `raise_by` more in each later episode."""

    action_space = Discrete(2)

    def __init__(self, pay=1.0, length=4, raise_by=0.0, size=1, succeeds=False, reports=False):
        self.pay, self.length, self.raise_by, self.succeeds = pay, length, raise_by, succeeds
        self.reports = reports
        self.observation_space = Box(-1, 1, (size,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        return self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)

    def step(self, action):
        self.steps += 1
        pay, has_ended = self.pay, self.steps == self.length
        self.pay += self.raise_by * has_ended
        info = {"luck": self.np_random.random()} if self.reports else {}  # whose mean depends on each earlier episode
        return self.observe(), pay, has_ended, False, info | ({"is_success": True} if self.succeeds else {})


ENV = f"--data.env {__name__}.Pays"
TASKS = "--data.tasks '{rich: {env_kwargs: {pay: 10}, weight: 3}, long: {env_kwargs: {length: 7, succeeds: true}}}'"
SMALL = f"{TINY} {ENV} --data.num_envs 4 --data.total_steps 256"


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 5))
def test_envs_are_shared_exactly_by_weight_where_they_can_be(weights, times):
    tasks = {str(index): Task(weight=weight) for index, weight in enumerate(weights)}
    shares = Counter(task_of_each_env(tasks, times * sum(weights)))
    assert [shares[name] for name in tasks] == [times * weight for weight in weights]


def test_a_light_task_still_gets_an_env_whatever_the_order():
    settings = {"b": {"weight": 1e6}, 5: {}, "off": None}
    for given_tasks in (settings, dict(reversed(settings.items()))):
        assert task_of_each_env(read_tasks("data.tasks", given_tasks), 4) == ["5", "b", "b", "b"]


@pytest.mark.parametrize("workers", ["", "--data.vectorization async --data.num_workers 2"])
def test_each_task_is_logged_and_scored_and_resumes_exactly(workers, capsys):
    options = f"{SMALL} {TASKS} {workers} --config overlays/gru --data.env_kwargs.reports true --data.info_keys luck"
    fit(f"{options} --run_dir whole")
    first, *_, last = rows("whole")
    assert (last["episode/return/rich"], last["episode/return/long"], last["episode/length/long"]) == (40, 7, 7)
    assert first["episode/return"] == pytest.approx((3 * 4 * 40 + 2 * 7) / 14)  # in 16 steps of three envs and of one
    assert (last["eval/return/rich"], last["eval/return/long"], last["eval/return"]) == (40, 7, (3 * 40 + 7) / 4)
    assert (last["eval/success/rich"], last["eval/success/long"], last["eval/success"]) == (0, 1, 0.25)

    fit(f"{options} --run_dir parts --trainer.max_epochs 1")
    fit(f"{options} --run_dir parts")
    assert_same_run("whole", "parts")

    capsys.readouterr()
    cli("test --ckpt_path whole/checkpoints/last.ckpt --episodes 2")
    printed = " ".join(capsys.readouterr().out.split())
    assert all(text in printed for text in ("return mean 31.75", "return/rich mean 40", "return/long mean 7"))


def test_the_current_return_is_of_this_rollout_and_short_episodes_crowd_out_no_task():
    tasks = {"short": {"env_kwargs": {"length": 1, "pay": 0, "raise_by": 1}}, "long": {"env_kwargs": {"length": 150}}}
    train(PPO(), spy := Spy(), env=Pays, tasks=tasks, num_envs=2, rollout_steps=140, total_steps=560, passes=1)
    first, second = spy.rows
    assert first["rollout/return/short"] == fmean(range(140)) and "rollout/return/long" not in first
    assert second["rollout/return/short"] == fmean(range(140, 280))
    assert second["episode/return/short"] == fmean(range(180, 280)) == second["episode/return"]
    assert second["episode/return/long"] == second["rollout/return/long"] == 150
    assert second["rollout/return"] == pytest.approx(fmean([*range(140, 280), 150]))


def test_on_two_ranks():
    on_ranks(2, fit, f"{SMALL} {TASKS} --config overlays/ddp --evaluation.episodes 3 --run_dir run")
    last = rows("run")[-1]
    names = ("episode/return/rich", "rollout/return/long", "eval/return/rich", "eval/return/long")
    assert [last[name] for name in names] == [40, 7, 40, 7]


def test_evaluation_on_other_tasks_which_a_report_shows(capsys):
    others = "--evaluation.tasks '{poor: {env_kwargs: {pay: -1}}, pole.1: {env_kwargs: {pay: 2}}}'"
    fit(f"{SMALL} {TASKS} {others} --evaluation.env_kwargs.length 3 --run_dir run")
    scores = {name: value for name, value in rows("run")[-1].items() if name.startswith("eval/")}
    assert scores == {"eval/return": 1.5, "eval/return/poor": -3, "eval/return/pole.1": 6}
    assert "Score 1.5 over 2 evaluation episodes of each task." in capsys.readouterr().out
    cli("report run")
    table = Path("report/report.md").read_text()
    assert all(f" {name} |" in table for name in ("episode/return/rich", "eval/return/poor", "eval/return/pole.1"))
    assert ",rollout/return/long," in Path("report/curves.csv").read_text()


def test_a_run_is_named_after_its_tasks_envs(capsys):
    fit(f"{TINY} --data.total_steps 1 --data.tasks '{{a: {{env: {__name__}.Pays}}}}' --run_dir run")
    cli("report run")
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 1")
    said = capsys.readouterr().out
    assert said.count(f"{__name__}.Pays") == 3 and "CartPole" not in said


def test_tasks_with_their_own_envs_and_wrappers_under_a_plain_trainer():
    double = {"class_path": "gymnasium.wrappers.TransformReward", "init_args": {"func": lambda reward: 2 * reward}}
    tasks = {"plain": {"env": Pays}, "double": {"env": Pays, "wrappers": [double]}}
    trainer, model = make_trainer(Evaluation(episodes=2)), PPO()
    trainer.fit(model, datamodule=(data := RolloutDataModule(tasks=tasks, num_envs=2, total_steps=1)))
    (scores,) = trainer.test(model, datamodule=data, verbose=False)
    assert scores == {"test/return": 6, "test/return/plain": 4, "test/return/double": 8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            "--data.tasks '{a: {}, b: {env_kwargs: {size: 2}}}'",
            "data.tasks.b, the observation 'obs' is Box(-1.0, 1.0, (2,)",
        ),
        ("--data.tasks '{a: {env: Pendulum-v1}, b: {env: CartPole-v1}}'", "but that of data.tasks.a is Box"),
        ("--evaluation.tasks '{a: {}, b: {env_kwargs: {size: 2}}}'", "evaluation.tasks.b: The checkpoint was"),
        ("--data.tasks '{a: {}, b: {env_kwargs: {wage: 2}}}'", "In the task b: data.env"),
        ("--data.tasks '{a: {env_kwarg: {pay: 2}}}'", "Did you mean env_kwargs?"),
        ("--data.tasks '{a: {weight: 0}}'", "data.tasks.a.weight must be a number above 0"),
        ("--data.tasks '{a: 3}'", "data.tasks.a must be a mapping"),
        (f"{TASKS} --data.num_envs 1", "at least 2"),
        (f"{TASKS} --evaluation.env_kwargs.pay 3", "would be replaced by that of data.tasks.rich"),
        (f"{TASKS} --data.wrappers gymnasium.wrappers.NormalizeObservation", "the wrapper NormalizeObservation"),
        ("--data.env CartPole-v1 --data.vectorization native --data.tasks '{a: {}}'", "a batch of envs"),
    ],
)
def test_what_cannot_work_is_refused(options, message, capsys):
    assert message in refusal(capsys, f"{SMALL} {options}")


def test_the_test_command_lets_no_task_undo_an_option(capsys):
    fit(f"{SMALL} {TASKS} --run_dir run --evaluation.episodes 0 --data.total_steps 1")
    options = "--ckpt_path run/checkpoints/last.ckpt --episodes 1"
    assert "data.tasks.rich" in refusal(capsys, f"{options} --data.env_kwargs.pay 5", "test")
    assert "data.tasks.rich" in refusal(capsys, f"{options} --data.env_kwargs.pay 5 --data.tasks.long null", "test")
    assert "one task" in refusal(capsys, f"{options} --record episodes", "test")
    cli(f"test {options} --data.env_kwargs.pay 5 --data.tasks null")
    assert "mean 20," in capsys.readouterr().out


@pytest.mark.parametrize("name", ["a", "env_kwargs", "teams", "class_path", "x.init_args"])
def test_no_name_hides_a_tasks_code_from_the_check_of_a_shared_file(name):
    tasks = {name: {"env": "json.loads"}, "b": {"env": "CartPole-v1", "wrappers": ["json.dumps"]}}
    assert [found for _, found in untrusted({"data": {"tasks": tasks}})] == ["json.loads", "json.dumps"]


@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_rewards_weight_multiplies_what_is_trained_on_but_not_what_is_logged(is_scaled):
    def first_epoch(weight):
        torch.manual_seed(0)
        model, spy = PPO(normalize_values=False), Spy()
        settings = {"gamma": 0, "normalize_rewards": is_scaled, "passes": 1, "num_minibatches": 1, "total_steps": 1}
        train(model, spy, env=Pays, env_kwargs={"raise_by": 1}, reward_weight=weight, num_envs=2, **settings)
        return spy.batches[0][0].target, spy.rows[0]["episode/return"]

    (plain, logged), (weighted, also_logged) = first_epoch(1), first_epoch(0.25)
    torch.testing.assert_close(weighted, plain / 4)
    assert logged == also_logged == 4 * fmean(range(1, 33))


def test_a_weight_of_0_needs_another_reward(capsys):
    assert "nothing to learn from" in refusal(capsys, f"{SMALL} --data.reward_weight 0")
    assert "data.replay does nothing" in refusal(capsys, f"{SMALL} --data.reward_weight 0 --config overlays/explore")
    with pytest.raises(BadInput, match=r"data\.reward_weight"):
        RolloutDataModule(reward_weight=-1)
