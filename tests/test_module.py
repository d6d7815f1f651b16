import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, flatten
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.nn.utils import parameters_to_vector

from lit_ppo import PPO, RolloutDataModule
from lit_ppo.agent import Agent
from lit_ppo.core.types import Batch
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.core.spaces import Spec
from tests import toy_envs
from tests.helpers import Spy, assert_equal, make_trainer, step_of, train

PROBE = {"num_envs": 4, "rollout_steps": 25, "passes": 4, "num_minibatches": 2, "total_steps": 5000, "gamma": 0.9}
SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 3, "num_minibatches": 2, "total_steps": 128}


def probe(env, model=None, **data):
    model = PPO(learning_rate=0.01, **(model or {}))
    train(model, env=env, **PROBE | data)
    return Agent(model.policy)


@pytest.mark.parametrize("env", [toy_envs.Sign, toy_envs.Aim])
def test_the_loss_is_equation_9_over_the_active_steps(env):
    model = PPO(entropy_coef=0.3, value_coef=0.7, clip_range=0.1)
    model.build(Spec(env.observation_space, env.action_space))
    step = step_of(torch.randn(1, 6, 1))
    joint, value, _ = model.policy(step, None)
    part = joint.parts["action"]
    if env is toy_envs.Sign:
        reference = torch.distributions.Categorical(logits=part.logits)
    else:
        reference = torch.distributions.Independent(torch.distributions.Normal(part.mean, part.log_std.exp()), 1)
    action, ratio = reference.sample(), torch.tensor([[0.5, 0.95, 1.05, 1.5, 1.5, 9.0]])
    advantage, target = torch.tensor([[1.0, -1, 2, 3, -3, 99]]), torch.randn(1, 6)
    old_log_prob, share = reference.log_prob(action) - ratio.log(), torch.tensor([[0.2] * 5 + [0]])

    loss = model.ppo_loss(Batch(step, None, {"action": action}, old_log_prob, value, target, advantage, share))

    surrogate = (0.5 - 0.95 + 2 * 1.05 + 3 * 1.1 - 3 * 1.5) / 5
    expected = -surrogate + 0.7 * ((value - target)[0, :5] ** 2).mean() - 0.3 * reference.entropy()[0, :5].mean()
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize("normalize_values", [False, True])
def test_a_time_limit_is_not_the_end_of_the_world(normalize_values):
    options = {"normalize_values": normalize_values}
    cut = probe(toy_envs.Constant, options, env_kwargs={"truncate": True})
    assert cut.value([1.0]) == pytest.approx(1 / (1 - 0.9), abs=0.3)
    ended = probe(toy_envs.Constant, options, env_kwargs={"truncate": False})
    assert 2 < ended.value([1.0]) < 4.1  # 4.1 is the return from the first of the five steps


@pytest.mark.parametrize(
    ("model", "data"), [({"normalize_values": False}, {}), ({}, {}), ({"huber_delta": 1}, {"normalize_rewards": True})]
)
def test_values_are_discounted_and_in_raw_reward_units(model, data):
    agent = probe(toy_envs.PaysAtTheEnd, model, gamma=0.5, **data)
    assert [agent.value([t]) for t in range(3)] == pytest.approx([0.25, 0.5, 1], abs=0.03)


@pytest.mark.parametrize("shared", [False, True])
def test_a_discrete_policy_is_learnt(shared):
    agent = probe(toy_envs.Sign, {"network": {"shared": shared}}, total_steps=1500)
    assert [agent.act([-1.0]), agent.act([1.0])] == [0, 1]
    assert agent.value([1.0]) == pytest.approx(1, abs=0.1)


def test_a_continuous_policy_is_learnt():
    agent = probe(toy_envs.Aim)
    assert [agent.act([x])[0] for x in (-1.0, 1.0)] == pytest.approx([130, 170], abs=4)


@pytest.mark.parametrize(
    ("space", "memory", "best"),
    [
        (Box(-1, 1, (2, 3)), "lstm", [[1, -1, 1], [1, -1, -1]]),
        (Dict(kind=Discrete(3), force=Box(-1, 1, (2,))), None, {"kind": 2, "force": [1, -1]}),
    ],
)
def test_every_part_of_a_shaped_or_nested_action_is_learnt(space, memory, best):
    class Agreeing(toy_envs.Constant):
        """Pays the action's dot product with the best one."""

        action_space = space

        def reward(self, action):
            return float(flatten(space, action) @ flatten(space, best))

    network = {"memory": memory, "memory_size": 4, "hidden_sizes": [8]}
    agent = probe(Agreeing, {"network": network}, num_envs=8, rollout_steps=16, passes=2, total_steps=640, gamma=0)
    assert np.sign(flatten(space, agent.act([1.0]))).tolist() == flatten(space, best).tolist()


def test_the_entropy_bonus_keeps_the_policy_random():
    entropy = {}
    for coef in (0, 10):
        trainer = train(PPO(learning_rate=0.01, entropy_coef=coef), env=toy_envs.Sign, **PROBE | {"total_steps": 1500})
        entropy[coef] = trainer.callback_metrics["loss/entropy"].item()
    assert entropy[0] < 0.3 and entropy[10] > 0.95 * math.log(2)


@pytest.mark.parametrize(("anneal", "shares"), [(True, [1, 0.75, 0.5, 0.25]), (False, [1] * 4)])
def test_schedules_follow_env_steps_even_when_the_kl_stop_cuts_epochs_short(anneal, shares):
    seen = []

    class Watch(Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.extend([trainer.optimizers[0].param_groups[0]["lr"] / 0.01, module.current_clip_range / 0.2])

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


@pytest.mark.parametrize(
    ("options", "message"),
    [({"gradient_clip_val": 1}, "model.max_grad_norm"), ({"precision": "64-true"}, "bf16-mixed")],
)
def test_trainer_options_that_would_mislead_are_refused(options, message):
    with pytest.raises(BadInput, match=message):
        make_trainer(**options).fit(PPO(), datamodule=RolloutDataModule(**SMALL))
