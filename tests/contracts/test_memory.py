"""A `Memory` acts one step at a time and trains on chunks, and the trainer relies on both giving the same."""

import pytest
import torch

from lit_ppo.networks.memory import StatePacker
from lit_ppo.support.trees import map_tensors, tensors_in
from tests.contracts.harness import Harness, assert_close, assert_gradients_reach, assert_shape, unchanged

pytestmark = pytest.mark.seams("Memory")
L, M = 6, 5


def memory_and_inputs(candidate):
    """Return the memory, a chunk with no episode start, and a state from the middle of an episode."""
    harness = Harness(candidate)
    memory, x = harness.plugin, torch.randn(L, M, harness.policy.towers[0].encoder.size)
    with torch.no_grad():
        for weight in memory.parameters():  # a weight that starts at 0 could hide a leak
            weight.add_(0.05 * torch.randn_like(weight))
        _, state = memory(torch.randn_like(x), starts_at(0), zeros(memory))
    return memory, x, starts_at(), state


def starts_at(*steps):
    first = torch.zeros(L, M, dtype=torch.bool)
    first[list(steps)] = True
    return first


def zeros(memory):
    """Return what a run starts with. It is `first` that brings in the initial state."""
    return map_tensors(lambda part: part.new_zeros(M, *part.shape), memory.initial_state())


def test_the_outputs_and_the_state_have_their_shapes(candidate):
    memory, x, first, state = memory_and_inputs(candidate)
    output, state = memory(x, first, state)
    assert_shape(output, (L, M, memory.size), "The output", "[L, M, size]")
    starts, parts = tensors_in(memory.initial_state()), tensors_in(state)
    assert len(parts) == len(starts), f"The state has {len(parts)} tensors, but initial_state() has {len(starts)}."
    for part, start in zip(parts, starts, strict=True):
        assert_shape(part, (M, *start.shape), "Each tensor of the state", "[M, *its shape in initial_state()]")


def test_step_by_step_equals_the_whole_chunk(candidate):
    """Between steps, the state is stored as in a rollout."""
    memory, x, first, state = memory_and_inputs(candidate)
    first[2, 1] = first[3, 1] = first[4, 3] = True
    whole, packer, outputs = memory(x, first, state), StatePacker(memory.initial_state()), []
    for t in range(L):
        output, state = memory(x[t : t + 1], first[t : t + 1], packer.unpack(packer.pack(state)))
        outputs.append(output)
    problem = (
        "Single steps differ from a chunk, so the first ratio would not be 1. A step must not see later ones, and all "
        "that it needs of earlier ones must be in the state, with the dtypes of initial_state()."
    )
    assert_close((torch.cat(outputs), state), whole, problem)


def test_nothing_leaks_across_an_episodes_start(candidate):
    memory, x, _, state = memory_and_inputs(candidate)
    problem = "An episode depends on the one before it. Go back to the initial state wherever `first` is true."
    for t in (0, 3):
        other = torch.cat([torch.randn_like(x[:t]), x[t:]])
        (a, a_state), (b, b_state) = memory(x, starts_at(t), state), memory(other, starts_at(0, t), zeros(memory))
        assert_close(a[t:], b[t:], problem)
        assert_close(memory(x, starts_at(), a_state)[0], memory(x, starts_at(), b_state)[0], problem)


def test_streams_do_not_affect_each_other(candidate):
    memory, x, first, state = memory_and_inputs(candidate)
    first[2, 1] = True
    alone, _ = memory(x[:, :1], first[:, :1], map_tensors(lambda part: part[:1], state))
    problem = "A stream's output depends on the other streams, which differ between acting and training."
    assert_close(alone, memory(x, first, state)[0][:, :1], problem)


def test_gradients_reach_the_weights_and_earlier_steps(candidate):
    memory, x, _, state = memory_and_inputs(candidate)
    output, _ = memory(x.requires_grad_(), starts_at(0), state)
    loss = (output[-1] * torch.randn_like(output[-1])).sum()
    (gradient,) = torch.autograd.grad(loss, x, retain_graph=True, materialize_grads=True)
    assert gradient[:-1].any(), "No gradient reaches earlier steps, so it cannot learn what to remember."
    assert_gradients_reach(memory, loss, "the output")


def test_the_inputs_are_not_changed(candidate):
    memory, x, _, state = memory_and_inputs(candidate)
    for first in (starts_at(), starts_at(0, 3)):
        with torch.no_grad(), unchanged("forward", x=x, first=first, state=state):
            memory(x, first, state)
