import pytest
import torch

from lit_ppo import PPO
from lit_ppo.support.errors import BadInput
from tests import toy_envs
from tests.helpers import Spy, train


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
