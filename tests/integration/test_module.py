import math
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.nn.utils import parameters_to_vector

from lit_ppo import PPO
from lit_ppo.envs.spaces.layout import Spec
from lit_ppo.support.errors import BadInput, TrainingError
from tests import toy_envs
from tests.helpers import Spy, assert_equal, train

SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 3, "num_minibatches": 2, "total_steps": 128}


@pytest.mark.parametrize(("anneal", "shares"), [(True, [1, 0.75, 0.5, 0.25]), (False, [1] * 4)])
def test_schedules_follow_env_steps_even_when_the_kl_stop_cuts_epochs_short(anneal, shares):
    seen = []

    class Watch(Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.extend([trainer.optimizers[0].param_groups[0]["lr"] / 0.01, module.clip_range / 0.2])

    train(PPO(learning_rate=0.01, anneal=anneal, anneal_clip=anneal, target_kl=1e-12), Watch(), **SMALL)
    assert seen[::2] == pytest.approx(shares) and seen[1::2] == pytest.approx(shares)


@pytest.mark.parametrize(("target_kl", "steps"), [(None, 6), (1e6, 6), (1e-12, 2)])
def test_the_kl_stop_ends_the_passes(target_kl, steps):
    train(PPO(target_kl=target_kl), spy := Spy(), **SMALL)
    assert [len(batches) for batches in spy.batches] == [steps] * 4


def test_gradients_are_clipped_to_their_norm():
    model = PPO(optimizer="SGD", learning_rate=1.0, max_grad_norm=0.01)
    model.build(Spec(toy_envs.Sign.observation_space, toy_envs.Sign.action_space))
    before = parameters_to_vector(model.parameters()).detach()
    train(model, env=toy_envs.Sign, rollout_steps=8, passes=1, num_minibatches=1, total_steps=1)
    assert (parameters_to_vector(model.parameters()) - before).norm().item() == pytest.approx(0.01, rel=1e-3)


def test_a_nan_term_stops_the_run_by_name_before_anything_is_saved():
    class Broken(PPO):
        def ppo_loss(self, batch):
            if self.current_epoch == 2:
                batch = batch._replace(target=batch.target * math.nan)
            return super().ppo_loss(batch)

    saver = ModelCheckpoint("saved", save_top_k=-1)
    with pytest.raises(TrainingError, match="loss/value became NaN in epoch 3"):
        train(Broken(), saver, trainer={"enable_checkpointing": True}, **SMALL)
    saved = [torch.load(path, weights_only=True)["state_dict"] for path in Path("saved").iterdir()]
    assert len(saved) == 2 and all(weight.isfinite().all() for state in saved for weight in state.values())


def test_what_a_subclass_logs_reaches_the_loggers():
    class Talkative(PPO):
        def training_step(self, batch):
            self.log("mine/epoch", float(self.current_epoch))
            self.epoch_log.record({"mine/steps": torch.tensor(float(batch.loss_weight.numel()))})
            return super().training_step(batch)

    train(Talkative(), spy := Spy(), **SMALL)
    assert [(row["mine/epoch"], row["mine/steps"]) for row in spy.rows] == [(epoch, 16) for epoch in range(4)]


def test_it_loads_without_an_env():
    model = PPO(clip_range=0.3, optimizer=torch.optim.SGD, network={"hidden_sizes": [5], "activation": "relu"})
    train(model, env=lambda: toy_envs.Aim(), **SMALL).save_checkpoint("a.ckpt")
    loaded = PPO.load_from_checkpoint("a.ckpt", weights_only=True)
    assert (loaded.clip_range, type(loaded.configure_optimizers())) == (0.3, torch.optim.SGD)
    assert_equal(loaded.state_dict(), model.state_dict())


def test_a_precision_that_the_networks_do_not_support_is_refused():
    with pytest.raises(BadInput, match="bf16-mixed"):
        train(trainer={"precision": "64-true"}, **SMALL)
