import os
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

from tests import toy_envs
from tests.forks import on_ranks
from tests.helpers import TINY, assert_same_run, cli, fit, refusal, wandb_records

RECORD = "--ckpt_path run/checkpoints/last.ckpt --episodes 1 --video films/out.mp4"


@pytest.fixture(autouse=True)
def no_display(isolated):
    os.environ.pop("DISPLAY", None)
    os.environ.update(WANDB_DATA_DIR=str(Path("data").absolute()), WANDB_CACHE_DIR=str(Path("cache").absolute()))


def trained(options):
    fit(f"{options} {TINY} --run_dir run --trainer.max_epochs 1")


def film(path="films/out.mp4"):
    meta, *frames = imageio_ffmpeg.read_frames(str(path))
    return meta["fps"], np.array([np.frombuffer(frame, np.uint8).reshape(*meta["size"][::-1], 3) for frame in frames])


@pytest.mark.parametrize("options", ["", "--data.vectorization async"])
def test_it_shows_one_episode_from_its_reset_to_its_last_step(options):
    trained(f"--data.env tests.toy_envs.Drawn {options}")
    cli(f"test {RECORD}")
    fps, frames = film()
    assert fps == 4 and frames.shape == (4, 5 * 46, 7 * 46, 3) and len(list(Path("films").iterdir())) == 1
    assert frames.mean((1, 2, 3)) == pytest.approx([0, 50, 100, 150], abs=3)


@pytest.mark.parametrize(
    "options", ["--config taxi --config overlays/lstm", "--config speaker_listener", "--data.vectorization native"]
)
def test_real_envs_are_recorded_with_no_display(options):
    trained(options)
    cli(f"test {RECORD} --max_steps 6 --deterministic false")
    frames = film()[1]
    assert len(frames) == 7 and np.abs(np.diff(frames.astype(int), axis=0)).max() > 50


@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_an_env_that_raises_on_an_illegal_action_is_recorded_to_its_end(source, monkeypatch):
    monkeypatch.setattr(toy_envs.Picky, "render", lambda self: np.zeros((4, 4, 3), np.uint8))
    trained(f"--data.env tests.toy_envs.Picky --data.env_kwargs '{{source: {source}, length: 40}}'")
    cli(f"test {RECORD} --deterministic false")
    assert len(film()[1]) == 41


def test_an_env_that_cannot_render_is_refused_and_an_older_video_is_kept(capsys, monkeypatch):
    trained("--data.env tests.toy_envs.Counter")
    Path("films").mkdir()
    Path("films/out.mp4").write_text("older")
    assert 'render_mode="rgb_array"' in refusal(capsys, RECORD, "test") and Path("films/out.mp4").read_text() == "older"
    assert "render()" in refusal(capsys, "--data.env tests.toy_envs.Counter --evaluation.video true")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert 'pip install ".[video]"' in refusal(capsys, RECORD, "test")
    assert 'pip install ".[video]"' in refusal(capsys, "--evaluation.video true")


def test_of_two_ranks_the_first_records():
    on_ranks(
        2, fit, f"{TINY} --data.env tests.toy_envs.Drawn --run_dir run --evaluation.video true --trainer.devices 2"
    )
    assert sorted(int(path.stem) for path in Path("run/videos").iterdir()) == [64, 128, 192, 256, 320]


def test_the_last_evaluation_of_a_run_that_stopped_early_is_recorded():
    stop = "{class_path: EarlyStopping, init_args: {monitor: env_steps, mode: max, stopping_threshold: 40}}"
    options = "--data.env tests.toy_envs.Drawn --evaluation.every_steps 1000 --evaluation.video true"
    fit(f"{TINY} {options} --run_dir run --trainer.callbacks+ '{stop}'")
    assert [path.name for path in Path("run/videos").iterdir()] == ["64.mp4"]


def test_evaluation_videos_and_checkpoints_reach_wandb_and_leave_training_alone():
    options = f"{TINY} --data.env tests.toy_envs.Drawn --evaluation.every_steps 160"
    fit(f"{options} --run_dir plain")
    fit(f"{options} --run_dir run --evaluation.video true --wandb.mode offline --wandb.log_checkpoints true")
    assert_same_run("plain", "run")
    assert [len(film(f"run/videos/{steps}.mp4")[1]) for steps in (160, 320)] == [4, 4]
    (path,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    records = list(wandb_records(path))
    history = [{"/".join(item.nested_key) or item.key: item.value_json for item in r.history.item} for r in records]
    filmed = [row for row in history if any(key.startswith("eval/video") for key in row)]
    assert [row["env_steps"] for row in filmed] == ["160", "320"] and len(list(path.parent.rglob("*.mp4"))) == 2
    artifacts = [record.artifact for record in records if record.HasField("artifact")]
    assert [(own.type, own.manifest.contents[0].path) for own in artifacts] == [
        ("model", "last.ckpt"),
        ("model", "best.ckpt"),
    ]
