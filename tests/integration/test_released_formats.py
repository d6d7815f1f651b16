import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from lit_ppo import PPO, RolloutDataModule, load_agent
from lit_ppo.cli.stacking import read_arguments
from lit_ppo.runs.storage.migrations.old_checkpoints import migrate
from lit_ppo.support.errors import BadInput
from tests.fixtures.make import CHECKPOINTS, KINDS, RUN, SEARCH, SIZES, SWEEP, VERSIONS, behaviour
from tests.helpers import ROOT, Spy, checkpoint, cli, fit, make_trainer, refusal, rows

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize(("version", "kind"), CHECKPOINTS)
def test_every_format_loads_acts_and_resumes(version, kind, capsys):
    shutil.copy(path := FIXTURES / f"format{version}_{kind}.ckpt", "old.ckpt")
    then = json.loads(path.with_suffix(".json").read_text())
    assert behaviour("old.ckpt", kind) == pytest.approx(then, rel=1e-4, abs=1e-4)
    assert PPO.load_from_checkpoint("old.ckpt").network.hidden_sizes == [4]
    fit("--ckpt_path old.ckpt --run_dir run --trainer.max_epochs -1")
    assert [row["env_steps"] for row in rows("run")] == [48, 64]
    assert "starts empty" not in capsys.readouterr().out
    row = rows("run")[0]
    if (next_row := path.with_suffix(".next_row.json")).exists():
        # With whole episodes, format 1's release measured this on the steps it trained on, not on the newest.
        expected = {name: value for name, value in json.loads(next_row.read_text()).items() if "explained" not in name}
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-2, abs=1e-4)
    else:
        assert row.get("sil/stored_steps") == (24 if kind == "recurrent" else None)


@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_a_script_of_format_2_goes_on_without_text_or_positions_and_with_its_statistics(is_loaded_first):
    settings = torch.load(path := FIXTURES / "format2_inputs.ckpt")["run"]["config"]
    expected = json.loads(path.with_suffix(".next_row.json").read_text())
    for epochs in (3, 4):  # the second time from a checkpoint of the present format
        model = PPO.load_from_checkpoint(path) if is_loaded_first else PPO(**settings["model"])
        trainer = make_trainer(spy := Spy(), max_epochs=epochs)
        trainer.fit(model, datamodule=RolloutDataModule(**settings["data"]), ckpt_path=path)
        trainer.save_checkpoint(path := Path("later.ckpt"))
        assert model.policy.inputs.entries["tiny"].normalizer.std.item() == pytest.approx(1e-4)  # format 2's floor
        assert "note/@words" not in spy.batches[0][0].step.obs
        if epochs == 3:
            assert spy.rows[-1]["loss/total"] == pytest.approx(expected["loss/total"], rel=1e-3)


def test_a_policy_without_text_or_positions_is_scored_and_starts_a_new_run(capsys):
    path = FIXTURES / "format2_inputs.ckpt"
    cli(f"test --ckpt_path {path}")
    again = f"{KINDS['inputs']} {SIZES} --init_from {path} --run_dir run"
    assert "model.network.ordered False" in refusal(capsys, f"{again} --model.network.ordered true")
    fit(again)
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")


def unpack(version, kind):
    shutil.unpack_archive(FIXTURES / f"format{version}_{kind}.zip")


@pytest.mark.parametrize(
    "how", [f"{RUN} --trainer.max_epochs -1", "fit --config run/config.yaml --trainer.max_epochs -1"]
)
@pytest.mark.parametrize("version", VERSIONS)
def test_a_run_folder_goes_on_as_it_was_by_its_own_command_or_its_own_config(version, how):
    unpack(version, "run")
    before = rows("run")
    cli(how)
    assert rows("run")[:2] == before and rows("run")[-1]["env_steps"] == 64
    assert checkpoint("run")["run"]["config"]["model"]["sil"]["normalize"] == (version > 1)
    assert checkpoint("run")["run"]["changes"] == [] and not Path("run/superseded").exists()


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_hub_folder_acts_scores_and_trains_again(version, capsys):
    unpack(version, "hub")
    then = json.loads((FIXTURES / f"format{version}_hub.json").read_text())
    assert behaviour("hub", "hub") == pytest.approx(then, rel=1e-4, abs=1e-4)
    cli("test --ckpt_path hub", trusts_the_tests=False)
    score = yaml.safe_load(Path("hub/README.md").read_text().split("---")[1])["model-index"][0]["results"][0]
    assert f"mean {score['metrics'][0]['value'].split()[0]} " in capsys.readouterr().out
    fit("--config hub/config.yaml --init_from hub --run_dir again --wandb.mode disabled")


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_sweep_goes_on_and_its_old_and_new_seeds_are_one_group(version, capsys):
    unpack(version, "sweep")
    cli(f"{SWEEP} --seeds 1-3 --trainer.max_epochs -1")
    assert "of which 1 finished earlier" in capsys.readouterr().out
    assert {row["runs"] for row in csv.DictReader(Path("sweep/curves.csv").read_text().splitlines())} == {"3"}


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_search_goes_on(version):
    unpack(version, "search")
    before = Path("search/trials.csv").read_text().splitlines()
    cli(f"{SEARCH} --trials 3")
    after = Path("search/trials.csv").read_text().splitlines()
    assert after[:3] == before and after[3].startswith("2,complete")


def test_format_2s_list_of_batch_sources_gets_the_names_that_its_state_was_saved_under():
    saved = torch.load(FIXTURES / "format2_plain.ckpt")
    saved["run"]["config"]["data"]["batch_sources"] = saved["datamodule_hyper_parameters"]["batch_sources"] = ["a.B"]
    Path("config.yaml").write_text(yaml.safe_dump(saved["run"]["config"]))
    migrate(saved)
    assert saved["run"]["config"]["data"]["batch_sources"] == {"source_0": "a.B"}
    assert read_arguments(["--config", "config.yaml"], {})[0][0][0]["data"]["batch_sources"] == {"source_0": "a.B"}


def test_what_format_2_saved_and_cannot_restore_does_not_stop_its_resume(capsys):
    saved = torch.load(FIXTURES / "format2_plain.ckpt")
    saved["data"]["ranks"][0]["rollout_source"]["attributes"]["late"] = ["kept", "function", "<lambda>"]
    torch.save(saved, "old.ckpt")
    fit("--ckpt_path old.ckpt --run_dir run --trainer.max_epochs -1")
    assert "late is not restored" in capsys.readouterr().out


def flip_a_weight(content):
    weights = (
        torch.load(FIXTURES / "format1_plain.ckpt")["state_dict"]["policy.actor.layers.0.weight"].numpy().tobytes()
    )
    Path("bad.ckpt").write_bytes(content.replace(weights, weights[::-1]))


DAMAGE = {
    "missing": (lambda content: None, "no checkpoint at"),
    "folder": (lambda content: Path("bad.ckpt").mkdir(), "It is a folder"),
    "empty": (lambda content: Path("bad.ckpt").touch(), "truncated"),
    "truncated": (lambda content: Path("bad.ckpt").write_bytes(content[:-100]), "truncated"),
    "flipped": (flip_a_weight, "damaged"),
    "text": (lambda content: Path("bad.ckpt").write_text("data:\n"), "not a checkpoint"),
    "zip": (lambda content: Path(shutil.make_archive("x", "zip", FIXTURES)).rename("bad.ckpt"), "not a checkpoint"),
    "tensor": (lambda content: torch.save(torch.ones(1), "bad.ckpt"), "not a lit_ppo checkpoint"),
    "foreign": (lambda content: torch.save({"state_dict": {}}, "bad.ckpt"), "not a lit_ppo checkpoint"),
    "partial": (lambda content: torch.save({"format_version": 1, "policy": {}}, "bad.ckpt"), "lacks model_class and"),
    "newer": (lambda content: torch.save({"format_version": 99}, "bad.ckpt"), "format version 99"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_refused_by_name(kind, capsys):
    damage, cause = DAMAGE[kind]
    damage((FIXTURES / "format1_plain.ckpt").read_bytes())
    message = refusal(capsys, "--ckpt_path bad.ckpt")
    assert "bad.ckpt" in message and cause in message
    with pytest.raises(BadInput, match=cause):
        load_agent("bad.ckpt")


def test_lightnings_own_loader_refuses_a_newer_format_too():
    torch.save(torch.load(FIXTURES / "format1_plain.ckpt") | {"format_version": 99}, "new.ckpt")
    with pytest.raises(BadInput, match="format version 99"):
        PPO.load_from_checkpoint("new.ckpt")
