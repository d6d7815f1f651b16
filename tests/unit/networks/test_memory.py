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


@pytest.mark.parametrize("starts", [[], [(0, 1), (9, 0), (10, 2), (23, 0)]])
def test_an_lstms_long_chunk_gives_what_its_steps_give_one_by_one(starts):
    memory = LSTM(3, 4, memory_layers=2)
    x, start = torch.randn(24, 3, 3, requires_grad=True), torch.randn(3, 2, 8, requires_grad=True)
    first = torch.zeros(24, 3, dtype=bool)
    for place in starts:
        first[place] = True
    found = []
    for length in (24, 1):
        state, outputs = start, []
        for some, is_first in zip(x.split(length), first.split(length), strict=True):
            output, state = memory(some, is_first, state)
            outputs.append(output)
        loss = torch.cat(outputs).sin().sum() + state.cos().sum()
        found.append((torch.cat(outputs), state, torch.autograd.grad(loss, [x, start, *memory.parameters()])))
    torch.testing.assert_close(*found)


def test_an_lstm_calls_a_cell_of_the_users_in_a_long_chunk_too():
    class Silent(nn.LSTMCell):
        def forward(self, x, state):
            return [0 * part for part in super().forward(x, state)]

    memory = type("Own", (LSTM,), {"cell": Silent})(3, 4)
    outputs, _ = memory(torch.randn(24, 2, 3), torch.zeros(24, 2, dtype=bool), torch.randn(2, 1, 8))
    assert not outputs.any()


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
