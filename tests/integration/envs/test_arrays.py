import inspect
from unittest.mock import patch

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, VectorWrapper

from lit_ppo import PPO, Roller
from lit_ppo.support.errors import TrainingError
from lit_ppo.support.trees import map_tensors
from tests import toy_envs
from tests.helpers import GPU, Spy, assert_equal, train

SPACES = {
    "observation_space": Dict(a=Box(-1, 1, (2,)), b=MultiDiscrete([2, 3])),
    "action_space": Dict(kind=Discrete(3), force=Box(-1, 1, (2,))),
}


class Tensors(VectorWrapper):
    """Gives and takes tensors only, as a simulator on a GPU does. Its observations and rewards refuse NumPy."""

    def __init__(self, env, device="cpu"):
        super().__init__(env)
        self.device = torch.device(device)

    def reset(self, *, seed=None, options=None):
        return self.given(self.env.reset(seed=seed, options=self.taken(options)))

    def step(self, actions):
        assert all(torch.is_tensor(part) for part in (actions.values() if type(actions) is dict else [actions]))
        return self.given(self.env.step(self.taken(actions)))

    def taken(self, tree):
        return map_tensors(lambda tensor: np.array(tensor.tolist(), str(tensor.dtype).removeprefix("torch.")), tree)

    def given(self, tree):
        def convert(array):
            if array.dtype == object:
                return np.frompyfunc(self.given, 1, 1)(array)
            return torch.tensor(array, device=self.device, requires_grad=array.dtype.kind == "f")

        return map_tensors(convert, tree, np.ndarray)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("source", ["info", "observation"])
def test_an_env_of_tensors_trains_like_its_numpy_twin_without_a_trip_through_numpy(mode, source):
    def run(wrap):
        torch.manual_seed(0)
        model, sizes = PPO(network={"memory": "gru"}), {"rollout_steps": 16, "passes": 1, "total_steps": 96}
        train(
            model,
            spy := Spy(),
            env=lambda: wrap(toy_envs.vector(mode, 3, toy_envs.Picky, source=source, **SPACES)),
            chunk_length=4,
            **sizes,
        )
        return model.state_dict(), [{name: row[name] for name in row if "time/" not in name} for row in spy.rows]

    copied, numpy = [], torch.Tensor.numpy

    def noted(tensor, **options):
        # The running statistics use NumPy for what is on the CPU anyway. `test_second_device.py` counts their copies.
        if not inspect.currentframe().f_back.f_globals["__name__"].endswith((".moments", ".normalizers")):
            copied.append(tuple(tensor.shape))
        return numpy(tensor, **options)

    with patch.object(torch.Tensor, "numpy", noted), patch.object(torch.Tensor, "__array__", None):
        found = run(Tensors)
    assert_equal(found, run(lambda envs: envs))
    # Only once a rollout: the rewards with two flags, and the costs, for the episodes' totals in the logs.
    assert set(copied) <= {(3, 16, 3), (2, 16, 3)} and len(copied) <= 2 * len(found[1])


@pytest.mark.parametrize("accelerator", ["cpu", GPU])
def test_an_env_of_tensors_learns(accelerator):
    def env():
        return Tensors(toy_envs.vector(AutoresetMode.SAME_STEP, 8, toy_envs.Sign), accelerator.replace("gpu", "cuda"))

    train(
        PPO(learning_rate=0.01),
        spy := Spy(),
        trainer={"accelerator": accelerator},
        env=env,
        rollout_steps=16,
        total_steps=1024,
    )
    assert spy.rows[-1]["episode/return"] > 0.9 * spy.rows[-1]["episode/length"]


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_an_env_of_tensors_faults_are_named(field):
    envs = Tensors(toy_envs.vector(AutoresetMode.NEXT_STEP, 1, toy_envs.Faulty, field=field, at=2, value=np.nan))
    with pytest.raises(TrainingError, match=f"Env 0 returned NaN in its {field} at step 2"):
        Roller(envs, lambda step, memory: (torch.zeros(1, dtype=int), None, None)).roll(3)
