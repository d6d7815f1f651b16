import torch
from pytorch_lightning import Callback

from lit_ppo import PPO
from tests import toy_envs
from tests.helpers import train


def test_mixed_precision_really_runs_the_hidden_layers_in_bfloat16_and_learns():
    dtypes = set()

    class Watch(Callback):
        def on_fit_start(self, trainer, module):
            module.policy.actor.layers.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))

    sizes = {"rollout_steps": 16, "passes": 4, "total_steps": 2000}
    trainer = train(PPO(learning_rate=0.01), Watch(), trainer={"precision": "bf16-mixed"}, env=toy_envs.Sign, **sizes)
    assert dtypes == {torch.bfloat16} and trainer.callback_metrics["episode/return"] > 0.9
