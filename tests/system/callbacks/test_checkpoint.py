import resource
from pathlib import Path

from tests.helpers import TINY, assert_same_run, fit, rows, run
from tests.integration.callbacks.test_checkpoint import EVERY_EPOCH, give_scores, steps_in


def test_under_a_cost_limit_best_keeps_it_or_else_comes_nearest(monkeypatch):
    epochs = [
        (9, 30, True),
        (1, 20, True),
        (99, 21, False),
        (-5, 10, True),
        (-6, 0, False),
        (99, 11, False),
        (0, 3, True),
    ]
    for epoch, (reward, cost, is_best) in enumerate(epochs, start=1):
        give_scores(monkeypatch, [reward], cost)
        fit(f"{TINY} --run_dir run --model.lagrangian.cost_limit 10 --trainer.max_epochs {epoch}")
        assert (steps_in("run", "best") == 32 * epoch) == is_best


def test_a_write_that_runs_out_of_room_loses_nothing():
    fit(f"{EVERY_EPOCH} --run_dir whole")
    fit(f"{EVERY_EPOCH} --run_dir run --trainer.max_epochs 3")
    before = Path("run/checkpoints/last.ckpt").read_bytes()
    limit = (len(before) // 2,) * 2
    output = run(f"{EVERY_EPOCH} --run_dir run", 1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert "File too large" in output and ".ckpt" in output and "Traceback" not in output
    assert Path("run/checkpoints/last.ckpt").read_bytes() == before and len(rows("run")) == 4
    assert not list(Path("run").rglob("*.partial"))
    fit(f"{EVERY_EPOCH} --run_dir run")
    assert_same_run("whole", "run")
