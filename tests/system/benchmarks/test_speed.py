"""`make bench`: its arithmetic, its verdicts, and that it runs. No test looks at a measured time."""

import os
import sys
from dataclasses import replace

import pytest
from torch.utils.flop_counter import FlopCounterMode

from lit_ppo.cli import main
from tests.helpers import ROOT, run


@pytest.fixture(autouse=True)
def importable(isolated, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.parametrize("workload", ["classic", "control", "LSTM", "images", "robot-64"])
def test_a_pass_has_the_operations_that_torch_counts(workload, monkeypatch):
    from parts.arithmetic import flops_per_step
    from parts.contenders import WORKLOADS, fit_options

    monkeypatch.setattr("torch.backends.mkldnn.enabled", False)  # torch does not count what oneDNN's LSTM does

    def counted(passes):
        work = replace(WORKLOADS[workload], envs=1, steps=16, passes=passes, minibatches=1)
        options = [*fit_options(work, "cpu"), "--model.compile=false", "--trainer.max_epochs=1"]
        with FlopCounterMode(display=False) as counter:
            assert main(["fit", *options, f"--run_dir={passes}"]) == 0
        return counter.get_total_flops() / work.steps

    networks = WORKLOADS[workload].networks
    rounding = 0.02 if workload == "LSTM" else 0  # the state at a chunk's start needs no gradient
    one_pass = flops_per_step(networks, 2) - flops_per_step(networks, 1)
    assert one_pass == pytest.approx(counted(2) - counted(1), rel=rounding)


def measured(workload, name, epochs_a_second, peak=100, warm_ups=()):
    from speed import Contender, Turn

    contender = Contender(workload, name)
    contender.turns = [Turn(epochs_a_second, 1, peak, {})]
    contender.first_turns = [Turn(epochs_a_second, 1 + seconds, peak, {}) for seconds in warm_ups]
    return contender


@pytest.mark.parametrize(
    ("workload", "name", "speed", "peak", "warm_ups", "words"),
    [
        ("classic", "compiled", 33, 200, (59, 7), None),
        ("classic", "compiled", 31, 200, (59, 7), "3.10 times as fast"),
        ("classic", "tensor", 89, 200, (59, 7), "should be 9"),
        ("classic", "compiled", 33, 201, (59, 7), "2.01 times the memory"),
        ("classic", "compiled", 33, 200, (61, 7), "61.0 s with an empty cache"),
        ("classic", "compiled", 33, 200, (59, 9), "9.0 s with a full cache"),
        ("classic", "eager", 1, 200, (0,), None),
        ("LSTM", "compiled", 100, 200, (200, 20), None),
    ],
)
def test_each_target_and_limit_is_held(workload, name, speed, peak, warm_ups, words):
    from speed import misses

    missed = misses(measured(workload, name, speed, peak, warm_ups), peer=measured(workload, "sb3", 10))
    assert [words in line for line in missed] == ([True] if words else [])


def test_it_prints_a_row_for_each_contender_and_says_which_it_leaves_out():
    options = f"classic --only env eager two-ranks --turns 1 --seconds 0 --core {min(os.sched_getaffinity(0))}"
    output = run([sys.executable, ROOT / "benchmarks/speed.py", *options.split()])
    header, _, env, eager = (line.split(" | ") for line in output.splitlines() if line.startswith("|"))
    assert (env[1], eager[1]) == ("env", "eager") and eager[header.index("Of the limit")].endswith("%")
    assert "two-ranks is left out, since it needs 2 cores" in output
