import tracemalloc
from pathlib import Path

import pytest

from lit_ppo.runs.storage.run_folder import MetricsFile
from lit_ppo.support.errors import BadInput
from tests.helpers import rows


def test_a_column_can_appear_late_and_numbers_keep_every_digit():
    file, written = (
        MetricsFile(Path("metrics.csv")),
        [{"env_steps": 2**24 + 1, "a": 0.1 + 0.2}, {"env_steps": 2**40, "b": 1}],
    )
    for row in written:
        file.append(row)
    assert rows(".") == written


def test_half_a_row_and_rows_past_a_step_are_dropped():
    Path("metrics.csv").write_text("env_steps,a\n10,1\n20,2\n3")
    assert MetricsFile(Path("metrics.csv")).rows() == [{"env_steps": "10", "a": "1"}, {"env_steps": "20", "a": "2"}]
    assert MetricsFile(Path("metrics.csv")).rows(up_to_step=10) == [{"env_steps": "10", "a": "1"}]


@pytest.mark.parametrize("width", [1, 100_000])
@pytest.mark.parametrize(
    ("body", "step"), [("", 0), ("10,{0}", 0), ("10,{0}\n", 10), ("10,{0}\n20,{0}\n", 20), ("10,{0}\n20,{0}", 10)]
)
def test_the_last_step_is_that_of_the_last_complete_row(body, step, width):
    assert MetricsFile(Path("metrics.csv")).last_step() == 0
    Path("metrics.csv").write_text("env_steps,a\n" + body.format("1" * width))
    assert MetricsFile(Path("metrics.csv")).last_step() == step


def test_the_last_step_is_found_without_reading_the_whole_file():
    Path("metrics.csv").write_text("env_steps,a\n" + "10,1\n" * 1_000_000 + "20,2\n")
    tracemalloc.start()
    step, (_, peak) = MetricsFile(Path("metrics.csv")).last_step(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert step == 20 and peak < 1_000_000


@pytest.mark.parametrize("name", ["a,b", 'a"b', "a\nb", "a\rb", "a\u2028b"])
def test_any_name_stays_one_column(name):
    file = MetricsFile(Path("metrics.csv"))
    file.append({"env_steps": 1, name: 2})
    file.append({"env_steps": 2, "later": 3})
    assert [row[name] for row in file.rows()] == ["2", ""]


@pytest.mark.parametrize("line", ["20,text", "20,2,3", ",2", "nan,2", "inf,2"])
def test_an_edited_row_is_refused_by_its_line(line):
    Path("metrics.csv").write_text(f"env_steps,a\n10,1\n{line}\n")
    with pytest.raises(BadInput, match="on line 3"):
        MetricsFile(Path("metrics.csv")).rows()


@pytest.mark.parametrize(
    "content",
    [
        "env_steps,a\r10,1.5\r20,2\r",
        "\ufeffenv_steps,a\r\n10,1.5\r\n20,2\r\n\r\n,\r\n",
        '"env_steps","a"\n"10","1.5"\n"20","2"',
        ",env_steps,a\n1,20,2\n0,10,1.5",
        "env_steps;a\n10;1,5\n20;2\n",
        "a\tenv_steps\n1.5\t10\n2\t20\n",
        "env_steps, a,\n20, 2,\n10.0, 1.5,\n",
    ],
)
def test_a_file_that_was_saved_again_is_read_whole(content):
    Path("metrics.csv").write_bytes(content.encode())
    file = MetricsFile(Path("metrics.csv"))
    assert file.rows(ended_at=20) == [{"env_steps": "10", "a": "1.5"}, {"env_steps": "20", "a": "2"}]
    assert file.was_saved_again()


def test_a_last_row_with_no_line_end_counts_only_if_the_run_ended_there():
    Path("metrics.csv").write_text("env_steps,a\n10,1\n20,2")
    file = MetricsFile(Path("metrics.csv"))
    assert [len(file.rows(ended_at=step)) for step in (None, 10, 20)] == [1, 1, 2] and not file.was_saved_again()
