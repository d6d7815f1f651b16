import numpy as np
import pytest
import torch

from lit_ppo.envs.infos import EnvLogs, mean_logs


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_log_is_the_mean_of_its_finite_values_over_steps_and_ranks(array):
    first, second = EnvLogs(), EnvLogs()
    first.add({"a": {"b": array([1.0, np.nan, 3.0, np.inf])}, "never": array([np.nan])})
    first.add({"a": {"b": array([np.nan])}})
    second.add({"a/b": 5})
    second.add({"a/b": array([8, 8])})
    assert mean_logs([first.sums(), second.sums()]) == {"env/a/b": 5}
