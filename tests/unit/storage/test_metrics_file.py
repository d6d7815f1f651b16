from pathlib import Path

from lit_ppo.runtime.storage.metrics_file import MetricsFile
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
