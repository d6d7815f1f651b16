from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo import Roller, VisitCounter
from lit_ppo.features import exploration as visits
from lit_ppo.support.packing import pack, unpack
from tests import toy_envs


def roller_of(envs):
    return Roller(envs, lambda step, memory: (torch.zeros(envs.num_envs, dtype=torch.int64), None, None), seed=0)


class Path(toy_envs.Counter):
    """Shows the given observations in turn."""

    def __init__(self, path, space):
        super().__init__(len(path) - 1)
        self.path, self.observation_space = path, space

    def observe(self):
        return np.array(self.path[self.t], self.observation_space.dtype)


def visit(path, space, **options):
    segment = roller_of(toy_envs.vector(AutoresetMode.DISABLED, 1, Path, path=path, space=space)).roll(len(path) - 1)
    return [own.flatten().tolist() for own in VisitCounter(**options).visit(segment)]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from(list(AutoresetMode)), st.integers(1, 7))
def test_whole_numbers_are_counted_as_a_slow_reference_does_across_segments_and_a_save(sizes, mode, length):
    space = Dict(a=Discrete(2), b=MultiBinary(1), c=Box(0, 1, (1, 1), np.uint8))
    envs = toy_envs.vector(mode, 3, toy_envs.Drifting, observation_space=space, action_space=Discrete(1), length=length)
    roller, counter, total, seen = roller_of(envs), VisitCounter(), Counter(), [set(), set(), set()]
    for size in sizes:
        segment, expected = roller.roll(size), {}
        for t, env in segment.step.active.nonzero().tolist():
            before, after = (
                tuple(obs[k][t, env].item() for k in "abc") for obs in (segment.step.obs, segment.next_obs)
            )
            seen[env] = {before} if segment.step.first[t, env] else seen[env]
            expected[t, env] = (after not in seen[env], after)
            seen[env].add(after)
            total[after] += 1
        is_new, counts = counter.visit(segment)
        assert {at: (is_new[at], counts[at]) for at in expected} == {
            at: (n, total[o]) for at, (n, o) in expected.items()
        }
        assert not is_new[~segment.step.active].any()
        counter = unpack(pack(counter), VisitCounter())


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-5, 0), (1e3, 1e6)])
def test_real_numbers_are_the_same_when_close_whatever_their_units(unit, offset):
    path = [[offset + unit * x] for x in (0, 1, 1.001, 2, 3, 0.001, 4)]
    is_new, counts = visit(path, Box(-np.inf, np.inf, (1,), np.float64), bits=32)
    assert is_new == [True, False, True, True, False, True] and counts == [2, 2, 1, 1, 1, 1]


def test_more_bits_tell_more_real_numbers_apart():
    path, space = np.linspace(0, 1, 2000)[:, None], Box(0, 1, (1,))
    # The deviation of 0.29 is rounded to 0.25, so the range spans 4 units. The hyperplanes repeat every 6.
    cells = [sum(visit(path, space, bits=bits)[0]) for bits in (96, 384)]
    assert cells == pytest.approx([96 * 4 / 6, 384 * 4 / 6], rel=0.15)  # each one's normal has a random sign


def test_rare_real_numbers_far_from_the_mean_are_told_apart():
    path = np.float32([0] * 500 + [10, 11, 12])[:, None]  # these lie 12 to 14 deviations out
    assert visit(path, Box(0, 12, (1,)))[0][-3:] == [True, True, True]


def test_counts_of_real_numbers_survive_a_drift_of_the_mean():
    path, counter = np.float32([0, *np.tile([0, 1], 20), *[1] * 39, 0])[:, None], VisitCounter()
    roller = roller_of(toy_envs.vector(AutoresetMode.DISABLED, 1, Path, path=path, space=Box(0, 1, (1,))))
    assert counter.visit(roller.roll(40))[1][-2:, 0].tolist() == [20, 20]
    assert counter.visit(roller.roll(40))[1][-2:, 0].tolist() == [59, 21]


def test_its_memory_is_bounded_in_an_endless_episode(monkeypatch):
    monkeypatch.setattr(visits, "MAX_IN_EPISODE", 20)
    envs = toy_envs.vector(AutoresetMode.DISABLED, 1, Path, path=range(500), space=Discrete(500))
    roller, counter = roller_of(envs), VisitCounter(table_size=8)
    for _ in range(4):
        assert counter.visit(roller.roll(99))[0].all()
        state = counter.state_dict()
        assert len(state["seen"][0]) <= 20 and len(state["table"][1]) <= 8
    assert state["table"][2].sum() == 4 * 99
