import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo import PrioritizedReplay
from lit_ppo.support.errors import BadInput
from tests.helpers import assert_equal

DRAWS = 20_000


def filled(priorities, capacity=None, **options):
    replay = PrioritizedReplay(capacity or len(priorities), **options)
    replay.add({"n": torch.arange(len(priorities))})
    replay.update_priorities(torch.arange(len(priorities)), torch.as_tensor(priorities))
    return replay


def draws(replay, total=DRAWS):
    """What was drawn, and with which weight."""
    batches = [replay.sample(total) for _ in range(-(-total // len(replay)))]
    return torch.cat([draw.steps["n"] for draw in batches]), torch.cat([draw.weight for draw in batches])


def assert_frequencies(drawn, expected):
    """Each count lies within four of its binomial deviations."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    counts, share = drawn.bincount(minlength=len(expected)), expected / expected.sum()
    assert ((counts - len(drawn) * share).abs() <= 4 * (len(drawn) * share * (1 - share)).sqrt()).all(), counts


@pytest.mark.parametrize("capacity", [4, 5, 100_000])
@pytest.mark.parametrize("alpha", [0.6, 1])
def test_frequencies_follow_priority_to_the_alpha_and_weights_undo_it_by_beta(alpha, capacity):
    priorities = torch.tensor([1.0, 2, 3, 4])
    drawn, weight = draws(filled(priorities, capacity, alpha=alpha, beta=0.4), 8000)
    assert_frequencies(drawn, priorities**alpha)
    torch.testing.assert_close(weight, priorities[drawn] ** (-alpha * 0.4))


def test_the_same_across_every_level_of_a_large_ring():
    size, slots = 1_100_000, torch.tensor([0, 15, 16, 255, 256, 4096, 70_000, 1_099_999])
    priorities = torch.zeros(size).index_put((slots,), torch.arange(1.0, 9) * 1e6)
    draw = filled(priorities, alpha=1, beta=0.1).sample(DRAWS)
    assert_frequencies(torch.searchsorted(slots, draw.slots), range(1, 9))
    torch.testing.assert_close(draw.weight, (priorities[draw.slots] / 1e-6) ** -0.1)  # 0 counts as 1e-6


def test_one_stored_step_is_a_batch_of_one():
    steps, index, weight = filled([3.0], capacity=100).sample(512)
    assert (steps["n"].tolist(), index.tolist(), weight.tolist()) == ([0], [0], [1])


def test_a_full_ring_overwrites_the_oldest_and_new_steps_get_the_highest_priority_so_far():
    replay = filled([9.0, 1, 2, 3], alpha=1)
    replay.update_priorities(torch.tensor([0]), torch.tensor([0.5]))
    replay.add({"n": torch.tensor([4, 5])})
    assert_frequencies(draws(replay, 8000)[0], [0, 0, 2, 3, 9, 9])


def test_the_first_steps_have_priority_one():
    replay = PrioritizedReplay(2, alpha=1)
    replay.add({"n": torch.arange(2)})
    replay.update_priorities(torch.tensor([0]), torch.tensor([0.25]))
    assert_frequencies(draws(replay, 2000)[0], [0.25, 1])


def test_alpha_zero_is_uniform_without_replacement():
    replay = filled(torch.arange(1.0, 11), alpha=0, beta=1)
    batches = [replay.sample(4) for _ in range(1000)]
    assert all(len(set(draw.slots.tolist())) == 4 and draw.weight.tolist() == [1] * 4 for draw in batches)
    assert_frequencies(torch.cat([draw.slots for draw in batches]), [1] * 10)


def test_steps_come_back_unchanged_in_their_own_dtypes():
    image, action = np.arange(8, dtype=np.uint8).reshape(2, 2, 2), torch.tensor([[0.1], [-1e-9]], dtype=torch.float64)
    steps = {"obs": {"x": torch.tensor([-0.25, 1e30]), "image": image}, "action": action, "first": torch.eye(2) > 0}
    replay = PrioritizedReplay(5, alpha=0)
    replay.add(steps)
    got, index, _ = replay.sample(2)
    obs = {"x": steps["obs"]["x"][index], "image": torch.tensor(image)[index]}
    assert_equal(got, {"obs": obs, "action": action[index], "first": steps["first"][index]})


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), file.tell()


@given(st.integers(1, 20), st.lists(st.integers(0, 30), max_size=5), st.integers(1, 20))
def test_it_holds_the_newest_steps_and_a_loaded_one_goes_on_the_same(capacity, sizes, other_capacity):
    replay, numbers = PrioritizedReplay(capacity, alpha=1, beta=1), torch.arange(sum(sizes))
    for part in numbers.split(sizes) if sizes else ():
        replay.add({"n": part})
        if len(replay):
            replay.update_priorities(torch.arange(len(replay)), replay.steps["n"] + 1)
    same, other = PrioritizedReplay(capacity, alpha=1, beta=1), PrioritizedReplay(other_capacity, alpha=1, beta=1)
    for loaded in (same, other):
        loaded.load_state_dict(through_a_file(replay.state_dict())[0])
    results = []
    for each in (replay, same, other):
        each.add({"n": torch.tensor([len(numbers)])})
        kept = list(range(len(numbers) + 1))[-capacity - 1 :][-each.capacity :]
        assert sorted(each.steps["n"].tolist()) == kept
        results.append(draw := each.sample(9, torch.Generator().manual_seed(1)))
        priority = (draw.steps["n"] + 1).clamp(max=max(len(numbers), 1))
        torch.testing.assert_close(draw.weight, min(kept[0] + 1, max(len(numbers), 1)) / priority)
    assert_equal(results[0], results[1])


def test_empty_slots_are_not_saved():
    assert through_a_file(filled([1.0] * 10, capacity=1_000_000).state_dict())[1] < 5000


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda _: PrioritizedReplay(0), "capacity must be a whole number"),
        (lambda _: PrioritizedReplay(1e12), "needs 22,351.7 GiB"),
        (lambda _: PrioritizedReplay(1e6).add({"image": torch.zeros(1, 2**20)}), "needs 3,906.3 GiB"),
        (lambda _: PrioritizedReplay(4, alpha=-1), "alpha must be"),
        (lambda _: PrioritizedReplay(4).sample(1), "empty"),
        (lambda replay: replay.add({"n": torch.zeros(1)}), "holds 'n' as torch.int64 of"),
        (lambda replay: replay.add({"m": torch.arange(1)}), "holds 'n' as"),
        (lambda replay: replay.add({"n": torch.arange(1), "m": torch.arange(2)}), "'n': 1, 'm': 2"),
        (lambda replay: replay.add({"n": "text"}), "'n' must be a tensor"),
        (lambda replay: replay.add([1]), "takes a dict"),
        (lambda replay: replay.update_priorities(torch.tensor([2]), torch.ones(1)), "from 0 to 1"),
        (lambda replay: replay.update_priorities(torch.tensor([0]), torch.tensor([np.nan])), "finite"),
        (lambda replay: replay.update_priorities(torch.tensor([0]), torch.ones(2)), "one for each slot"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, cause):
    replay = filled([1.0, 2], capacity=4)
    before = replay.state_dict()
    with pytest.raises(BadInput, match=cause):
        call(replay)
    assert_equal(replay.state_dict(), before)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_wide_unsigned_columns_are_drawn_and_loaded(dtype, shape):
    replay, loaded = PrioritizedReplay(4), PrioritizedReplay(4)
    replay.add({"n": np.full((3, *shape), 60_000, dtype)})
    loaded.load_state_dict(replay.state_dict())
    np.testing.assert_array_equal(loaded.sample(2).steps["n"].numpy(), np.full((2, *shape), 60_000, dtype), strict=True)
