"""A run's files are deleted, cut short or edited, between two commands or during one."""

import io
import json
import shutil
import zipfile
from contextlib import chdir, redirect_stderr, suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytorch_lightning import Callback

from lit_ppo import load_agent
from lit_ppo.cli import main
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.errors import BadInput
from tests.helpers import ROOT, TINY, assert_equal, checkpoint, fit, refusal, rows

RUN = f"{TINY} --data.total_steps 128 --evaluation.episodes 1 --run_dir run"
LAST, BEST = "checkpoints/last.ckpt", "checkpoints/best.ckpt"
FILES = ["config.yaml", "run.json", "metrics.csv", LAST, BEST]
REMOVED = "removed"
VALUES = [REMOVED, None, "text", -1, 0, 2.5, [], [1], {}, {"a": 1}]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folders of a run that is paused after three of its four epochs, and of the whole run."""
    with chdir(folder := tmp_path_factory.mktemp("runs")):
        fit(f"{RUN} --run_dir whole")
        fit(f"{RUN} --trainer.max_epochs 3")
    return folder / "run", folder / "whole"


@pytest.fixture
def paused(runs):
    shutil.copytree(runs[0], "run")


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file() and path.name != ".lock"}


def paths_in(tree, path=()):
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    return [found for key, child in children for found in [(*path, key), *paths_in(child, (*path, key))]]


def edited(tree, path, value):
    parent = reduce(getitem, path[:-1], tree)
    if value is REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return tree


def damage(path, how, random):
    def edit(tree):
        depth = random.randint(1, 6)  # or nearly every edit would be of a leaf
        return edited(tree, random.choice(paths_in(tree))[:depth], random.choice(VALUES))

    content = bytearray(path.read_bytes())
    path.unlink()
    if how == "made a folder":
        path.mkdir()
    elif how == "cut short":
        path.write_bytes(content[: random.randrange(len(content))])
    elif how == "flipped":
        content[random.randrange(len(content))] ^= 1 << random.randrange(8)
        path.write_bytes(content)
    elif how == "edited" and path.suffix == ".ckpt":
        saved = torch.load(io.BytesIO(content))  # deeper edits are taken as meant, and have a test of their own
        torch.save(edited(saved, (random.choice([*saved]),), random.choice([REMOVED, None])), path)
    elif how == "edited" and path.suffix == ".csv":
        table = edit([line.split(",") for line in content.decode().splitlines()])
        path.write_text("".join(f"{','.join(map(str, row)) if isinstance(row, list) else row}\n" for row in table))
    elif how == "edited":
        path.write_text(json.dumps(edit(yaml.safe_load(bytes(content)))))


def goes_on(arguments):
    """Return whether the command succeeds. If it does not, it must be refused in a few lines."""
    with redirect_stderr(said := io.StringIO()):
        code = main(arguments.split())
    assert code == 0 or (code == 2 and len(said.getvalue().splitlines()) <= 4), said.getvalue()
    assert "Traceback" not in said.getvalue()
    return code == 0


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    how=st.sampled_from(["deleted", "made a folder", "cut short", "flipped", "edited", "edited"]),
    random=st.randoms(use_true_random=True),
)
def test_a_run_with_one_damaged_file_goes_on_or_is_refused_and_loses_nothing_else(runs, name, how, random):
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree(runs[0], "run")
    damage(path := Path("run", name), how, random)
    before = contents()
    if path.suffix == ".ckpt":
        with suppress(BadInput):
            load_agent(path)
        goes_on(f"test --ckpt_path {path} --episodes 1 --max_steps 5")
    else:
        goes_on("report run --metric episode/return")
    if not goes_on(f"fit {RUN}"):
        assert contents() == before
        return
    assert rows("run")[-1]["env_steps"] == 128
    if name != "metrics.csv":
        old = before[Path("run/metrics.csv")]
        assert any(path.read_bytes().startswith(old) for path in Path("run").rglob("metrics.csv"))
    for kind in ["last"] if name == BEST else ["last", "best"]:
        assert_equal(checkpoint("run", kind)["state_dict"], checkpoint(runs[1], kind)["state_dict"])


@pytest.mark.parametrize("offset", [6, 10, 38, 46], ids=["version", "compression", "attributes", "name"])
def test_a_flipped_bit_in_a_checkpoints_zip_directory_is_refused(paused, offset, capsys):
    content = bytearray((path := Path("run", LAST)).read_bytes())
    content[zipfile.ZipFile(path).start_dir + offset] ^= 0x10 if offset == 38 else 0x80
    path.write_bytes(content)
    for command in ("fit", "test"):
        assert "last.ckpt cannot be read" in refusal(capsys, f"--ckpt_path {path}", command)


def test_a_checkpoint_that_lacks_any_entry_is_refused_briefly_or_goes_on_the_same(runs):
    saved, refused = checkpoint(runs[0]), []
    of_adam = [("optimizer_states", 0, "state", 0, "exp_avg"), ("optimizer_states", 0, "param_groups", 0, "betas")]
    of_a_rank = [("data", "ranks", 0, *path) for path in paths_in(saved["data"]["ranks"][0]) if len(path) <= 2]
    others = [path for path in paths_in(saved) if len(path) <= (3 if path[0] in ("data", "loops") else 2)]
    for path in of_adam + of_a_rank + others:
        if isinstance(path[-1], str) and not (len(path) > 1 and path[0].endswith("hyper_parameters")):
            shutil.rmtree("run", ignore_errors=True)
            shutil.copytree(runs[0], "run")
            torch.save(edited(checkpoint("run"), path, REMOVED), f"run/{LAST}")
            if goes_on(f"fit {RUN}"):
                assert rows("run") == rows(runs[1]), path
                assert_equal(checkpoint("run")["state_dict"], checkpoint(runs[1])["state_dict"])
            else:
                refused.append(path)
    assert {("callbacks",), ("data", "history", "episodes"), *of_adam} <= {*refused}
    assert ("hparams_name",) not in refused


def test_a_checkpoint_that_was_edited_on_purpose_goes_on(paused, runs):
    saved = checkpoint("run") | {"my_note": "without Adam's moments"}
    saved["optimizer_states"][0]["state"].clear()
    torch.save(saved, f"run/{LAST}")
    fit(RUN)
    assert rows("run")[-1]["env_steps"] == 128 and rows("run") != rows(runs[1])


def test_a_format_1_policy_with_any_setting_removed_or_retyped_acts_the_same_or_is_refused():
    content = (fixture := ROOT / "tests/fixtures/format1_plain.ckpt").read_bytes()
    observation, loaded = [0.1, 0.2, 0.3, 0.4], 0
    expected = load_agent(fixture).value(observation)
    for path in paths_in({"policy": torch.load(io.BytesIO(content))["policy"]}):
        for value in (REMOVED, "text"):
            torch.save(edited(torch.load(io.BytesIO(content)), path, value), "old.ckpt")
            with suppress(BadInput):
                assert load_agent("old.ckpt").value(observation) == expected, (path, value)
                loaded += 1
    assert loaded


@pytest.mark.parametrize("start", [RUN, f"--ckpt_path run/{BEST}"])
def test_without_last_the_run_goes_back_says_so_and_keeps_its_rows_and_best(paused, start, capsys):
    Path("run", LAST).unlink()
    before = contents()
    fit(f"{start} --trainer.max_epochs -1")
    (kept,) = Path("run/superseded").iterdir()
    said = capsys.readouterr().out
    assert "last.ckpt is missing, so the run goes back to step" in said and str(kept) in said
    for path in (Path("run/metrics.csv"), Path("run", BEST)):
        assert (kept / path.name).read_bytes() == before[path]
    assert [row["env_steps"] for row in rows("run")] == [32, 64, 96, 128]


def test_rows_that_are_missing_at_a_resume_are_reported(paused, capsys):
    Path("run/metrics.csv").write_text("env_steps\n32\n")
    fit(RUN)
    assert "lacks its rows after step 32" in capsys.readouterr().out


def test_another_id_in_run_json_is_refused(paused, capsys):
    Path("run/run.json").write_text('{"id": "other"}')
    assert "run.json" in refusal(capsys, RUN)


def replace_as_an_editor_does():
    Path("new").write_text("env_steps;note\r\n32;hello")
    Path("new").replace("run/metrics.csv")


ACCIDENTS = {
    "deleted": (Path("run/metrics.csv").unlink, "metrics.csv was deleted or changed"),
    "cut short": (lambda: Path("run/metrics.csv").write_text("env_st"), "metrics.csv was deleted or changed"),
    "replaced": (replace_as_an_editor_does, "metrics.csv was deleted or changed"),
    "checkpoints": (lambda: shutil.rmtree("run/checkpoints"), "last.ckpt was deleted"),
    "folder": (lambda: shutil.rmtree("run"), "run.json was deleted"),
}


class Accident(Callback):
    def __init__(self, name: str):
        self.name = name

    def on_train_epoch_start(self, trainer, module):
        ACCIDENTS[self.name][0]()

    def on_train_end(self, trainer, module):
        with pytest.raises(BadInput, match="in use"), RunFolder(Path("run")).locked():
            pass


@pytest.mark.parametrize("name", ACCIDENTS)
def test_what_is_deleted_or_changed_during_a_run_is_reported_and_written_again(paused, runs, name, capsys):
    callback = f"{{class_path: tests.system.cli.test_damaged_runs.Accident, init_args: {{name: {name}}}}}"
    fit(f"--ckpt_path run/{LAST} --trainer.max_epochs -1 --trainer.callbacks+ '{callback}'")
    assert capsys.readouterr().out.count(ACCIDENTS[name][1]) == 1
    assert rows("run") == rows(runs[1]) and all(Path("run", file).is_file() for file in FILES)
