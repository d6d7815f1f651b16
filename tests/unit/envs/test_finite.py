import math

import pytest
import torch

from lit_ppo.envs.arrays import is_finite


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_only_nan_and_inf_are_not_finite_even_where_a_sum_overflows(dtype, convert):
    largest = torch.finfo(dtype).max
    assert is_finite(convert(torch.tensor([largest] * 3, dtype=dtype)))
    for values in ([1, math.nan], [1, math.inf], [math.inf, -math.inf]):
        assert not is_finite(convert(torch.tensor(values, dtype=dtype)))
