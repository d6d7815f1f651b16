"""No command destroys what lit_ppo did not write."""

from pathlib import Path

import pytest

from tests.helpers import TINY, cli, fit, rows

SHORT = f"{TINY} --data.total_steps 64"
LAST = "--ckpt_path run/checkpoints/last.ckpt"


def is_kept(content):
    return any(path.read_bytes() == content for path in Path().rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("report run --output out", "out/report.tex"),
        ("report run --output out", "out/curves.png"),
        (f"export {LAST} --output out/a.onnx", "out/a.onnx"),
        (f"test {LAST} --episodes 1 --video out/a.mp4", "out/a.mp4"),
        (f"sweep {SHORT} --output runs --slurm out/job.sh", "out/job.sh"),
        (f"tune {SHORT} --trials 1 --finalists 1 --fresh_seeds 1 --output out", "out/best.yaml"),
        (f"tune {SHORT} --trials 1 --finalists 1 --fresh_seeds 1 --output out", "out/trials.csv"),
    ],
)
def test_a_file_in_the_way_is_kept_and_the_commands_own_is_replaced(command, file):
    fit(f"{SHORT} --run_dir run")
    Path("out").mkdir()
    Path(file).write_text("mine")
    cli(command)
    cli(command)
    assert is_kept(b"mine") and Path(file).read_bytes() != b"mine" and len(list(Path("out").glob("*.kept-*"))) == 1


@pytest.mark.parametrize(
    ("file", "edit"),
    [
        ("config.yaml", lambda text: b"# why I ran this\n" + text),
        ("config.yaml", lambda text: text.replace(b"gamma: 0.99", b"gamma: 0.5")),
        ("metrics.csv", lambda text: text.replace(b"\n", b"\r")),
        ("metrics.csv", lambda text: text.replace(b"\n", b"\r\n").rstrip()),
        ("metrics.csv", lambda text: text.replace(b",", b";").replace(b".", b",")),
    ],
)
def test_a_resume_reads_an_edited_file_whole_and_keeps_it(file, edit):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 2")
    before, path = rows("run"), Path("run", file)
    path.write_bytes(edited := edit(path.read_bytes()))
    fit(f"{TINY} --run_dir run --trainer.max_epochs 3")
    assert is_kept(edited) and rows("run")[:2] == before and len(rows("run")) == 3


@pytest.mark.parametrize("change", ["max_steps 5", "deterministic false", "env_kwargs.max_episode_steps 5"])
def test_a_best_checkpoint_that_no_longer_counts_is_kept(change):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 2")
    best = Path("run/checkpoints/best.ckpt").read_bytes()
    fit(f"{TINY} --run_dir run --trainer.max_epochs 3 --evaluation.{change}")
    assert is_kept(best) and Path("run/checkpoints/best.ckpt").read_bytes() != best


def test_an_edited_hub_config_is_not_overwritten():
    fit(f"{SHORT} --run_dir run")
    export, config = f"export {LAST} --format hub --episodes 1 --output hub", Path("hub/config.json")
    cli(export)
    cli(export)
    config.write_bytes(edited := config.read_bytes().replace(b"CartPole-v1", b"CartPole-v0"))
    cli(export, code=2)
    assert is_kept(edited)
