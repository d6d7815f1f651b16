import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ppo.batch import Batch, Step
from lit_ppo.data.minibatches import minibatches


@given(st.integers(1, 9), st.integers(1, 4), st.data())
def test_a_pass_has_each_step_once_and_means_skip_inactive_steps(steps, envs, data):
    count = data.draw(st.integers(1, steps * envs))
    numbers = torch.arange(steps * envs).view(steps, envs).float()
    active = torch.tensor(data.draw(st.lists(st.booleans(), min_size=steps * envs, max_size=steps * envs))).view_as(
        numbers
    )
    step = Step({"obs": numbers[..., None]}, active, active)
    rollout = Batch(step, {"action": numbers}, numbers, numbers, numbers, numbers, active.float())

    batches = list(minibatches(rollout, count, torch.Generator().manual_seed(0)))

    sizes = [batch.target.shape[1] for batch in batches]
    assert len(batches) == count and max(sizes) - min(sizes) <= 1
    assert sorted(n for batch in batches for n in batch.target[0].tolist()) == numbers.flatten().tolist()
    for batch in batches:
        assert torch.equal(batch.step.obs["obs"][..., 0], batch.action["action"])
        real = batch.target[batch.step.active].tolist()
        assert batch.mean(batch.target).item() == pytest.approx(sum(real) / max(len(real), 1), rel=1e-5)
