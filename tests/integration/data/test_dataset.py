import gc

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode
from pytorch_lightning import Callback

from lit_ppo import PPO
from tests import toy_envs
from tests.first_ratio import check_training_sees_what_acted
from tests.helpers import GPU, Spy, train

UNBOUNDED = Box(-np.inf, np.inf, (3,))
CASES = [
    (UNBOUNDED, Discrete(3, start=-1), None),
    (Box(-np.inf, np.inf, (2, 2), np.float64), Box(np.array([0, 100]), np.array([0.1, 200]), dtype=np.float64), None),
    (Discrete(5, start=2), Box(-1, 1, (2, 3)), "lstm"),
    (Box(0, 255, (40, 40, 3), np.uint8), MultiDiscrete([3, 4]), "gru"),
    (Dict(keys=UNBOUNDED, pair=Tuple([Discrete(2), UNBOUNDED])), Dict(kind=Discrete(3), force=Box(-1, 1, (2,))), None),
]


@pytest.mark.parametrize("accelerator", ["cpu", GPU])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("observation_space", "action_space", "memory"), CASES)
def test_training_sees_the_distribution_that_acted(observation_space, action_space, memory, precision, accelerator):
    spaces = {"observation_space": observation_space, "action_space": action_space}
    check_training_sees_what_acted(spaces, {"memory": memory}, {"precision": precision, "accelerator": accelerator})


def test_65_steps_in_minibatches_of_64_are_each_used_once_a_pass_in_a_new_order():
    sizes = {"num_envs": 1, "rollout_steps": 65, "minibatch_size": 64, "passes": 2, "total_steps": 65}
    train(None, spy := Spy(), env=toy_envs.Counter, env_kwargs={"length": 100}, **sizes)
    seen = [batch.step.obs["obs"].flatten().tolist() for batch in spy.batches[0]]
    assert [len(steps) for steps in seen] == [33, 32, 33, 32]
    assert sorted(seen[0] + seen[1]) == sorted(seen[2] + seen[3]) == list(range(65)) and seen[0] != seen[2]
    assert np.isfinite(spy.rows[0]["loss/total"])


def test_rollouts_of_one_active_step_or_none_give_finite_losses():
    sizes = {"num_envs": 1, "rollout_steps": 1, "num_minibatches": 1, "total_steps": 5, "normalize_rewards": True}
    train(None, spy := Spy(), env=toy_envs.vector, env_kwargs={"mode": AutoresetMode.NEXT_STEP}, **sizes)
    assert [row["env_steps"] for row in spy.rows] == [1, 2, 3, 3, 4, 5]
    assert all(np.isfinite(list(row.values())).all() for row in spy.rows)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_no_filler_step_reaches_a_loss_a_statistic_or_a_count(mode):
    steps = 8 if mode is AutoresetMode.NEXT_STEP else 6
    sizes = {"num_envs": 2, "rollout_steps": steps, "passes": 1, "num_minibatches": 1, "total_steps": 12}
    trainer = train(None, spy := Spy(), env=toy_envs.vector, env_kwargs={"mode": mode}, gamma=0, **sizes)
    policy, ((batch,),), (row,) = trainer.lightning_module.policy, spy.batches, spy.rows
    assert (row["env_steps"], row["episode/return"], row["episode/length"]) == (12, 6, 3)
    assert policy.inputs.parts[0].normalizer.statistics.moments.table.flatten().tolist() == pytest.approx(
        [12, 1, (2 / 3) ** 0.5]
    )
    assert policy.value_normalizer.statistics.moments.table.tolist() == pytest.approx([12, 2, (2 / 3) ** 0.5])
    assert batch.mean(batch.step.obs["obs"][..., 0]).item() == pytest.approx(1)
    assert row["loss/value"] == pytest.approx(((batch.value - batch.target)[batch.step.active] ** 2).mean().item())


def test_a_rollout_of_images_is_stored_once_as_uint8(monkeypatch):
    shape, held = (41, 43, 3), []
    monkeypatch.setattr("lit_ppo.rollout.minibatches.GATHERED_AT_ONCE", 20 * np.prod(shape))  # as if they were large

    class Count(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.dim() > 3 and x.shape[-3:] == shape]
            tensors = [x for x in tensors if x.numel() > 2 * np.prod(shape)]  # a segment keeps its final step
            assert {tensor.dtype for tensor in tensors} == {torch.uint8}
            storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
            held.append(sum(storages.values()) / np.prod(shape))

    sizes = {"num_envs": 2, "rollout_steps": 32, "passes": 1, "num_minibatches": 4, "total_steps": 128}
    train(None, Count(), env=toy_envs.BrightSide, env_kwargs={"shape": shape}, **sizes)
    assert min(held) >= 64 + 16 and max(held) <= 64 + 2 * 16  # the rollout, this minibatch, and perhaps the last one


def test_sign_rewards_reach_the_critic_but_not_the_log():
    sizes = {"num_envs": 1, "rollout_steps": 30, "passes": 1, "num_minibatches": 1, "total_steps": 1}
    data = {"env": toy_envs.PaysByTable, "env_kwargs": {"table": [-0.5, 70]}, "gamma": 0, "sign_rewards": True}
    train(PPO(normalize_values=False), spy := Spy(), **data, **sizes)
    ((batch,),) = spy.batches
    torch.testing.assert_close(batch.target, 2.0 * batch.action["action"] - 1)
    assert spy.rows[0]["episode/return"] == pytest.approx((70.5 * batch.action["action"].sum().item() - 15) / 10)


def test_normalized_rewards_leave_the_logged_returns_raw():
    trainer = train(env=toy_envs.Counter, rollout_steps=8, total_steps=1, normalize_rewards=True)
    assert trainer.callback_metrics["episode/return"] == 6
    assert trainer.lightning_module.policy.reward_normalizer.std != torch.tensor(1.0)
