import re
from functools import partial

import pytest

from tests.forks import on_ranks
from tests.helpers import GPU, TINY, assert_same_run, checkpoint, cli, fit, rows, run
from tests.integration.cli.test_resume import EVERYTHING, SIL

PICKY = "--data.env tests.toy_envs.Picky --data.env_kwargs.source method --data.vectorization async"
CREW = (
    "--data.env tests.toy_teams.Mixed --data.critic_keys secret --data.multi_agent.agent_ids true "
    "--model.network.shared false --model.lagrangian.cost_limit 11 --model.lagrangian.multiplier_init 0.5"
)
EXPLORE = "--config overlays/explore --model.signals.rnd rnd --data.replay '{admit: ranked, capacity: 60}'"
BRAWL = (
    "--data.env tests.toy_games.Brawl --data.self_play '{share: 0.6, pool_size: 2, every_steps: 1}' "
    "--model.extra_losses.magnet.rate 0.3"
)
ATTENTION = "--model.network.memory '{class_path: attention, init_args: {window: 4}}' --model.network.memory_size 8"
SCENES = "--data.env tests.toy_spaces.Scenes --data.max_items 4"
STAIRS = "--data.env tests.toy_tensor_envs.Stairs --data.env_kwargs.wind 0.1"
# A feature with state of its own adds a row here. Episodes are short, so that resumes fall inside later ones.
RUNS = {
    "cartpole": "",
    "pendulum": "--data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 30",
    "lunarlander": "--data.env LunarLander-v3 --data.rollout_steps 64 --data.total_steps 1280",
    "hopper": "--data.env Hopper-v5",
    "int keys in env_kwargs": "--data.env tests.toy_envs.PaysByTable --data.env_kwargs.table '{0: 1, 1: 5, x: .nan}'",
    "bf16": "--trainer.precision bf16-mixed",
    "another optimiser": "--model.optimizer RMSprop",
    "memory": "--config cartpole_memory --data.total_steps 320 --data.chunk_length 5 --model.network.memory_layers 2",
    "attention": "--config repeat_previous --data.num_envs 2 --data.rollout_steps 16 --data.total_steps 320 "
    "--data.num_minibatches 2 --data.chunk_length 5",
    "attention on sets and graphs with everything on two ranks": (
        f"{EVERYTHING} {ATTENTION} {SCENES} --trainer.devices 2 --data.total_steps 640"
    ),
    "attention in teams that explore": f"{EVERYTHING} {CREW} {EXPLORE} {ATTENTION} --data.multi_agent.method happo",
    "attention in turns": f"{EVERYTHING} {BRAWL} {ATTENTION} --trainer.precision bf16-mixed",
    "masks": "--data.env Taxi-v4 --data.env_kwargs.max_episode_steps 30",
    "whole episodes": "--data.whole_episodes true",
    "self-imitation": f"{SIL} --data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 21",
    "uniform replay": "--config overlays/sil --data.replay.alpha 0 --data.sign_rewards true",
    "exploration": f"{EXPLORE} --data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 21",
    "exploration with everything on two ranks": (
        f"{EVERYTHING} {PICKY} {EXPLORE} --trainer.devices 2 --data.total_steps 640"
    ),
    "exploration in teams": f"{EVERYTHING} {CREW} {EXPLORE} --data.multi_agent.method happo",
    "costs": "--data.env tests.toy_envs.Offers --data.env_kwargs.length 21 --model.lagrangian.cost_limit 5",
    "async": "--data.vectorization async",
    "shares of a worker": f"{PICKY} --data.num_envs 5 --data.num_workers 2 --data.total_steps 800",
    "tensor env with everything on two ranks": f"{EVERYTHING} {STAIRS} --trainer.devices 2 --data.total_steps 640",
    "staggered tensor env": f"{STAIRS} {ATTENTION} --data.rollout_source staggered --trainer.precision bf16-mixed",
    "minigrid": "--data.env MiniGrid-DoorKey-5x5-v0 --data.env_kwargs.max_steps 30 --data.vectorization async",
    "atari": (
        "--config pong --data.env_kwargs '{repeat_action_probability: 0.25, max_num_frames_per_episode: 150}' "
        "--data.vectorization sync --data.rollout_steps 8 --data.total_steps 160 --data.passes 1 "
        "--evaluation.every_steps 1000"
    ),
    "everything": f"{EVERYTHING} {PICKY}",
    "everything on two ranks": f"{EVERYTHING} {PICKY} --trainer.devices 2 --data.total_steps 640",
    "mujoco on two ranks": "--data.env Hopper-v5 --config overlays/lstm --trainer.devices 2 --data.total_steps 640",
    **{
        f"{method} with everything on two ranks": (
            f"{EVERYTHING} {CREW} --data.multi_agent.method {method} --data.vectorization async --trainer.devices 2 "
            f"--data.total_steps 640 --data.whole_episodes {method == 'happo'}"
        )
        for method in ("ippo", "happo")
    },
    "poker": "--config kuhn --data.num_envs 2 --data.rollout_steps 16 --data.total_steps 320 --evaluation.episodes 4",
    "turns with everything on two ranks": f"{EVERYTHING} {BRAWL} --trainer.devices 2 --data.total_steps 640",
    "turns with a policy each": (
        f"{BRAWL} {EXPLORE} --data.multi_agent.teams each --data.vectorization async --config overlays/gru "
        "--data.replay.updates 2 --evaluation.every_steps 200 "
        "--model.estimator '{class_path: gae, init_args: {each_pass: true}}' --trainer.precision bf16-mixed"
    ),
    "particles": "--config speaker_listener --data.num_envs 2 --data.rollout_steps 16 --data.total_steps 320",
    "three ranks": "--trainer.devices 3 --data.total_steps 960",  # with two, the order of a sum cannot matter
    "gpu": pytest.param(
        f"{EVERYTHING} --trainer.accelerator gpu --trainer.deterministic true",
        marks=GPU.marks,
    ),
}
LAST = "--ckpt_path run/checkpoints/last.ckpt"
FINISH = f"{LAST} --trainer.max_epochs -1"


@pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
def test_five_epochs_a_stop_and_five_more_equal_ten(options):
    start = fit
    if devices := re.search(r"devices (\d)", options):
        # Lightning starts one row's ranks itself. Unlike forks, they differ in the order of their sets.
        start = run if "happo" in options else partial(on_ranks, int(devices[1]), fit)
    start(f"{TINY} {options} --run_dir whole")
    start(f"{TINY} {options} --run_dir run --trainer.max_epochs 5")
    start(FINISH)
    assert len(rows("run")) == 10
    assert_same_run("whole", "run")


def test_every_compatible_feature_at_once_trains_and_resumes_exactly_on_two_ranks():
    """A shared network cannot go with a central critic, and `model.compile` has tests of its own."""
    options = (
        f"{TINY} {EVERYTHING} {CREW} --data.multi_agent.method mappo --data.vectorization async --trainer.devices 2 "
        "--data.total_steps 640 --data.sign_rewards true --trainer.precision bf16-mixed --wandb.mode offline "
        "--model.network.encoder tests.ranks.Joining --model.extra_losses.pull tests.ranks.Pull"
    )
    on_ranks(2, fit, f"{options} --run_dir whole")
    on_ranks(2, fit, f"{options} --run_dir run --trainer.max_epochs 5")
    assert "not exact" not in on_ranks(2, fit, FINISH)
    assert_same_run("whole", "run")
    last, state = rows("run")[-1], checkpoint("run")["state_dict"]
    assert all(last[name] != 0 for name in ("loss/pull", "loss/cost_value", "loss/policy/gunner", "sil/stored_steps"))
    assert "loss/sil" in last and state["proximal.averages.0.total"] > 1 and state["policy.policies.0.saw_masks"]


def test_demonstrations_with_memory_and_masks_resume_exactly_on_two_ranks():
    options = f"{TINY} {EVERYTHING} {PICKY} {EXPLORE} --data.vectorization sync"
    fit(f"{options} --run_dir teacher --trainer.max_epochs 1")
    cli("test --ckpt_path teacher/checkpoints/last.ckpt --episodes 3 --deterministic false --record demos")
    options += " --data.demonstrations demos --trainer.devices 2 --data.total_steps 256"
    on_ranks(2, fit, f"{options} --run_dir whole")
    on_ranks(2, fit, f"{options} --run_dir run --trainer.max_epochs 2")
    assert "not exact" not in on_ranks(2, fit, FINISH)
    assert_same_run("whole", "run")


def test_stopping_after_every_epoch_changes_nothing():
    options = f"{TINY} {EVERYTHING} --data.wrappers lit_ppo.envs.wrappers.PayForPosition"
    fit(f"{options} --run_dir whole")
    for epochs in range(1, 11):
        fit(f"{options} --run_dir run --trainer.max_epochs {epochs}")
    assert_same_run("whole", "run")
    seconds = [row["time/seconds"] for row in rows("run", timing=True)]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    ("env", "change", "reason"),
    [
        ("tests.toy_envs.Unseeded", "", "replaying an episode gave another result"),
        ("tests.toy_envs.vector --data.env_kwargs.mode SameStep", "", "comes as a VectorEnv"),
        (
            "CartPole-v1 --config overlays/lstm --data.chunk_length 4",
            "--data.num_envs 1",
            "has 2 envs a rank and this run has 1",
        ),
    ],
)
def test_envs_that_cannot_be_restored_start_new_episodes_and_it_says_so_once(env, change, reason, capsys):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 5 --data.env {env}")
    fit(f"{FINISH} {change}")
    output = capsys.readouterr().out
    assert output.count("new episodes start") == 1 and reason in output and rows("run")[-1]["env_steps"] == 320
