"""A run of format 2 keeps the defaults that it had, however it is opened."""

import math
import shlex
import shutil
from itertools import product
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import yaml

from lit_ppo import PPO, NetworkConfig, RolloutDataModule
from lit_ppo.cli import main
from lit_ppo.runs.storage.migrations.changed_defaults import CHANGED, old_defaults_in
from lit_ppo.runs.storage.provenance import comparable
from lit_ppo.tools.report.groups import group
from lit_ppo.tools.report.runs import find_runs
from tests.fixtures.make import SEARCH, SWEEP
from tests.helpers import ROOT, TINY, Spy, assert_equal, checkpoint, cli, fit, make_trainer, refusal, rows

FIXTURES = ROOT / "tests" / "fixtures"
OLD = FIXTURES / "format2_defaults.ckpt"  # written by that release's `PPO()`, after one of three epochs
THEN = {key: then for key, (then, _) in CHANGED.items()}
STEPS = 3 * 8 * 128


class Fixed(PPO):
    """Takes none of its parent's keys."""

    def __init__(self):
        super().__init__()


def settings_of(saved):
    return old_defaults_in({"model": saved["hyper_parameters"], "data": saved["datamodule_hyper_parameters"]})


def test_the_table_has_the_defaults_of_that_release_and_of_this(config_of):
    assert settings_of(torch.load(OLD)) == THEN
    assert old_defaults_in(config_of("--config overlays/classic")) == THEN
    present = comparable(config_of(""))
    assert {key: present[key] for key in CHANGED} == {key: now for key, (_, now) in CHANGED.items()}


def test_a_base_lies_beneath_earlier_options_and_a_resumed_runs_own_settings(config_of):
    Path("mine.yaml").write_text("base: overlays/classic\ndata: {gae_lambda: 0.85}")
    data = config_of("--data.num_envs 2 --config mine.yaml")["data"]
    assert (data["num_envs"], data["gae_lambda"], data["gamma"]) == (2, 0.85, 0.99)  # option, preset, base
    network = config_of(f"--ckpt_path {FIXTURES / 'format2_plain.ckpt'} --config mine.yaml")["model"]["network"]
    assert network["hidden_sizes"] == [4]
    Path("mine.yaml").write_text("base: overlays/sil\n")
    assert config_of("--config mine.yaml")["data"]["replay"]["updates"] == 20


@pytest.mark.parametrize(
    ("base", "cause"), [("overlays/clasic", "overlays/classic"), ("mine.yaml", "a preset"), ("taxi", "it has one")]
)
def test_a_base_that_is_no_plain_preset_is_refused(base, cause, capsys):
    Path("mine.yaml").write_text(f"base: {base}\n")
    message = refusal(capsys, "--config mine.yaml")
    assert "mine.yaml" in message and cause in message


@pytest.mark.parametrize(("envs", "chunk", "expected"), [(16, 1, 16), (8, 16, 8), (1, 1, 4), (64, 1, 16), (6, 256, 6)])
def test_the_number_of_minibatches_follows_the_rollouts_size(envs, chunk, expected):
    data = RolloutDataModule(num_envs=envs, rollout_steps=max(chunk, 128), chunk_length=chunk)
    assert data.num_minibatches == expected


def with_actions(size):
    space = gym.spaces.Box(-2, 2, (size,))
    return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda action: action[:1], space)


@pytest.mark.parametrize(("size", "std"), [(1, 1.5), (2, 1.25), (5, 0.5), (17, 0.25)])
def test_the_first_deviation_follows_the_number_of_actions_and_the_config_holds_it(size, std, capsys):
    command = f"{TINY} --data.env {__name__}.with_actions --data.env_kwargs.size {size} --evaluation.episodes 0"
    for epochs in (1, 2):
        fit(f"{command} --model.learning_rate 0 --run_dir run --trainer.max_epochs {epochs}")
        written = yaml.safe_load(Path("run/config.yaml").read_text())["model"]["network"]["log_std_init"]
        assert written == pytest.approx(math.log(std), abs=0.005)
    assert checkpoint("run")["state_dict"]["policy.action_heads.0.log_std"].tolist() == pytest.approx([written] * size)
    assert "log_std_init" in refusal(capsys, "--ckpt_path run/checkpoints/last.ckpt --model.network.log_std_init 0")


def test_a_report_takes_auto_for_one_method_on_all_envs():
    command = f"{TINY} --data.env {__name__}.with_actions --data.total_steps 1 --evaluation.episodes 0"
    for size, value in product((1, 5), ("auto", -1)):
        fit(
            f"{command} --data.env_kwargs.size {size} --model.network.log_std_init {value} --run_dir runs/{size}{value}"
        )
    groups = group(find_runs([Path("runs")], []), task_keys=["data.env_kwargs.size"])
    assert [each.settings.partition("=")[2] for each in groups] == ["-1", "auto"] * 2


def test_a_base_gives_way_to_a_subclasss_own_values():
    class Own(RolloutDataModule):
        def __init__(self, gamma: float = 0.8, **kwargs):
            super().__init__(num_envs=16, num_minibatches=2, gamma=gamma, **kwargs)

    Path("mine.yaml").write_text("base: overlays/classic")
    new = "--config mine.yaml --run_dir run --wandb.mode disabled --evaluation.episodes 0"
    for epochs, start in ((1, new), (2, "--ckpt_path run/checkpoints/last.ckpt")):
        assert main(shlex.split(f"fit {start} --trainer.max_epochs {epochs}"), datamodule_class=Own) == 0
        used = checkpoint("run")["datamodule_hyper_parameters"]
        assert [used[key] for key in ("num_envs", "num_minibatches", "gamma", "gae_lambda")] == [16, 2, 0.8, 0.95]


@pytest.mark.parametrize("make", [PPO, Fixed, lambda: Fixed.load_from_checkpoint(OLD)])
def test_a_script_that_names_no_key_goes_on_as_the_command_does(make):
    fit(f"--ckpt_path {OLD} --run_dir run --wandb.mode disabled --evaluation.episodes 0 --trainer.accelerator cpu")
    path = OLD
    for epochs in (2, 3):  # the second time from a checkpoint of the present format
        trainer = make_trainer(spy := Spy(), max_epochs=epochs)
        trainer.fit(make(), datamodule=RolloutDataModule(total_steps=STEPS), ckpt_path=path)
        trainer.save_checkpoint(path := Path("later.ckpt"))
        assert [len(batch.advantage.flatten()) for batch in spy.batches[0]] == [256] * 40
    assert settings_of(torch.load(path)) == THEN
    assert_equal(torch.load(path)["state_dict"], checkpoint("run")["state_dict"])


def test_a_script_may_still_change_a_key():
    trainer = make_trainer(max_epochs=2)
    trainer.fit(PPO(learning_rate=5e-4), datamodule=RolloutDataModule(total_steps=STEPS, passes=1), ckpt_path=OLD)
    assert trainer.global_step == 40 + 4 and trainer.model.hparams["learning_rate"] == 5e-4


def test_an_option_may_ask_for_the_present_default():
    fit(f"--ckpt_path {OLD} --run_dir run --wandb.mode disabled --evaluation.episodes 0 --data.gamma 0.995")
    assert checkpoint("run")["datamodule_hyper_parameters"]["gamma"] == 0.995


def test_a_subclass_without_those_keys_goes_on_by_the_command():
    saved = torch.load(OLD) | {"model_class": "Fixed"}
    saved["run"] = {"id": "0a1b2c3d", "config": {"model": {}, "data": saved["datamodule_hyper_parameters"]}}
    torch.save(saved, "old.ckpt")
    options = "fit --ckpt_path old.ckpt --run_dir run --wandb.mode disabled --evaluation.episodes 0"
    assert main(shlex.split(options), model_class=Fixed) == 0
    assert settings_of(checkpoint("run")) == THEN and rows("run")[-1]["env_steps"] == STEPS


def test_a_new_run_from_its_weights_takes_its_network_and_nothing_else():
    fit(f"--init_from {OLD} --run_dir run --wandb.mode disabled --evaluation.episodes 0 --trainer.max_epochs 1")
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["data"]["num_minibatches"] == 16
    assert old_defaults_in(config) == {key: then for key, then in THEN.items() if key.startswith("model.network")}


@pytest.mark.parametrize(
    ("kind", "command", "new"),
    [("sweep", f"{SWEEP} --seeds 3", "sweep/*/3"), ("search", f"{SEARCH} --trials 3", "search/trials/2")],
)
def test_a_further_run_of_a_sweep_or_a_search_is_like_the_earlier_ones(kind, command, new):
    shutil.unpack_archive(FIXTURES / f"format2_{kind}.zip")
    cli(command)
    (run,) = Path().glob(new)
    network = NetworkConfig(**checkpoint(run)["policy"]["network"])
    assert (network.activation, network.layer_norm) == ("tanh", False)
