import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt
from matplotlib.image import imread

from lit_ppo.tools.report.figures import Texts, curve_of, curves_of, draw_curves
from lit_ppo.tools.report.groups import group
from lit_ppo.tools.report.runs import find_runs
from tests.helpers import TINY, cli, fit, refusal, rows


def write(folder, returns, seed=0, every=10, model=None, **data):
    Path(folder).mkdir(parents=True)
    config = {"seed_everything": seed, "run_dir": folder, "wandb": {"name": folder}, "model": model or {}}
    config["data"] = {"env": "Maze", "total_steps": 30, "replay": None, "env_kwargs": {}} | data
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
    lines = [f"{every * index},{value},\n" for index, value in enumerate(returns, start=1)]
    Path(folder, "metrics.csv").write_text("".join(["env_steps,episode/return,eval/return\n", *lines]))


def read(*paths):
    return find_runs([Path(path) for path in paths], ["episode/return"])


def draw(runs):
    return draw_curves(curves_of(group(runs), ["episode/return"]), ["episode/return"], "env_steps", Texts(), None)


def summary(arguments="runs"):
    cli(f"report {arguments}")
    table = Path("report/report.md").read_text().split("\n\n")[1]
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(header, line, strict=True)) for line in lines]


def test_the_table_equals_a_worked_example():
    """Of 0, 0, 0, 0, 90, the middle three average 30 if 90 is drawn twice, and 60 if three times. It is drawn at least
    three times in 5.8% of resamples, and four times in 0.7%. Of three runs, the lowest is drawn thrice in 3.7%."""
    for seed, last in enumerate([0, 0, 90, 0, 0]):
        write(f"runs/a/{seed}", ["", 5, last], seed, gamma=0.9)
    for seed, last in enumerate([1, 2, 6]):
        write(f"runs/b/{seed}", [1, 5, last], seed, gamma=0.5)
    assert summary() == [
        {"Env": "Maze", "Settings": "data.gamma=0.9", "Runs": "5", "Steps": "30", "episode/return": "0 [0, 60]"},
        {"Env": "Maze", "Settings": "data.gamma=0.5", "Runs": "3", "Steps": "30", "episode/return": "3 [1, 6]"},
    ]
    assert imread("report/curves.png").std() > 0.01


def test_groups_are_named_by_what_differs_within_an_env():
    write("runs/1", [1])
    write("runs/2", [1], seed=1)
    write("runs/3", [1], replay={"capacity": 5, "alpha": 1})
    write("runs/4", [1], replay={"capacity": 9, "alpha": 1})
    write("runs/10", [1], env_kwargs={"size": 3})
    write("runs/11", [1], env="Other", gamma=0.5)
    assert [(own.task, own.settings, len(own.runs)) for own in group(read("runs", "runs/1"))] == [
        ("Maze", "data.replay=null, data.env_kwargs.size=unset", 2),
        ("Maze", "data.replay=on, data.replay.capacity=5, data.env_kwargs.size=unset", 1),
        ("Maze", "data.replay=on, data.replay.capacity=9, data.env_kwargs.size=unset", 1),
        ("Maze", "data.replay=null, data.env_kwargs.size=3", 1),
        ("Other", "", 1),
    ]


def test_seeds_stay_together_across_cards_and_their_own_starting_weights():
    for seed in (1, 2):
        for name, source in {"own": f"pre/{seed}/a.ckpt", "shared": "pre/9/a.ckpt"}.items():
            write(f"runs/{name}/{seed}", [1], seed)
            with Path(f"runs/{name}/{seed}/config.yaml").open("a") as file:
                file.write(f"init_from: {source}\ntrainer: {{devices: [{seed}]}}")
    assert [row["Runs"] for row in summary("runs --ignore init_from")] == ["4"]
    expected = [("init_from=pre/SEED/a.ckpt", "2"), ("init_from=pre/9/a.ckpt", "2")]
    assert [(row["Settings"], row["Runs"]) for row in summary()] == expected


def test_a_config_that_lacks_the_keys_of_plugins_groups_with_one_that_has_their_defaults():
    network = {"hidden_sizes": [8]}
    write("runs/without", [1], model={"network": network})
    model = {"network": network | {"head": "gaussian"}, "estimator": "gae", "signals": {}, "schedules": {}}
    write("runs/with", [1], seed=1, model=model, info_keys=["t"], rollout_source=None, batch_sources={})
    write("runs/other", [1], model=model | {"estimator": "a.B"})
    groups = {own.settings: len(own.runs) for own in group(read("runs"))}
    assert groups == {"model.estimator=gae": 2, "model.estimator=a.B": 1}


def test_finished_runs_that_overshoot_by_different_amounts_end_together():
    write("runs/a", [0], every=31)
    write("runs/b", [8], seed=1, every=35)
    assert np.array(curve_of(read("runs"), "episode/return")).T.tolist() == [[31, 4, 0, 8, 2]]


def test_unfinished_runs_and_other_lengths_are_kept_apart_and_marked():
    write("runs/a", [1, 2, 3])
    write("runs/b", [100], seed=1)
    write("runs/c", [], seed=2)
    write("runs/d", [2, 4, 99], total_steps=60)
    write("runs/e", [2, 8], total_steps=60)
    first, second = ([row[key] for key in ("Runs", "Steps", "episode/return", "Notes")] for row in summary())
    assert first == ["1", "30", "3", "2 unfinished runs left out"]
    assert second[:3] == ["2", "20", "6 [4, 8]"] and "unfinished, of 60 steps; some runs share a seed" in second[3]
    assert (
        "| runs/b | data.total_steps=30 | 1 | 10 | 100 | unfinished, at 33% |" in Path("report/report.md").read_text()
    )


def test_curves_interpolate_between_a_runs_points_and_are_dashed_where_one_has_ended():
    write("runs/a", [10, 20, 30])
    write("runs/b", [0, 8], seed=1, every=8)
    runs = read("runs")
    curve = curve_of(runs, "episode/return")
    assert np.array(curve).T.tolist()[:2] == [[10, 6, 2, 10, 2], [16, 12, 8, 16, 2]]
    assert curve.value[2:].tolist() == [20, 30] and np.isnan(curve.low[2:]).all()
    solid, dashed = draw(runs).axes[0].lines
    assert (list(solid.get_xdata()), list(dashed.get_xdata()), dashed.get_linestyle()) == ([10, 16], [16, 20, 30], "--")


def test_runs_that_stopped_early_are_scored_at_their_ends_and_leave_the_others_curves_whole():
    for seed, returns in enumerate([[1, 2, 12], [3, 6], [5], [100]]):
        write(f"runs/{seed}", returns, seed)
    for seed, steps in {1: 20, 2: 10}.items():
        Path(f"runs/{seed}/run.json").write_text(json.dumps({"id": str(seed), "finished_at": steps}))
    (row,) = summary()
    assert (row["Runs"], row["Steps"], row["episode/return"]) == ("3", "10 to 30", "7.667 [5, 12]")
    assert row["Notes"] == "1 unfinished run left out; 2 runs stopped early"
    assert "| runs/1 | 1 | 20 | 6 | stopped early, at 67% |" in Path("report/report.md").read_text()

    figure = draw(read("runs/0", "runs/1", "runs/2"))
    solid, dashed = (line.get_xydata().tolist() for line in figure.axes[0].lines)
    assert (solid, dashed) == ([[10, 3]], [[10, 3], [20, 4], [30, 12]])
    assert figure.legends[0].get_texts()[0].get_text() == "3 runs; dashed where some have ended"


def test_a_run_that_early_stopping_ended_counts_as_finished_and_a_paused_one_does_not(capsys):
    stop = "{class_path: EarlyStopping, init_args: {monitor: env_steps, mode: max, stopping_threshold: 40}}"
    options = f"{TINY} --data.env tests.toy_envs.Counter --data.total_steps 128 --evaluation.every_steps 1000"
    for seed, more in enumerate(["", f"--trainer.callbacks+ '{stop}'", "--trainer.max_epochs 3"]):
        fit(f"{options} --seed_everything {seed} --run_dir runs/{seed} {more}")
    (row,) = summary()
    assert (row["Runs"], row["Steps"], row["eval/return"]) == ("2", "64 to 128", "6 [6, 6]")
    assert row["Notes"] == "1 unfinished run left out; 1 run stopped early"
    curve = curve_of(read("runs"), "episode/return")
    assert (curve.x.tolist(), curve.runs.tolist()) == ([32, 64, 96, 128], [3, 3, 2, 1])
    fit(f"{options} --seed_everything 1 --run_dir runs/1 --trainer.callbacks+ '{stop}'")
    assert "A callback finished this run at 64 steps" in capsys.readouterr().out and len(rows("runs/1")) == 2


def test_it_reads_what_fit_writes_even_with_a_half_written_row():
    for seed in (1, 2):
        fit(f"{TINY} --data.env tests.toy_envs.Offers --seed_everything {seed} --trainer.max_epochs {20 * seed}")
    first, second = Path("runs/tests.toy_envs.Offers").iterdir()
    expected = [(rows(first)[-1][name] + rows(second)[-1][name]) / 2 for name in ("eval/return", "episode/cost")]
    with (first / "metrics.csv").open("a") as file:
        file.write("352,1")
    (row,) = summary()
    assert [float(row[name].split()[0]) for name in ("eval/return", "episode/cost")] == pytest.approx(expected, 1e-3)
    assert list(summary("runs --metric loss/value")[0]) == ["Env", "Runs", "Steps", "loss/value"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required: RUN"),
        ("nowhere", "nowhere is not a folder"),
        ("empty", "no run in empty"),
        ("new", "None of these runs has finished an epoch"),
        ("cell", "cell/metrics.csv holds 'x' under episode/return"),
        ("config", "config/config.yaml is not a run's config"),
        ("good --metric episode/retrun", "Did you mean episode/return?"),
        ("good --outptu x", "Did you mean --output?"),
        ("good --output good/metrics.csv", "must be a folder"),
    ],
)
def test_bad_input(arguments, cause, capsys):
    Path("empty").mkdir()
    for folder, returns in {"good": [1], "new": [], "cell": ["x"], "config": [1]}.items():
        write(folder, returns)
    Path("config/config.yaml").write_text("[")
    assert cause in refusal(capsys, arguments, "report")


def test_names_and_settings_stay_text_in_the_tables_and_the_figure():
    texts = ["<img src=x> &amp;", "a|b \\| `c` *d* _e_ ~~f~~", "![g](h) [i](j) <k:l>", "$\\bad{$", "m\n\n# n"]
    for seed, text in enumerate(texts):
        write(f"runs/{text}", [1], seed, env_kwargs={"tag": text})
        Path(f"runs/{text}/metrics.csv").write_text("env_steps,$\\bad{$\n10,1\n")
    cli("report runs --metric '$\\bad{$'")
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(Path("report/report.md").read_text())
    cells = [token.children for before, token in pairwise(tokens) if before.tag in ("td", "th") and token.children]
    assert {part.type for cell in cells for part in cell} == {"text"}
    shown = {"".join(part.content for part in cell) for cell in cells}
    for text in (text.replace("\n", "\\n") for text in texts):
        assert {f"runs/{text}", f"data.env_kwargs.tag={text}"} <= shown


def test_a_run_that_lost_its_config_is_refused_rather_than_left_out(capsys):
    for name in ("a", "b"):
        write(f"runs/{name}", [1])
    Path("runs/b/run.json").write_text('{"id": "b"}')
    Path("runs/b/config.yaml").unlink()
    assert "runs/b/config.yaml" in refusal(capsys, "runs", "report")
