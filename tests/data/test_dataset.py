import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AutoresetMode
from pytorch_lightning import Callback

from lit_ppo import PPO
from lit_ppo.networks.distributions import Joint
from tests import toy_envs
from tests.helpers import Spy, train

UNBOUNDED = Box(-np.inf, np.inf, (3,))
SPACES = [
    (UNBOUNDED, Discrete(3, start=-1)),
    (Box(-np.inf, np.inf, (2, 2), np.float64), Box(np.array([0, 100]), np.array([0.1, 200]), dtype=np.float64)),
    (Box(-np.inf, np.inf, ()), Box(-1, 1, ())),
    (Discrete(5, start=2), Box(-1, 1, (2, 3))),
    (Dict(keys=UNBOUNDED, pair=Tuple([Discrete(2), UNBOUNDED])), Dict(kind=Discrete(3), force=Box(-1, 1, (2,)))),
]
GPU = pytest.param("gpu", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))


@pytest.mark.parametrize("accelerator", ["cpu", GPU])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(("observation_space", "action_space"), SPACES)
def test_training_sees_the_distribution_that_acted(
    observation_space, action_space, precision, accelerator, monkeypatch
):
    """With a learning rate of 0, only the statistics could make the two differ."""
    acted, sample, checked = [], Joint.sample, []
    tolerance = {"atol": 1e-4 if precision == "32-true" else 0.05, "rtol": 0}

    def recording(self, noise):
        action = sample(self, noise)
        acted.extend(self.log_prob(action).tolist())
        return action

    class Check(Callback):
        def on_fit_start(self, trainer, module):
            for head in module.policy.heads.values():
                head.output.weight.data *= 100  # or every observation would give almost the same distribution

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            with trainer.precision_plugin.forward_context():
                distribution, value = module.policy(batch.step)
                log_prob = distribution.log_prob(batch.action)
            assert {log_prob.dtype, value.dtype, batch.target.dtype, batch.advantage.dtype} == {torch.float32}
            assert batch.target.device == module.device
            torch.testing.assert_close(log_prob[0].sort().values.cpu(), torch.tensor(sorted(acted)), **tolerance)
            torch.testing.assert_close((log_prob, value), (batch.log_prob, batch.value), **tolerance)
            checked.append(len(acted))
            acted.clear()

    monkeypatch.setattr(Joint, "sample", recording)
    spaces = {"observation_space": observation_space, "action_space": action_space}
    sizes = {"num_envs": 2, "rollout_steps": 10, "passes": 1, "num_minibatches": 1, "total_steps": 80}
    trainer = {"precision": precision, "accelerator": accelerator}
    train(PPO(learning_rate=0), Check(), trainer=trainer, env=toy_envs.Drifting, env_kwargs=spaces, **sizes)
    assert checked == [20] * 4


def test_mixed_precision_really_runs_the_hidden_layers_in_bfloat16_and_learns():
    dtypes = set()

    class Watch(Callback):
        def on_fit_start(self, trainer, module):
            module.policy.actor.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))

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
    assert policy.encoder.parts[0].normalizer.moments.table.flatten().tolist() == pytest.approx([12, 1, 2 / 3])
    assert policy.value_normalizer.moments.table.tolist() == pytest.approx([12, 2, 2 / 3])
    assert batch.mean(batch.step.obs["obs"][..., 0]).item() == pytest.approx(1)
    assert row["loss/value"] == pytest.approx(((batch.value - batch.target)[batch.step.active] ** 2).mean().item())
