import re

import pytest

from tests.helpers import TINY, cli, fit

LAST = "--ckpt_path run/checkpoints/last.ckpt"


def trained(options):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 1 --evaluation.episodes 0 {options}")


def scores(capsys, options=""):
    """Each line's numbers: the mean, its interval, the least and the most."""
    capsys.readouterr()
    cli(f"test {options if 'ckpt' in options else f'{LAST} {options}'}")
    lines = re.findall(r"^  (\S+) +mean (.*)", capsys.readouterr().out, re.M)
    return {name: list(map(float, re.findall(r"-?[\d.]+\b(?!%)", numbers))) for name, numbers in lines}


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
