"""EnvPool and VMAS themselves. ManiSkill and mjlab pin versions of their own, and run only where they are installed."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

from lit_ppo import Roller, load_agent
from lit_ppo.envs.make import EnvMaker
from lit_ppo.support.distributed import gather
from tests.forks import on_ranks
from tests.helpers import TINY, assert_same_run, cli, fit, refusal, rows


def test_envpools_pendulum_gives_gymnasiums_steps_and_final_observations():
    def policy(step, memory):
        return step.obs["obs"][:, 1:2], None, None

    with closing(EnvMaker("envpool:Pendulum-v1", {"max_episode_steps": 6}).vector(3)) as envs:
        segment = (roller := Roller(envs, policy, seed=0, keep=True)).roll(14)
    assert segment.step.active.all() and not segment.terminated.any()
    assert segment.truncated.nonzero()[:, 0].tolist() == [5] * 3 + [11] * 3
    reference, expected = gym.make("Pendulum-v1").unwrapped, []
    for cos, sin, speed in segment.step.obs["obs"].flatten(0, 1).numpy():
        reference.state = np.array([np.arctan2(sin, cos), speed])
        obs, reward, *_ = reference.step([sin])
        expected.append([*obs, reward])
    found = torch.cat([segment.next_obs["obs"], segment.reward[..., None]], -1).flatten(0, 1)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    returns = np.array(expected)[:36, 3].reshape(2, 6, 3).sum(1).flatten()
    assert [(own.reward, own.length) for own in roller.episodes.kept] == [
        (pytest.approx(r, abs=1e-3), 6) for r in returns
    ]


def test_envpools_cartpole_is_learned_and_scored_as_on_gymnasiums(capsys):
    fit("--config cartpole --data.env envpool:CartPole-v1 --data.total_steps 30000 --wandb.mode disabled --run_dir run")
    last = rows("run")[-1]
    assert last["episode/return"] == last["episode/length"] and last["eval/return"] > 200  # a random policy gets 22
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 3 --data.env CartPole-v1")


class Starts(Callback):
    """Saves the first observation of every env on every rank."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if not trainer.global_step:
            starts = gather(batch.step.obs["obs"][batch.step.first])
            torch.save(starts, f"starts{torch.initial_seed()}-{trainer.global_rank}.pt")


def test_no_two_of_envpools_streams_are_alike_over_seeds_and_ranks(tmp_path):
    sizes = (
        "--data.num_envs 16 --data.num_minibatches 1 --trainer.max_epochs 1 --config overlays/ddp --trainer.devices 2"
    )
    for seed in (0, 1):
        options = f"{TINY} --data.env envpool:Pendulum-v1 {sizes} --seed_everything {seed} --run_dir {seed}"
        on_ranks(2, fit, f"{options} --trainer.callbacks [{__name__}.Starts]")
    starts = [own for path in tmp_path.glob("starts*-0.pt") for own in torch.load(path)]
    assert [len(own) for own in starts] == [16] * 4
    assert len(torch.cat(starts).unique(dim=0)) == 64


def test_envpool_makes_one_pool_for_training_and_one_for_all_evaluations(monkeypatch):
    import envpool

    sizes, make = [], envpool.make_gymnasium
    monkeypatch.setattr(
        envpool, "make_gymnasium", lambda task, **own: sizes.append(own["num_envs"]) or make(task, **own)
    )
    fit(f"{TINY} --data.env envpool:CartPole-v1 --data.num_envs 4 --evaluation.episodes 6 --evaluation.every_steps 64")
    assert sizes == [4, 3]


def test_the_go1_preset_hides_the_privileged_state_from_the_actor_and_logs_the_rewards_terms():
    fit(f"--config go1 {TINY} --data.total_steps 32 --evaluation.max_steps 5 --run_dir run")
    assert list(load_agent("run/checkpoints/last.ckpt").policy.actor_inputs) == ["state"]
    assert rows("run")[0]["env/reward_tracking_lin_vel"] > 0


@pytest.mark.parametrize("method", ["ippo", "mappo", "happo"])
def test_a_vmas_scenario_trains_by_name_and_repeats(method):
    options = f"{TINY} --data.env vmas:balance --data.env_kwargs '{{n_agents: 2, max_steps: 6}}' --data.total_steps 64"
    for folder in "ab":
        fit(f"{options} --data.multi_agent.method {method} --evaluation.every_steps 32 --run_dir {folder}")
    assert_same_run("a", "b")
    assert rows("a")[-1]["episode/length"] == 6 and "eval/return" in rows("a")[-1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("envpool:Pendulm-v1", "Pendulum-v1"),
        ("envpool:Pendulum-v1 --data.env_kwargs.seed 1", "seed cannot be set"),
        ("envpool:Pendulum-v1 --data.env_kwargs.oops 1", "oops"),
        ("envpool:Pendulum-v1 --data.vectorization async", "data.vectorization"),
        ("vmas:nothing", "nothing"),
    ],
)
def test_a_bad_task_or_setting_is_refused(capsys, options, cause):
    assert cause in refusal(capsys, f"{TINY} --data.env {options}")


@pytest.mark.parametrize(
    ("package", "options", "length"),
    [
        (
            "mani_skill",
            "PickCube-v1 --data.num_envs 1 --data.env_kwargs '{max_episode_steps: 7, render_backend: none}'",
            7,
        ),
        ("mjlab", "Mjlab-Cartpole-Balance --data.env_kwargs '{episode_length_s: 0.34, clip_actions: 0.5}'", 7),
        ("mjlab", "Mjlab-Cartpole-Balance --data.env_kwargs '{episode_length_s: 0.34, auto_reset: false}'", 7),
    ],
)
def test_a_package_with_pins_of_its_own_trains_by_name(package, options, length):
    pytest.importorskip(package)
    fit(f"{TINY} --data.env {package}:{options} --data.total_steps 64 --run_dir run")
    last = rows("run")[-1]
    assert last["episode/length"] == length and "eval/return" in last
    assert any(name.startswith("env/") for name in last)
