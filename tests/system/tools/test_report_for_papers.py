"""Labels, comparisons across tasks, and the files that go into a paper."""

import csv
import re
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.text import Text
from scipy import stats

from tests.helpers import TINY, cli, refusal
from tests.system.tools.test_report import summary, write

SCORES = {
    "old": {"Maze": [10, 20, 30, 40, 50], "Walk": [-4, -3, -2, -1, 0]},
    "new": {"Maze": [35, 50, 60, 70, 110], "Walk": [-0.5, 1, 2, 3, 4]},
}


def write_methods(scores=SCORES):
    for index, (method, tasks) in enumerate(scores.items()):
        for env, values in tasks.items():
            for seed, value in enumerate(values):
                write(f"runs/{method}/{env}/{seed}", [0, value / 2, value], seed, env=env, passes=index + 1)


def records(name):
    with Path("report", name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def methods(arguments):
    cli(f"report runs {arguments}")
    table = Path("report/report.md").read_text().partition("## Comparison\n\n")[2].partition("\n\n")[0]
    header, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {line[0]: dict(zip(header, line, strict=True)) for line in lines}


def value(cell):
    return float(cell.split()[0])


def test_scores_are_normalised_by_each_tasks_range_and_pooled():
    write_methods()
    found = methods("--label new=Ours --label data.passes=1=PPO --baseline PPO")
    normalised = np.r_[(np.array(SCORES["new"]["Maze"]) - 10) / 100, (np.array(SCORES["new"]["Walk"]) + 4) / 8]
    assert value(found["Ours"]["Interquartile mean"]) == pytest.approx(stats.trim_mean(normalised, 0.25), abs=1e-4)
    # Of 25 pairs, 35 loses two and 50 ties one on Maze, and -0.5 loses one on Walk.
    assert value(found["Ours"]["Probability of improvement"]) == pytest.approx((22.5 + 24) / 50)
    assert (found["Ours"]["Verdict"], found["PPO"]["Probability of improvement"]) == ("higher", "baseline")
    profile = [own for own in records("profiles.csv") if own["label"] == "Ours"]
    shares = [(normalised > float(own["threshold"])).mean() for own in profile]
    assert [float(own["share_above"]) for own in profile] == pytest.approx(shares) and {0, 1} < set(shares)
    assert "too few seeds" not in Path("report/report.md").read_text()
    assert methods("--baseline runs/new")["data.passes=1"]["Verdict"] == "lower"


@pytest.mark.parametrize(
    "name",
    [
        "data.gamma=0.5, data.sizes=[8, 8]",
        "data.sizes=[8,8],data.gamma=5e-1",
        "gamma=.5, sizes=[8, 8]",
        "runs/data.gamma=0.5/data.sizes=%5B8,8%5D",
        "data.gamma=5e-1/data.sizes=[8,8]",
    ],
)
def test_the_ways_to_name_a_group_of_a_grid(name):
    for gamma in (0.5, 0.9):
        for folder, sizes in {"%5B8,8%5D": [8, 8], "%5B4%5D": [4]}.items():
            write(f"runs/data.gamma={gamma}/data.sizes={folder}/0", [1, 1, 1], gamma=gamma, sizes=sizes)
    labelled = [row["Settings"] for row in summary(f"runs --label '{name}=a=b'") if row["Label"] == "a=b"]
    assert labelled == ["data.gamma=0.5, data.sizes=[8, 8]"]


def test_an_exact_path_comes_before_a_folders_name_and_a_plugin_is_called_by_its_class():
    write("d", [1], model={"memory": "gru"})
    write("old/d", [1], model={"memory": {"class_path": "attention"}})
    found = [(row["Label"], row["Settings"]) for row in summary("d old --label old/d=Old --label d=New")]
    assert found == [("New", "model.memory=gru"), ("Old", "model.memory=attention")]


def test_ties_unfinished_runs_and_files_of_an_earlier_report_are_pointed_out(capsys):
    write_methods({"old": {"Maze": [0], "Walk": [-200]}, "new": {"Maze": [1], "Walk": [-200]}})
    write("runs/new/Walk/9", [5], seed=9, env="Walk", passes=2)
    found = methods("")
    assert [value(own["Interquartile mean"]) for own in found.values()] == [0.75, 0.25]
    assert found["data.passes=2"]["Runs per task"] == "1 (1 unfinished left out)"
    assert "same score on Walk" in Path("report/report.md").read_text()
    cli("report runs/old/Maze")
    assert "earlier report: comparison.png, comparison.tex, profiles.csv" in capsys.readouterr().out


def test_bounds_of_ones_own():
    write_methods()
    Path("bounds.yaml").write_text("Maze: [0, 100]\nWalk: [-10, 0]")
    # The middle six of 0.1 to 0.5 and 0.6 to 1.
    assert value(methods("--bounds bounds.yaml")["data.passes=1"]["Interquartile mean"]) == pytest.approx(0.55)


def test_it_says_when_the_seeds_cannot_tell(capsys):
    write_methods({"old": {"Maze": [1, 2, 3, 4, 5]}, "near": {"Maze": [1, 2, 3, 5, 6]}, "few": {"Maze": [7, 8, 9]}})
    found = methods("--baseline old")
    assert [own["Verdict"] for own in found.values()] == ["too few seeds to tell", "too close to tell", ""]
    assert value(found["data.passes=3"]["Interquartile mean"]) == 8  # one task is not normalised
    assert "too few seeds to tell a real difference" in capsys.readouterr().out


def test_a_method_without_finished_runs_on_a_task_is_left_out_and_named():
    write_methods(SCORES | {"part": {"Maze": [1000]}})
    write("runs/part/Walk/0", [5], env="Walk", passes=3)
    assert list(methods("")) == ["data.passes=2", "data.passes=1"]
    text = Path("report/report.md").read_text()
    assert "are left out: data.passes=3." in text and "| Maze | 10 | 110 |" in text


def test_methods_that_are_tuned_for_each_task_are_joined_by_a_label_or_by_their_folders():
    for index, env in enumerate(["Maze", "Walk"]):
        write(f"runs/plain/{env}", [1, 1, 1], env=env, gamma=0.9 - index / 10)
        write(f"runs/tuned/{env}", [1, 1, 2], env=env, gamma=0.5 - index / 10)
    cli("report runs")
    assert "The tasks are not pooled" in Path("report/report.md").read_text()
    assert list(methods("--label plain=A --label tuned=B")) == ["A", "B"]
    for path in Path("runs/tuned").rglob("config.yaml"):
        path.write_text(f"{path.read_text()}init_from: {'long' * 20}")
    assert value(methods("--baseline plain")["tuned"]["Probability of improvement"]) == 1


@pytest.mark.parametrize("key", ["data.env_kwargs.size", "data.env_kwargs"])
def test_a_key_can_tell_tasks_apart(key):
    for size in (3, 5):
        for passes in (1, 2):
            write(f"runs/{size}/{passes}", [1, 1, size * passes], env_kwargs={"size": size}, passes=passes)
    found = methods(f"--task {key}")
    assert {name: value(own["Interquartile mean"]) for name, own in found.items()} == {
        "data.passes=1": 0,
        "data.passes=2": 1,
    }
    assert {own["env"] for own in records("curves.csv")} == {f"Maze, data.env_kwargs.size={size}" for size in (3, 5)}


def test_curves_csv_has_what_is_drawn_against_steps_or_time():
    for seed, lines in enumerate([["10,1,0", "20,2,4", "30,3,8"], ["10,2,2", "20,4,2", "30,6,20"]]):
        write(f"runs/{seed}", [], seed)
        Path(f"runs/{seed}/metrics.csv").write_text("\n".join(["env_steps,time/seconds,mine", *lines, ""]))
    cli("report runs --metric mine")
    numbers = [
        [float(own[name]) for name in ("env_steps", "iqm", "low", "high", "runs")] for own in records("curves.csv")
    ]
    assert numbers == [[10, 1, 0, 2, 2], [20, 3, 2, 4, 2], [30, 14, 8, 20, 2]]
    cli("report runs --metric mine --x time")
    # The first run has finished at 3 s, and keeps its 8.
    assert [(float(own["time/seconds"]), float(own["iqm"])) for own in records("curves.csv")] == [
        (2, 3),
        (3, 5),
        (4, 5),
        (6, 14),
    ]


def test_a_ragged_or_quoted_metrics_file_gives_the_same_numbers():
    write("runs/a", [])
    Path("runs/a/metrics.csv").write_bytes(b'\xef\xbb\xbf"env_steps","episode/return",x\r\n"10","2",1\r\n\r\n30,7\r\n')
    assert summary()[0]["episode/return"] == "7"


def test_pdf_and_svg_are_a_column_wide_with_real_text_and_the_same_bytes_each_time():
    write_methods()
    cli("report runs --format pdf,svg --label 'new=$x^2$ & <b>'")
    for name in ("curves", "comparison"):
        pdf, svg = Path(f"report/{name}.pdf").read_bytes(), ElementTree.parse(f"report/{name}.svg").getroot()
        assert re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1] == b"234" and b"/Type3" not in pdf  # 3.25 x 72
        assert svg.get("width") == "234pt" and "$x^2$ & <b>" in "".join(svg.itertext())
    assert not Path("report/curves.png").exists() and "(curves.svg)" in Path("report/report.md").read_text()
    cli("report runs --format pdf,svg --label 'new=$x^2$ & <b>' --output again")
    assert all(path.read_bytes() == Path("report", path.name).read_bytes() for path in Path("again").iterdir())
    cli("report runs --format svg --width 6.75")
    assert ElementTree.parse("report/curves.svg").getroot().get("width") == "486pt"


@pytest.mark.parametrize("width", ["", "--width 3.25", "--width 6.75"])
@pytest.mark.parametrize(("tasks", "count"), [(1, 2), (5, 9)])
def test_no_text_overlaps_another_or_leaves_the_figure(width, tasks, count, monkeypatch):
    envs = ["MiniGrid-ObstructedMaze-2Dlhb-v1", "Maze", "popgym-NoisyPositionOnlyCartPoleMedium-v0", "W", "X"][:tasks]
    write_methods({f"m{n}": {env: [-12345.0 * n, 7] for env in envs} for n in range(count)})
    drawn, draw = {}, Text.draw

    def note(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text():
            drawn[text] = text.get_window_extent(renderer)

    def check(figure, file, dpi, **options):
        figure.set_dpi(dpi)
        figure.draw_without_rendering()
        drawn.clear()
        figure.draw_without_rendering()
        assert len(drawn) > 10
        assert [(a, b) for a, b in combinations(drawn, 2) if drawn[a].fully_overlaps(drawn[b])] == []
        page = figure.bbox.padded(1)
        assert [text for text, box in drawn.items() if not (page.contains(*box.min) and page.contains(*box.max))] == []

    monkeypatch.setattr(Text, "draw", note)
    monkeypatch.setattr(Figure, "savefig", check)
    cli(f"report runs {width} --baseline m0 --label 'm0=WWW MMM {'a very long name ' * 5}'")


@pytest.mark.parametrize(
    ("label", "in_latex"),
    [
        (r"50% & $x_1^2$ #{~}", r"50\% \& \$x\_1\textasciicircum{}2\$ \#\{\textasciitilde{}\}"),
        (r"\input{secret} <|>", r"\textbackslash{}input\{secret\} \textless{}\textbar{}\textgreater{}"),
        ("[a]--λ\n\nb", r"{}[a]-{}-\ensuremath{\lambda}\textbackslash{}n\textbackslash{}nb"),
        ('=HYPERLINK("x",1)', r"=HYPERLINK({\ttfamily\char34}x{\ttfamily\char34},1)"),
        ("_under", r"\_under"),
    ],
)
def test_a_label_stays_text_in_latex_and_csv(label, in_latex):
    write_methods()
    cli(f"report runs --format svg --label 'new={label}'")
    assert f"\nMaze & {in_latex} & 5 & 30 & 60.00 [" in Path("report/report.tex").read_text()
    assert f"\n{in_latex} & 5 & " in Path("report/comparison.tex").read_text()
    in_csv = f"'{label}" if label.startswith("=") else label  # or a spreadsheet would run it
    assert records("curves.csv")[0]["label"] == records("profiles.csv")[0]["label"] == in_csv
    assert min(float(own["iqm"]) for own in records("curves.csv")) == -2  # a negative number is no formula
    assert label.replace("\n", "\\n") in "".join(ElementTree.parse("report/curves.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--format jpg", "--format must be one of png, pdf, svg"),
        ("--width 0", "--width must be a number from 2 to 30"),
        ("--x tmie", "Did you mean time?"),
        ("--x episode/return", "falls during"),
        ("--label Ours", "--label takes NAME=TEXT"),
        ("--label data.pases=1=Ours", "Did you mean data.passes=1?"),
        ("--label runs=Ours", "would both be called 'Ours'"),
        ("--baseline nothing", "The groups are data.passes=2; data.passes=1"),
        ("--baseline Maze", "means both"),
        ("--task data.evn", "Did you mean data.env?"),
        ("--bounds short.yaml", "no entry for Walk"),
        ("--bounds equal.yaml", "Maze takes the two scores"),
    ],
)
def test_bad_input(arguments, cause, capsys):
    write_methods()
    Path("short.yaml").write_text("Maze: [0, 1]")
    Path("equal.yaml").write_text("Maze: [1, 1]\nWalk: [0, 1]")
    assert cause in refusal(capsys, f"runs {arguments}", "report")


def legend_colors(arguments):
    """Return each method's colour in the curves, in the legend's order."""
    cli(f"report {arguments} --format svg")
    groups = ElementTree.parse("report/curves.svg").iter("{http://www.w3.org/2000/svg}g")
    legend = ElementTree.tostring(next(group for group in groups if group.get("id") == "legend_1"), "unicode")
    return dict(pair[::-1] for pair in re.findall(r"stroke: (#\w+).*?>([^<>]+) \(\d+ runs?\)<", legend, re.DOTALL))


def test_a_method_keeps_its_sweeps_colour_and_the_labels_order_the_legend():
    cli(f"sweep {TINY} --data.total_steps 64 --evaluation.episodes 0 --grid data.passes=3,1,2 --seeds 1 --output runs")
    blue, orange, green = "#0072b2", "#d55e00", "#009e73"
    assert legend_colors("runs") == {"passes=1": blue, "passes=2": orange, "passes=3": green}
    assert {(0, 114, 178), (0, 158, 115)} <= {
        *map(tuple, (255 * imread("runs/curves.png")[..., :3]).reshape(-1, 3).round())
    }
    shown = legend_colors("runs --label passes=3=C --label passes=1=A")
    assert list(shown.items()) == [("C", green), ("A", blue), ("passes=2", orange)]
    assert legend_colors("runs/data.passes=3 runs/data.passes=2") == {"passes=3": green, "passes=2": orange}
    assert {row["metric"] for row in records("curves.csv")} == {"rollout/return"}


def test_without_a_sweep_the_order_of_the_runs_changes_no_colour():
    write_methods()
    assert legend_colors("runs/new runs/old") == legend_colors("runs/old runs/new")


def test_the_texts_of_a_figure_and_the_decimals_of_a_table(capsys):
    for method, scores in enumerate([(9.5, 10, 10.5), (0.25, 0.5, 0.75)]):
        for seed, score in enumerate(scores):
            write(f"runs/{method}/{seed}", [0, 0, score], seed, passes=method + 1)
    cli("report runs --format svg --title 'Costs $5 & more' --ylabel Score --xlabel Frames --label passes=1=Ours")
    texts = {element.text for element in ElementTree.parse("report/curves.svg").iter()}
    assert {"Costs $5 & more", "Score", "Frames"} <= texts and not {"Maze", "Training return"} & texts
    table = Path("report/report.tex").read_text()
    assert "{llrrr}" in table and "Env & Method & Runs & Steps & Training return" in table
    assert "& 10.0 [9.5, 10.5] " in table and "& 0.5 [0.2, 0.8] " in table
    assert "--ylabel once" in refusal(capsys, "runs --ylabel a --ylabel b", "report")
