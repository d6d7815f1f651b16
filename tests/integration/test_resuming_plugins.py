"""What plug-ins and callbacks change during a fit survives a resume, or the user is told that it does not."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, seed_everything
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from lit_ppo import (
    PPO,
    ActionHead,
    BadInput,
    BatchSource,
    LossTerm,
    RewardSignal,
    RolloutDataModule,
    RolloutSource,
    load_agent,
    minibatches,
)
from tests.helpers import Spy, assert_equal, make_trainer

# Four epochs of four gradient steps.
SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 2, "num_minibatches": 2, "total_steps": 128}


def run(model, data, *callbacks, ckpt_path=None, **options):
    seed_everything(0)
    trainer = make_trainer(*callbacks, spy := Spy(), **options)
    trainer.fit(PPO(**model), datamodule=RolloutDataModule(**SMALL | data), ckpt_path=ckpt_path)
    return trainer, spy


def saving(**options):
    return ModelCheckpoint("saved", filename="{step}", save_top_k=-1, **options)


def resumed_rows(model, data=None, *callbacks):
    """Return the rows of the last two epochs, after checking that a resume before them changes no weight."""
    whole, _ = run(model, data or {}, *callbacks, saving(), enable_checkpointing=True)
    resumed, spy = run(model, data or {}, *callbacks, ckpt_path="saved/step=8.ckpt")
    assert_equal(resumed.lightning_module.policy.state_dict(), whole.lightning_module.policy.state_dict())
    return spy.rows[-2:]


class Bonus(RewardSignal):
    def reward(self, segment):
        return segment.step.obs["obs"][..., 0].abs()


def test_a_schedule_on_a_plug_ins_number_is_applied_once_after_a_resume():
    schedules = {"signals.bonus.weight": {"end": 0.0}, "estimator.gae_lambda": {"end": 0.4}}
    rows = resumed_rows({"signals": {"bonus": Bonus}, "schedules": schedules}, {"gae_lambda": 0.8})
    assert [row["schedule/signals.bonus.weight"] for row in rows] == [0.5, 0.25]
    assert [row["schedule/estimator.gae_lambda"] for row in rows] == pytest.approx([0.6, 0.5])


def test_annealing_multiplies_the_rate_that_a_callback_halved_also_after_a_resume():
    def halve(trainer, model):
        if trainer.current_epoch < 2:
            model.learning_rate *= 0.5

    rows = resumed_rows({"learning_rate": 1e-3}, {}, LambdaCallback(on_train_epoch_end=halve))
    assert [row["ppo/learning_rate"] for row in rows] == pytest.approx([1e-3 / 4 * 0.5, 1e-3 / 4 * 0.25])


class KeepsRates(Callback):
    def on_train_batch_end(self, trainer, model, *_):
        self.rates = [trainer.optimizers[0].param_groups[0]["lr"], model.learning_rate]

    def state_dict(self):
        return {"rates": self.rates}


def test_a_callback_can_save_the_rate():
    run({}, {}, KeepsRates(), max_epochs=2)[0].save_checkpoint("file.ckpt")
    assert torch.load("file.ckpt", weights_only=True)["callbacks"]["KeepsRates"]["rates"] == [0.75 * 1.5e-3] * 2


class Archive(RewardSignal):
    """Has a buffer that grows, and one that it adds at its first call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0, 4))

    def reward(self, segment):
        self.register_buffer("calls", getattr(self, "calls", torch.zeros(())) + 1)
        self.seen = torch.cat([self.seen, segment.step.obs["obs"][0]])
        return torch.ones_like(segment.reward) * (10 * len(self.seen) + self.calls)


class Counting(nn.Module):
    calls = 0

    def forward(self, batch, output, policy):
        self.calls += 1
        return self.calls + 0 * output.value.sum()


class Anchored(BatchSource):
    """Replaces its frozen copy of the policy after the first epoch, and asks for a column in `setup`."""

    max_batches = 1

    def setup(self):
        self.anchor, self.columns = deepcopy(self.policy).requires_grad_(False), "reward"

    def update(self, stats):
        if stats["env_steps"] == 64:
            self.setup()

    def batches(self, rollout, generator):
        yield from minibatches(rollout, 1, 1, generator)

    def loss(self, batch):
        now, then = (policy(batch.step, batch.memory).value for policy in (self.policy, self.anchor))
        return batch.mean((now - then - batch.extras["reward"]) ** 2)


def test_buffers_that_grow_and_a_plain_modules_attributes_resume():
    rows = resumed_rows({"signals": {"archive": Archive}, "extra_losses": {"counting": Counting}})
    assert [row["signal/archive"] for row in rows] == [63, 84]
    assert [row["loss/counting"] for row in rows] == [10.5, 14.5]


def test_a_frozen_copy_that_replaces_another_resumes():
    data = {"batch_sources": {"anchored": Anchored}, "passes": 1, "num_minibatches": 3}
    assert resumed_rows({}, data)[-1]["loss/anchored"] > 0


class Late(LossTerm):
    def forward(self, batch, output, policy):
        if not hasattr(self, "layer"):
            self.layer = nn.Linear(policy.feature_size, 1)
        return self.layer(output.features)[..., 0] ** 2


def test_weights_that_are_made_too_late_to_be_trained_are_refused():
    with pytest.raises(BadInput, match=r"Late made its parameter layer.weight after .* in setup"):
        run({"extra_losses": {"late": Late}}, {})


class Widening(ActionHead):
    """A squashed Gaussian whose actions reach further as the run goes on."""

    reach = 0.0

    def __init__(self, space, features):
        super().__init__(space, features)
        self.mean = nn.Parameter(torch.ones(1))

    def forward(self, features, mask):
        return TransformedDistribution(Normal(self.mean + 0 * features[..., :1], 0.1), TanhTransform(cache_size=1))

    def update(self, stats):
        self.reach = stats["progress"]

    def to_env(self, sample):
        return self.reach * sample


def test_a_loaded_head_acts_with_the_attributes_that_training_gave_it():
    trainer, _ = run({"network": {"head": Widening}}, {"env": "Pendulum-v1"}, max_epochs=3)
    trainer.save_checkpoint("file.ckpt")
    expected = 0.75 * np.tanh(trainer.lightning_module.policy.heads["action"].mean.item())
    for agent in (load_agent("file.ckpt", trust=True), PPO.load_from_checkpoint("file.ckpt").agent()):
        assert agent.act([1.0, 0.0, 0.0]) == pytest.approx([expected])


class SetsOptions(RolloutSource):
    def update(self, stats):
        if stats["env_steps"] == 32:
            self.roller.reset_options = {"goal": np.array([1.0, 2.0]), "start": (1, 2)}


def test_reset_options_keep_their_types_across_a_resume():
    given = []

    class Listens(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            given.append(options and (type(options["goal"]), options["goal"].tolist(), options["start"]))
            return self.env.reset(seed=seed)

    data = {"rollout_source": SetsOptions, "wrappers": [Listens], "env_kwargs": {"max_episode_steps": 5}}
    resumed_rows({}, data)
    assert given[-1] and all(own in (None, (np.ndarray, [1, 2], (1, 2))) for own in given)


@pytest.mark.parametrize(("step", "steps_in_all", "is_exact"), [(6, 14, False), (8, 16, True)])
def test_a_checkpoint_from_a_gradient_step_resumes_with_the_next_rollout(step, steps_in_all, is_exact, caplog):
    whole, _ = run({}, {}, saving(every_n_train_steps=2), enable_checkpointing=True)
    resumed, spy = run({}, {}, ckpt_path=f"saved/step={step}.ckpt", max_steps=100)
    assert [len(batches) for batches in spy.batches] == [4, 4] and resumed.global_step == steps_in_all
    assert ("The resume is not exact" in caplog.text) != is_exact
    if is_exact:
        assert_equal(resumed.lightning_module.state_dict(), whole.lightning_module.state_dict())
