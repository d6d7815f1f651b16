import re

import pytest
import yaml

from lit_ppo.cli.config_file import parse_yaml
from lit_ppo.cli.parser import key_types
from tests.helpers import ROOT, fit


def example(page):
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], scope := {})
    return scope


def test_the_readmes_example_learns_with_the_defaults_and_a_plain_trainer():
    scope = example("README.md")
    assert scope["trainer"].callback_metrics["episode/return"] > 200  # a random policy gets 22
    assert scope["action"] in (0, 1) and 50 < scope["value"] < 110  # at most 1 / (1 - 0.99), give or take


def test_the_other_examples_run():
    assert example("docs/environments.md")["roller"].episodes.kept
    assert example("docs/networks.md")["trainer"].lightning_module.policy.actor.encoder.size == 256
    assert example("docs/self-imitation.md")["steps"]["obs"].shape == (32, 4)
    scope = example("docs/several-agents.md")
    assert list(scope["actions"]) == list(scope["values"]) == scope["env"].agents
    assert example("docs/extending.md")["trainer"].callback_metrics["loss/penalty"] > 0


def test_every_key_is_documented_with_its_default(capsys):
    def printed(options=""):
        with pytest.raises(SystemExit):
            fit(f"{options} --print_config")
        return yaml.safe_load(capsys.readouterr().out)

    switches = ("data.replay.", "model.ewma.", "model.lagrangian.")
    config, all_on = printed(), printed(" ".join(f"--{key[:-1]} {{}}" for key in switches))
    section = (ROOT / "docs/configuration.md").read_text().split("## Trainer options")[0]
    table = dict(re.findall(r"^\| `([\w.]+)` \| ?`?(.*?)`? \|", section, re.M))
    for key in key_types():
        if not key.startswith("trainer.") and key not in ("run_dir", "ckpt_path", "init_from"):
            default = all_on if key.startswith(switches) else config
            for name in key.split("."):
                default = default[name]
            assert parse_yaml(table[key], key) == default
