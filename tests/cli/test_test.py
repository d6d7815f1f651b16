import re

import pytest

from lit_ppo import PPO
from lit_ppo.support.seeding import Stream, derive_seed
from lit_ppo.support.seeding import test_seeds as fresh_seeds
from tests import toy_envs
from tests.helpers import TINY, cli, fit, refusal, train

LAST = "--ckpt_path run/checkpoints/last.ckpt"


def trained(options):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 1 --evaluation.episodes 0 {options}")


def scores(capsys, options=""):
    """Each line's numbers: the mean, its interval, the least and the most."""
    capsys.readouterr()
    cli(f"test {options if 'ckpt' in options else f'{LAST} {options}'}")
    lines = re.findall(r"^  (\S+) +mean (.*)", capsys.readouterr().out, re.M)
    return {name: list(map(float, re.findall(r"-?[\d.]+\b(?!%)", numbers))) for name, numbers in lines}


def test_the_mean_has_an_interval_and_short_episodes_are_not_favoured(capsys):
    trained("--data.env tests.toy_envs.LengthBySeed")
    margin = 1.96 * 49.5 / 100**0.5
    assert scores(capsys)["return"] == pytest.approx([50.5, 50.5 - margin, 50.5 + margin, 1, 100], abs=0.5)
    assert scores(capsys, "--episodes 1e1 --max_steps 9")["length"][0] == 5


def test_the_episodes_repeat_and_follow_the_seed_and_the_way_of_acting(capsys):
    trained("--data.env tests.toy_envs.Offers")
    first = scores(capsys)
    assert first == scores(capsys, "--data.num_envs 7") != scores(capsys, "--seed 1")
    assert scores(capsys, "--deterministic false")["cost"][0] == pytest.approx(4, abs=0.5)
    assert scores(capsys, "--data.env_kwargs.length 3")["length"] == [3] * 5


def test_its_seeds_are_above_any_that_a_run_uses():
    assert all(2**30 + 10**8 < fresh_seeds(seed, 10**6)[0] < 2**31 - 10**6 for seed in range(200))
    assert max(derive_seed(seed, Stream.ENVS) for seed in range(200)) < 2**30


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--data.env tests.toy_teams.Crew --data.multi_agent.teams each", {"return": 63, "return/crew_2": 18}),
        ("--data.env tests.toy_teams.Mixed --data.critic_keys secret --config overlays/gru", {"cost": 11}),
        ("--data.env tests.toy_envs.Picky --data.env_kwargs.source method --config overlays/lstm", {"length": 7}),
        ("--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [40,40,3]", {"length": 1}),
        ("--config cartpole_memory --data.rollout_steps 16 --data.env_kwargs.max_episode_steps 4", {"return": 4}),
    ],
)
def test_every_kind_of_policy(options, expected, capsys):
    trained(options)
    found = scores(capsys, "--episodes 4")
    assert {name: found[name][0] for name in expected} == expected


def test_a_plain_trainers_checkpoint_may_need_its_env_named(capsys):
    train(PPO(), env=lambda: toy_envs.Counter(), rollout_steps=4, total_steps=1).save_checkpoint("a.ckpt")
    assert "Name it with --data.env" in refusal(capsys, "--ckpt_path a.ckpt", "test")
    assert scores(capsys, "--ckpt_path a.ckpt --data.env tests.toy_envs.Counter")["return"] == [6] * 5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: --ckpt_path"),
        ("--ckpt_path run", "It is a folder"),
        (f"{LAST} --episodes 0", "--episodes must be a whole number from 1"),
        (f"{LAST} --episode 5", "Did you mean --episodes?"),
        (f"{LAST} --deterministic maybe", "--deterministic must be true or false"),
        (f"{LAST} --video run/checkpoints/last.ckpt", "ends in .mp4"),
        (f"{LAST} --data.env tests.toy_envs.Aim", "trained on actions Discrete(2), but data.env has Box"),
        (f"{LAST} --data.env tests.toy_teams.Crew", "trained on observations"),
        (f"{LAST} --data.gamma 1", "unknown key data.gamma"),
    ],
)
def test_bad_input(arguments, cause, capsys):
    trained("--data.env tests.toy_envs.Counter")
    assert cause in refusal(capsys, arguments, "test")
