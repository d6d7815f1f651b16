import gc
from unittest.mock import patch

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytorch_lightning import Callback

from lit_ppo import PPO
from lit_ppo.networks.distributions import Joint
from tests import toy_envs
from tests.helpers import GPU, Spy, train

UNBOUNDED = Box(-np.inf, np.inf, (3,))
CASES = [
    (UNBOUNDED, Discrete(3, start=-1), None),
    (Box(-np.inf, np.inf, (2, 2), np.float64), Box(np.array([0, 100]), np.array([0.1, 200]), dtype=np.float64), None),
    (Discrete(5, start=2), Box(-1, 1, (2, 3)), "lstm"),
    (Box(0, 255, (40, 40, 3), np.uint8), MultiDiscrete([3, 4]), "gru"),
    (Dict(keys=UNBOUNDED, pair=Tuple([Discrete(2), UNBOUNDED])), Dict(kind=Discrete(3), force=Box(-1, 1, (2,))), None),
]
LEAVES = [
    Discrete(3, start=-1),
    Discrete(1),
    MultiDiscrete([3, 4]),
    MultiDiscrete([[2, 3], [1, 2]], start=[[1, -1], [0, 5]], dtype=np.int8),
    MultiBinary(2),
    MultiBinary([2, 2]),
    Box(-1, 1, ()),
    Box(-1, 1, (2, 3), np.float64),
    Box(0, 1, (2,), np.bool_),
    *(Box(1, 5, (2,), dtype) for dtype in (np.float16, np.int8, np.int64, np.uint16, np.uint32, np.uint64)),
]


def check_training_sees_what_acted(env_kwargs, network, trainer=None, **data):
    """With a learning rate of 0, only statistics, masks or memory could make the two differ. The env checks actions."""
    acted, sample, checked = [], Joint.sample, []
    tolerance = {"atol": 0.05 if trainer and trainer["precision"] == "bf16-mixed" else 2e-4, "rtol": 1e-5}

    def recording(self, noise):
        action = sample(self, noise)
        acted.append(torch.tensor(self.log_prob(action).tolist()))  # looking at the numbers also rules out a tape
        return action

    class Check(Callback):
        def on_fit_start(self, trainer, module):
            for head in module.policy.heads.values():
                head.output.weight.data *= 100  # or every observation would give almost the same distribution

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            with trainer.precision_plugin.forward_context():
                distribution, value, _ = module.policy(batch.step, batch.memory)
                log_prob, real = distribution.log_prob(batch.action), batch.step.active
            assert {log_prob.dtype, value.dtype, batch.target.dtype, batch.advantage.dtype} == {torch.float32}
            assert batch.target.device == module.device and distribution.entropy().isfinite().all()
            sampled_from = torch.cat(acted[-10:]).sort().values  # one before them may only have tried the tape
            torch.testing.assert_close(log_prob[real].sort().values.cpu(), sampled_from, **tolerance)
            torch.testing.assert_close(log_prob[real], batch.log_prob[real], **tolerance)
            torch.testing.assert_close(value[real], batch.value[real], **tolerance)
            checked.append(len(sampled_from))
            acted.clear()

    sizes = {"num_envs": 2, "rollout_steps": 10, "passes": 1, "num_minibatches": 1, "total_steps": 60}
    model = PPO(learning_rate=0, network={"hidden_sizes": [8], "memory_size": 5, **network})
    with patch.object(Joint, "sample", recording):
        train(model, Check(), trainer=trainer, env=toy_envs.Picky, env_kwargs=env_kwargs, **sizes, **data)
    assert checked == [20] * 3


@pytest.mark.parametrize("accelerator", ["cpu", GPU])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("observation_space", "action_space", "memory"), CASES)
def test_training_sees_the_distribution_that_acted(observation_space, action_space, memory, precision, accelerator):
    spaces = {"observation_space": observation_space, "action_space": action_space}
    check_training_sees_what_acted(spaces, {"memory": memory}, {"precision": precision, "accelerator": accelerator})


def nested(leaves):
    def containers(children):
        entries = st.dictionaries(st.sampled_from(["a", "keys", "x.y"]), children, min_size=1, max_size=2)
        return entries.map(Dict) | st.lists(children, min_size=1, max_size=2).map(Tuple)

    return st.recursive(st.sampled_from(leaves), containers, max_leaves=3)


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    env_kwargs=st.fixed_dictionaries(
        {
            "observation_space": nested([*LEAVES, UNBOUNDED, Box(0, 9, (5, 5, 2), np.uint8), MultiBinary([2, 3, 3])]),
            "action_space": nested(LEAVES),
            "source": st.sampled_from(["info", "observation", "method"]),
            "length": st.integers(1, 25),
        }
    ),
    network=st.fixed_dictionaries(
        {
            "memory": st.sampled_from([None, "gru", "lstm"]),
            "memory_layers": st.integers(1, 2),
            "shared": st.booleans(),
            "layer_norm": st.booleans(),
        }
    ),
    chunk_length=st.integers(1, 10),
)
def test_any_spaces_memory_masks_and_chunks_give_legal_actions_and_a_first_ratio_of_1(
    env_kwargs, network, chunk_length
):
    torch.manual_seed(0)
    check_training_sees_what_acted(env_kwargs, network, chunk_length=chunk_length)


def test_mixed_precision_really_runs_the_hidden_layers_in_bfloat16_and_learns():
    dtypes = set()

    class Watch(Callback):
        def on_fit_start(self, trainer, module):
            module.policy.actor.layers.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))

    sizes = {"rollout_steps": 16, "passes": 4, "total_steps": 2000}
    trainer = train(PPO(learning_rate=0.01), Watch(), trainer={"precision": "bf16-mixed"}, env=toy_envs.Sign, **sizes)
    assert dtypes == {torch.bfloat16} and trainer.callback_metrics["episode/return"] > 0.9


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
    assert policy.inputs.parts[0].normalizer.moments.table.flatten().tolist() == pytest.approx([12, 1, 2 / 3])
    assert policy.value_normalizer.moments.table.tolist() == pytest.approx([12, 2, 2 / 3])
    assert batch.mean(batch.step.obs["obs"][..., 0]).item() == pytest.approx(1)
    assert row["loss/value"] == pytest.approx(((batch.value - batch.target)[batch.step.active] ** 2).mean().item())


def test_a_rollout_of_images_is_stored_once_as_uint8(monkeypatch):
    shape, held = (41, 43, 3), []
    monkeypatch.setattr("lit_ppo.rollout.minibatches.GATHERED_AT_ONCE", 20 * np.prod(shape))  # as if they were large

    class Count(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.dim() > 3 and x.shape[-3:] == shape]
            tensors = [x for x in tensors if x.numel() > 2 * np.prod(shape)]  # acting keeps its last step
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
