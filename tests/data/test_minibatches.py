import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo import PPO
from lit_ppo.core.types import Batch, Step
from lit_ppo.rollout.minibatches import minibatches
from lit_ppo.support.errors import BadInput
from tests import toy_envs
from tests.helpers import Spy, train


@given(st.integers(1, 9), st.integers(1, 4), st.data())
def test_a_pass_has_each_step_once_in_chunks_that_start_from_their_own_memory(steps, envs, data):
    length = data.draw(st.integers(1, steps))
    count = data.draw(st.integers(1, math.ceil(steps / length) * envs))
    numbers = torch.arange(steps * envs).view(steps, envs).float()
    flags = data.draw(st.lists(st.booleans(), min_size=steps * envs, max_size=steps * envs))
    active = torch.tensor(flags).view_as(numbers)
    step = Step({"obs": numbers[..., None]}, active, active)
    rollout = Batch(step, -numbers, {"action": numbers}, numbers, numbers, numbers, numbers, active.float())

    batches = list(minibatches(rollout, count, length, torch.Generator().manual_seed(0)))

    sizes = [batch.target.shape[1] for batch in batches]
    assert len(batches) == count and max(sizes) - min(sizes) <= 1
    used = [number for batch in batches for number in batch.target[batch.step.active].tolist()]
    assert sorted(used) == numbers[active].tolist()
    for batch in batches:
        assert torch.equal(batch.step.obs["obs"][..., 0], batch.action["action"])
        assert torch.equal(batch.memory, -batch.target[0])
        consecutive = batch.target[0] + envs * torch.arange(length)[:, None]
        assert torch.equal(batch.target[batch.step.active], consecutive[batch.step.active])
        real = batch.target[batch.step.active].tolist()
        assert batch.mean(batch.target).item() == pytest.approx(sum(real) / max(len(real), 1), rel=1e-5)


@pytest.mark.parametrize(
    ("memory", "chunk_length", "shape"),
    [(None, "auto", (1, 32)), ("gru", "auto", (16, 2)), ("gru", 1, (1, 32)), (None, 32, (32, 1)), ("gru", 99, (32, 1))],
)
def test_the_chunk_length_chooses_the_sampler(memory, chunk_length, shape):
    sizes = {"num_envs": 2, "rollout_steps": 32, "passes": 1, "num_minibatches": 2, "total_steps": 1}
    train(PPO(network={"memory": memory}), spy := Spy(), chunk_length=chunk_length, **sizes)
    assert [batch.target.shape for batch in spy.batches[0]] == [shape] * 2


def test_padding_changes_no_loss_or_metric_and_memory_outlasts_the_rollout():
    """With fixed weights and raw inputs, 10 steps as one sequence, as padded chunks and as steps are the same data."""
    seen = []
    for chunk_length in (10, 4, 1):
        torch.manual_seed(0)
        model = PPO(learning_rate=0, normalize_observations=False, network={"memory": "lstm"})
        sizes = {"num_envs": 2, "rollout_steps": 10, "passes": 1, "num_minibatches": 1, "total_steps": 60}
        train(model, spy := Spy(), env=toy_envs.Recall, env_kwargs={"length": 25}, chunk_length=chunk_length, **sizes)
        seen.append([{k: v for k, v in row.items() if not k.startswith(("time/", "ppo/grad"))} for row in spy.rows])
        assert spy.batches[1][0].memory.flatten(1).any(1).all()
    for whole, padded, steps in zip(*seen, strict=True):
        assert padded == pytest.approx(whole, abs=1e-5) and steps == pytest.approx(whole, abs=1e-5)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"num_minibatches": 5}, "data.num_minibatches is 5.*only 4 chunks of data.chunk_length = 16"),
        ({"minibatch_size": 8}, "data.minibatch_size is 8.*data.chunk_length = 16"),
    ],
)
def test_fewer_chunks_than_minibatches_are_refused_naming_the_keys(sizes, message):
    with pytest.raises(BadInput, match=message):
        train(PPO(network={"memory": "gru"}), num_envs=2, rollout_steps=32, **sizes)


def test_padding_changes_no_gradient():
    """Without memory, since a chunk's length also limits how far back a gradient goes."""
    norms = []
    for chunk_length in (10, 4):
        torch.manual_seed(0)
        sizes = {"num_envs": 2, "rollout_steps": 10, "passes": 1, "num_minibatches": 1, "total_steps": 1}
        trainer = train(PPO(entropy_coef=0.1), env=toy_envs.Counter, chunk_length=chunk_length, **sizes)
        norms.append(trainer.callback_metrics["ppo/grad_norm"].item())
    assert norms[0] > 0 and norms[1] == pytest.approx(norms[0], rel=1e-4)
