import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo.rollout.minibatches import minibatches
from lit_ppo.types import Batch, Step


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
