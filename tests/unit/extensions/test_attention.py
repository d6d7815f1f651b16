import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lit_ppo import BadInput
from lit_ppo.features.attention import AGE_GAIN, GATE_BIAS, Attention


def attention(**options):
    torch.manual_seed(0)
    memory = Attention(3, 8, heads=2, head_size=4, **options)
    for weight in memory.parameters():
        weight.data.add_(0.1 * torch.randn_like(weight))
    return memory


def one_episode(memory, x):
    """Compute [T, inputs] steps one at a time and head by head, with no cache and no mask."""
    x = memory.embedding(torch.cat([x, torch.eye(len(x), 1)], dim=1))
    for layer in memory.layers:
        seen, outputs = layer.norm(x), []
        keys, values = layer.key_and_value(seen).chunk(2, dim=1)
        for t in range(len(x)):
            past, heads = list(range(max(t - memory.window, 0), t + 1)), []
            for query, by_age in zip(layer.queries(seen[t]).chunk(2), layer.age_logits, strict=True):
                logits = torch.stack([query @ keys[s] / 4**0.5 + AGE_GAIN * by_age[t - s] for s in past])
                heads.append(logits.softmax(0) @ values[past])
            gates = torch.sigmoid(layer.gates(seen[t]) - GATE_BIAS).chunk(2)
            y = x[t] + gates[0] * layer.output(torch.cat(heads))
            outputs.append(y + gates[1] * layer.feed_forward(y))
        x = torch.stack(outputs)
    return x


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    episodes=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    chunk_length=st.integers(1, 12),
    window=st.integers(1, 7),
    layers=st.integers(1, 2),
)
@torch.no_grad()
def test_chunks_of_any_length_equal_each_episode_alone_step_by_step(episodes, chunk_length, window, layers):
    memory, x = attention(window=window, memory_layers=layers), torch.randn(sum(episodes), 1, 3)
    first = torch.cat([torch.arange(length) == 0 for length in episodes])[:, None]
    state, outputs = 100 * torch.rand(1, *memory.initial_state().shape), []  # as if an episode had gone before
    for chunk in zip(x.split(chunk_length), first.split(chunk_length), strict=True):
        output, state = memory(*chunk, state)
        outputs.append(output[:, 0])

    expected = torch.cat([one_episode(memory, own) for own in x[:, 0].split(episodes)])
    torch.testing.assert_close(torch.cat(outputs), expected, atol=1e-5, rtol=0)
    assert state[0].any(-1).sum(-1).tolist() == [min(episodes[-1], window)] * layers  # the rest is cleared


@pytest.mark.parametrize(("options", "reach"), [({}, 64), ({"window": 5, "memory_layers": 2}, 10)])
def test_each_layer_reaches_back_one_window(options, reach):
    memory, x = attention(**options), torch.randn(70, 1, 3, requires_grad=True)
    output, _ = memory(x, torch.zeros(70, 1, dtype=bool), memory.initial_state()[None])
    (gradient,) = torch.autograd.grad(output[-1].square().sum(), x)
    assert gradient.any(-1)[:, 0].nonzero()[:, 0].tolist() == list(range(69 - reach, 70))


@pytest.mark.parametrize("options", [{"window": 0}, {"window": 2.5}, {"heads": "4"}, {"head_size": 10**9}], ids=str)
def test_a_bad_size_is_refused_by_name(options):
    with pytest.raises(BadInput, match=f"attention's {next(iter(options))} must be a whole number"):
        Attention(3, 8, **options)


def test_too_many_weights_are_refused_before_they_are_made():
    with pytest.raises(BadInput, match=r"weights; the limit is 500,000,000"):
        Attention(3, 4096, heads=4096)
