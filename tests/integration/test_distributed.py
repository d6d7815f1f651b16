import pytest
import torch

from tests import ranks
from tests.forks import on_ranks
from tests.helpers import assert_equal


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds what both ranks left of every scenario."""
    on_ranks(2, ranks.play_all, path := tmp_path_factory.mktemp("ranks"))
    return path


@pytest.fixture
def results(folder):
    return lambda scenario: [torch.load(folder / f"{scenario}-{rank}.pt") for rank in range(2)]


def test_the_same_data_on_one_rank_and_split_over_two_give_the_same_update(results):
    alone, (first, second) = ranks.play(ranks.same_data, 1), results("same_data")
    assert_equal(first, second)
    torch.testing.assert_close(first, alone, atol=1e-5, rtol=1e-4)


def test_kl_over_target_on_one_rank_stops_both(results):
    first, second = results("kl_on_one_rank")
    assert_equal(first, second)
    assert first["steps"] == 4 * 2  # one pass in each epoch


def test_a_replay_with_data_on_only_one_rank_trains_both(results):
    first, second = results("replay_on_one_rank")
    assert_equal(first, second)
    assert first["steps"] == 4 * (6 + 3) and first["metrics"]["sil/grad_norm"] > 0
    assert first["metrics"]["sil/stored_steps"] == 2 * 30
    # Only rank 1's episodes end, at a cost of 3: a quarter under the limit, in each of four epochs.
    assert first["metrics"]["lagrangian/cost"] == 3
    assert first["metrics"]["lagrangian/multiplier"] == pytest.approx(2 - 4 * 0.3 / 4 - 3 / 4)


def test_a_replay_batch_on_one_rank_and_split_over_two_gives_the_same_update(results):
    alone, (first, _) = ranks.play(ranks.same_replay_batch, 1), results("same_replay_batch")
    assert alone["metrics"]["sil/valid_samples"] == 4
    torch.testing.assert_close(first["state"], alone["state"], atol=1e-5, rtol=1e-4)


def test_an_agent_that_lives_on_only_one_rank_is_trained_on_both_and_one_that_never_does_on_neither(results):
    first, second = results("agents_on_one_rank")
    assert_equal(first, second)
    assert first["steps"] == 4 * (3 * 6 + 1)
    assert first["metrics"]["ppo/grad_norm/crew_2"] > 0 and "loss/policy/crew_1" not in first["metrics"]
    assert [first["state"][f"proximal.averages.{team}.total"].item() for team in range(3)] == pytest.approx([2, 1, 2])


def test_a_teams_replay_on_only_one_rank_trains_both_and_outlasts_the_fit(results, folder):
    first, second = results("team_replay_on_one_rank")
    assert_equal(first, second)
    assert first["steps"] == 4 * 2 * (6 + 2) and "loss/sil/crew_1" not in first["metrics"]
    assert [first["metrics"][f"sil/stored_steps/crew_{i}"] for i in range(3)] == [4 * 30, 0, 2 * 30]
    saved = torch.load(folder / "paused.ckpt")["data"]["ranks"]
    buffers = [own["replay/crew_2"]["buffers"]["_extra_state"] for own in saved]
    assert [len(buffer["replay"]["priorities"]) for buffer in buffers] == [0, 2 * 15]


def test_a_nan_term_on_one_rank_stops_both_naming_term_and_epoch(results, folder):
    assert results("nan_on_one_rank") == ["loss/value became NaN on rank 1 in epoch 3. That epoch was not saved."] * 2
    saved = [torch.load(path)["state_dict"] for path in (folder / "saved").iterdir()]
    assert len(saved) == 2 and all(weight.isfinite().all() for state in saved for weight in state.values())
