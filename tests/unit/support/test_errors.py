from lit_ppo.support.errors import BadInput, TrainingError


def test_bad_input_keeps_the_start_and_the_end_of_its_lines_and_of_its_message():
    lines = str(BadInput(f"key {'x' * 100_000} is wrong.\n" + "line\n" * 1000 + "Do this.")).splitlines()
    assert len(lines) == 10 and len(lines[0]) <= 500
    assert lines[0].startswith("key xx") and lines[0].endswith("xx is wrong.")
    assert lines[-2:] == ["  ... and 993 more lines", "Do this."]


def test_a_workers_traceback_stays_whole():
    traceback = f"  File {'x' * 1000}\n" * 100
    first, _, rest = str(TrainingError(f"{'y' * 1000}\n{traceback}")).partition("\n")
    assert len(first) <= 500 and rest == traceback
