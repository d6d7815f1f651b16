"""The suite of `benchmarks/defaults.py`, on two of its tasks and for one epoch."""

from pathlib import Path

import pytest
import yaml

from tests.helpers import ROOT

TASKS = {"envpool:Hopper-v5": 2609, "envpool:Acrobot-v1": -100}


@pytest.fixture
def suite(isolated, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import defaults

    return defaults


def test_a_search_sees_none_of_the_third_of_the_tasks_that_is_kept_out(suite):
    assert (len(suite.SEARCHED), len(suite.KEPT_OUT), suite.SEARCHED.keys() & suite.KEPT_OUT.keys()) == (8, 4, set())


def test_a_setting_and_the_peer_are_compared_between_random_play_and_the_reference(suite):
    for name in ("classic", "sb3"):
        suite.train(name, TASKS, suite.Bench(Path()), steps=2048, seeds=range(1, 2))
    means = suite.report(["classic", "sb3"], TASKS, Path())

    # Random play all but never swings Acrobot up within its 500 steps, each of which costs 1.
    assert yaml.safe_load(Path("bounds.yaml").read_text())["envpool:Acrobot-v1"] == [pytest.approx(-500, abs=15), -100]
    comparison = Path("report/report.md").read_text().partition("## Comparison")[2]
    assert "| classic | 1 |" in comparison and "| sb3 | 1 |" in comparison and "on 2 tasks" in comparison
    assert means.keys() == {"classic", "sb3"} and all(float(mean.split()[0]) < 0.6 for mean in means.values())
