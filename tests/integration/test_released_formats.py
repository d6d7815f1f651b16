import json
import shutil
from pathlib import Path

import pytest
import torch

from lit_ppo import PPO, load_agent
from lit_ppo.runtime.storage.checkpoints import FORMAT_VERSION
from lit_ppo.support.errors import BadInput
from tests.fixtures.make import KINDS, behaviour
from tests.helpers import ROOT, fit, refusal, rows

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_loads_acts_and_resumes(version, kind, capsys):
    shutil.copy(path := FIXTURES / f"format{version}_{kind}.ckpt", "old.ckpt")
    then = json.loads(path.with_suffix(".json").read_text())
    assert behaviour("old.ckpt", kind) == pytest.approx(then, rel=1e-4, abs=1e-4)
    assert PPO.load_from_checkpoint("old.ckpt").network.hidden_sizes == [4]
    loss = "--model.sil.normalize false" if version == 1 else ""  # the loss that its next row was written with
    fit(f"--ckpt_path old.ckpt --run_dir run --trainer.max_epochs -1 {loss}")
    assert [row["env_steps"] for row in rows("run")] == [48, 64]
    assert "starts empty" not in capsys.readouterr().out
    row = rows("run")[0]
    if (next_row := path.with_suffix(".next_row.json")).exists():
        # With whole episodes, format 1's release measured this on the steps it trained on, not on the newest.
        expected = {name: value for name, value in json.loads(next_row.read_text()).items() if "explained" not in name}
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-2, abs=1e-4)
    else:
        assert row.get("sil/stored_steps") == (24 if kind == "recurrent" else None)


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
