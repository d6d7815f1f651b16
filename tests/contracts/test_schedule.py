"""A `Schedule` is asked for its value often, and learns of training only through `observe`."""

import math

import pytest

from tests.contracts.harness import Harness

pytestmark = pytest.mark.seams("Schedule")


def test_it_gives_a_finite_number_from_the_start_to_the_end(candidate):
    """The first call comes before any statistics."""
    schedule = Harness(candidate).plugin
    for progress in (0.0, 1e-6, *(step / 20 for step in range(1, 21))):
        value = schedule(0.01, progress)
        is_number = hasattr(value, "__float__") and math.isfinite(value)
        assert is_number, f"forward must return a finite number, but gave {value!r} at a progress of {progress}."


def test_asking_again_gives_the_same_value(candidate):
    schedule = Harness(candidate).plugin
    for progress in (0.0, 0.3, 0.9):
        values = [float(schedule(0.01, progress)) for _ in range(3)]
        assert len(set(values)) == 1, (
            f"Equal calls of forward gave {values}. It is called several times an epoch, so change state in observe."
        )
