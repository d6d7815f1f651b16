"""A check that the first update sees the same distribution as the policy that acted."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from pytorch_lightning import Callback

from lit_ppo import PPO
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.distributions import Joint
from tests import toy_envs
from tests.helpers import train


def check_training_sees_what_acted(env_kwargs, network, trainer=None, **data):
    """With a learning rate of 0, only statistics, masks or memory could make the two differ. The env checks actions."""
    acted, checked = [], []
    tolerance = {"atol": 0.05 if trainer and trainer["precision"] == "bf16-mixed" else 2e-4, "rtol": 1e-5}

    class Check(Callback):
        def on_fit_start(self, trainer, module):
            for head in module.policy.heads.values():
                head.output.weight.data *= 100  # or every observation would give almost the same distribution

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            with trainer.precision_plugin.forward_context():
                output = module.policy(batch.step, batch.memory)
                distribution, value = output.distribution, output.value
                log_prob, real = distribution.log_prob(batch.action), batch.step.active
            assert {log_prob.dtype, value.dtype, batch.target.dtype, batch.advantage.dtype} == {torch.float32}
            assert batch.target.device == module.device and distribution.entropy().isfinite().all()
            sampled_from = torch.cat(acted).sort().values
            torch.testing.assert_close(log_prob[real].sort().values.cpu(), sampled_from, **tolerance)
            torch.testing.assert_close(log_prob[real], batch.log_prob[real], **tolerance)
            torch.testing.assert_close(value[real], batch.value[real], **tolerance)
            checked.append(len(sampled_from))
            acted.clear()

    sizes = {"num_envs": 2, "rollout_steps": 10, "passes": 1, "num_minibatches": 1, "total_steps": 60}
    small = {"hidden_sizes": [8]} | ({"memory_size": 5} if network.get("memory") else {})
    model = PPO(learning_rate=0, network=small | network)
    with recording_log_probs(acted):
        train(model, Check(), trainer=trainer, env=toy_envs.Picky, env_kwargs=env_kwargs, **sizes, **data)
    assert checked == [20] * 3


@contextmanager
def recording_log_probs(log_probs):
    """Append to `log_probs` the [B] log-probabilities of the actions that each actor-critic samples while acting."""
    act, distributions, latest = ActorCritic.act, ActorCritic._distributions, []

    def noting(self, features, step):
        latest[:] = [Joint(parts := distributions(self, features, step), step.first)]
        return parts

    def recording(self, *arguments):
        action, memory, extras = act(self, *arguments)
        if self.heads:
            log_probs.append(latest[0].log_prob(extras["sample"]).cpu())
        return action, memory, extras

    with patch.object(ActorCritic, "_distributions", noting), patch.object(ActorCritic, "act", recording):
        yield
