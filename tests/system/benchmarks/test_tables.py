"""The scripts that write the results page, at a tiny size."""

import importlib
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

TINY = "--data.total_steps=64 --data.num_envs=2 --data.rollout_steps=16 --data.num_minibatches=1 --model.compile=false"
ROWS = {
    "results": "cartpole",
    "untuned": "hopper",
    "robot": "joints",
    "networks": "pick",
    "exploration": "frozenlake",
    "delayed": "walker2d_paper",
    "gail": "Pendulum-v1",
    "games": "kuhn",
    "costs": "offers",
    "batch_size": "ewma_recipe",
}


@pytest.fixture
def table(isolated, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    table = importlib.import_module("parts.table")
    monkeypatch.setattr(table, "PAGE", Path("page.md"))
    table.PAGE.write_text(
        "Before\n<!-- x.py -->\n\n| Old |\n|---|\n| `b` † | 1 |\n| `c` † | 2 |\n\n<!-- x.py -->\nAfter"
    )
    return table


def test_an_interval_is_students_t(table):
    assert table.interval([1, 2, 3]) == "2 ± 2.5"  # 4.303 / sqrt(3)
    assert table.interval([1234.4]) == "1234 (one seed)"
    assert table.number(499.7) == "499.7"


def test_measured_rows_replace_their_own_and_leave_the_rest(table):
    table.write_rows("x.py", ["Row", "Score"], {"c": ["3"], "a": ["4"]}, order="abc")
    rows = "| Row | Score |\n|---|---|\n| `a` | 4 |\n| `b` † | 1 |\n| `c` | 3 |"
    assert table.PAGE.read_text() == f"Before\n<!-- x.py -->\n\n{rows}\n\n<!-- x.py -->\nAfter"


@pytest.mark.parametrize(("options", "is_written"), [([], True), (["--data.gamma=0.9"], False)])
def test_a_trial_with_other_settings_is_not_written_to_the_page(table, monkeypatch, options, is_written):
    monkeypatch.setattr(sys, "argv", ["x.py", "b", *options])
    table.main("x.py", ["Row", "Score"], ["b", "c"], lambda name, bench: ["new"])
    assert ("| `b` | new |" in table.PAGE.read_text()) == is_written


@pytest.mark.parametrize(("script", "row"), ROWS.items())
def test_a_script_measures_a_cell_for_each_column_of_its_table(table, script, row):
    bench = table.Bench(Path("runs"), most_seeds=1, changes=TINY.split())
    cells = importlib.import_module(script).measure(row, bench)
    header = (ROOT / "docs/results.md").read_text().split(f"<!-- {script}.py -->")[1].split("\n")[2]
    assert 1 + len(cells) == header.count("|") - 1
    assert not any("nan" in cell for cell in cells)
