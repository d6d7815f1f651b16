"""`make gpu-check`, on the CPU."""

import math
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, run


def check(options, **rest):
    return run([sys.executable, ROOT / "benchmarks/gpu_check.py", "--report=report.md", *options.split()], **rest)


def test_it_trains_a_feature_and_names_the_device_in_its_report():
    check("--device cpu --stages eager --features plain")
    report = Path("report.md").read_text()
    assert "# GPU check: passed" in report and "The CPU, and no GPU" in report
    assert "| eager | plain | passed |" in report


def test_a_stage_that_runs_out_of_time_fails():
    check("--device cpu --stages eager --features plain --time-factor 0", code=1)
    assert "| eager | plain | failed | The stage's time ran out" in Path("report.md").read_text()


def test_without_cuda_it_refuses_in_one_line():
    (line,) = check("", code=1, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).splitlines()
    assert "no CUDA GPU" in line and not Path("report.md").exists()


@pytest.mark.parametrize("rows", [[{"loss": 1.01}], [{"loss": math.nan}], [{"other": 1.0}], []])
def test_runs_that_differ_by_more_than_rounding_fail(rows, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_check import Failed, check_agreement

    assert "0.001" in check_agreement([{"loss": 1.001}], [{"loss": 1.0}], rounding=0.002)
    with pytest.raises(Failed):
        check_agreement(rows, [{"loss": 1.0}], rounding=0.002)
