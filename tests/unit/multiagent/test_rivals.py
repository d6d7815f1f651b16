from types import SimpleNamespace

import numpy as np
import pytest

from lit_ppo.features.agents.referee import OPPOSED, ZERO_SUM, rivalry_in

A, B = np.random.default_rng(0).normal(size=(2, 100))
CAUGHT = 10.0 * (A > 1)


@pytest.mark.parametrize(
    ("first", "second", "rivalry"),
    [
        (A, -A, ZERO_SUM),
        (A, 5 - A, ZERO_SUM),
        (A, B - A, OPPOSED),
        (3 * CAUGHT, -CAUGHT - 100 * abs(B), OPPOSED),
        (A, A, ""),
        (A, 2 * A + B, ""),
        (A, B, ""),
        (A, 0 * A, ""),
        (0 * A, 0 * A, ""),
    ],
)
def test_two_teams(first, second, rivalry):
    spec = SimpleNamespace(agents=["a", "b"], teams={"a": ["a"], "b": ["b"]})
    assert rivalry_in(spec, np.stack([first, second], 1).tolist()) == rivalry


@pytest.mark.parametrize(("second", "rivalry"), [(-A, ZERO_SUM), (5 - A, "")])
def test_agents_of_one_team_are_rivals_only_if_their_returns_cancel(second, rivalry):
    spec = SimpleNamespace(agents=["a", "b"], teams={"both": ["a", "b"]})
    assert rivalry_in(spec, np.stack([A, second], 1).tolist()) == rivalry
