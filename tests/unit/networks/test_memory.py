import pytest
import torch
from torch import nn

from lit_ppo.networks.memory import GRU, LSTM
from tests import toy_envs
from tests.helpers import assert_equal, make_policy, step_of

CELLS = pytest.mark.parametrize("cell", ["gru", "lstm"])


@CELLS
def test_it_equals_torchs_layers_run_on_each_episode_alone(cell):
    memory, reference = (
        {"gru": GRU, "lstm": LSTM}[cell](3, 4, memory_layers=2),
        getattr(nn, cell.upper())(3, 4, num_layers=2),
    )
    for name, weight in reference.named_parameters():
        kind, _, layer = name.rpartition("_l")
        getattr(memory.cells[int(layer)], kind).data.copy_(weight)
    x, first = torch.randn(7, 2, 3), torch.zeros(7, 2, dtype=bool)
    first[0] = first[3, 0] = first[6, 1] = True
    stale = torch.randn(2, *memory.initial_state().shape)

    early, state = memory(x[:2], first[:2], stale)  # in two calls, so that the state has to carry over
    late, _ = memory(x[2:], first[2:], state)

    for stream, lengths in enumerate([(3, 4), (6, 1)]):
        expected = torch.cat([reference(episode)[0] for episode in x[:, stream].split(lengths)])
        torch.testing.assert_close(torch.cat([early, late])[:, stream], expected)


@CELLS
def test_of_two_episodes_in_a_chunk_the_second_ignores_the_first(cell):
    policy, obs = make_policy(toy_envs.Counter, memory=cell, memory_layers=2), torch.randn(6, 1, 1)

    def outputs():
        step = step_of(obs)
        step.first[3] = True
        output = policy(step, torch.randn(1, *policy.memory_shape))
        distribution, value = output.distribution, output.value
        return torch.cat([distribution.parts["action"].logits, value[..., None]], -1)

    before = outputs()
    obs[0] += 1
    after = outputs()
    assert_equal(after[3:], before[3:])
    assert (after[:3] != before[:3]).all()
