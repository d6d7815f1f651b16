import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests import toy_envs
from tests.helpers import TINY, assert_same_run, checkpoint, command, fit, refusal, rows, run

# The envs signal their own process at a set step, so that nothing here depends on timing.
OPTIONS = f"{TINY} --data.env tests.toy_envs.Signalling --evaluation.every_steps 1000"


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGUSR1", 143)])
def test_a_signal_finishes_the_epoch_saves_and_exits_non_zero(name, code, monkeypatch, capsys):
    fit(f"{OPTIONS} --run_dir whole")
    handler = signal.getsignal(getattr(signal, name))
    monkeypatch.setattr(toy_envs.Signalling, "sent", False)
    os.environ["SIGNAL"] = f"{name} 40 0"
    fit(f"{OPTIONS} --run_dir run", code)
    assert len(rows("run")) == 3 and checkpoint("run")["global_step"] == 3 * 4
    assert "To go on: python -m lit_ppo fit --ckpt_path run/checkpoints/last.ckpt\n" in capsys.readouterr().out
    assert signal.getsignal(getattr(signal, name)) == handler
    fit(f"{OPTIONS} --run_dir run")
    assert_same_run("whole", "run")


def test_a_signal_to_one_rank_stops_and_saves_both():
    output = run(f"{OPTIONS} --run_dir run --trainer.devices 2", 143, env=os.environ | {"SIGNAL": "SIGTERM 40 1"})
    assert "Traceback" not in output
    assert len(rows("run")) == 3 and len(checkpoint("run")["data"]["ranks"]) == 2


def test_a_live_run_keeps_others_out_and_a_second_ctrl_c_exits_at_once(capsys):
    options = f"{OPTIONS} --run_dir run --checkpoint.every_seconds 0"
    with subprocess.Popen(command(options), env=os.environ | {"SIGNAL": "SIGINT 40 0 hang"}) as process:
        try:
            while not Path("hanging").exists():
                assert process.poll() is None
                time.sleep(0.05)
            assert "run is in use by another process" in refusal(capsys, options)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert len(rows("run")) == 2
    fit(options)
    assert len(rows("run")) == 10
