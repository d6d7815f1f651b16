"""`model.network.body` and `model.network.value_head`, through every command and beside the other features."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from pytorch_lightning import Callback
from torch import nn

from lit_ppo import PPO, BadInput, OutputLayer, load_agent
from tests import toy_envs, toy_teams
from tests.forks import on_ranks
from tests.helpers import ROOT, TINY, Spy, assert_same_run, checkpoint, cli, fit, refusal, rows, train

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "num_minibatches": 1, "total_steps": 32}
SHORT = f"{TINY} --data.total_steps 128"
LAST = "run/checkpoints/last.ckpt"
REPLAY = "--data.replay '{capacity: 50, min_size: 1, batch_size: 16, updates: 2, admit: all}'"
BUILT_IN = "--model.network.body residual --model.network.value_head categorical"
NO_CRITIC = "--model.network.value_head none"
EXAMPLES = "--config own_critic.yaml --config own_body.yaml --data.wrappers [] --model.network.memory_size 4"
NETWORKS = {
    "built_in": {"body": "residual", "value_head": "categorical"},
    "examples": {"body": "own_body.MixtureOfExperts", "value_head": "own_critic.Quantiles", "memory": "gru"},
    "none": {"value_head": "none"},
}


@pytest.fixture(autouse=True)
def examples(isolated):
    for path in (*ROOT.glob("examples/own_body.*"), *ROOT.glob("examples/own_critic.*")):
        shutil.copy(path, ".")
    sys.path.insert(0, str(Path.cwd()))


def resume_exactly(options, run=fit):
    run(f"{options} --run_dir whole")
    run(f"{options} --run_dir run --trainer.max_epochs 1")
    run(f"--ckpt_path {LAST} --trainer.max_epochs -1")
    assert len(rows("run")) > 1
    assert_same_run("whole", "run")


@pytest.mark.parametrize("network", [BUILT_IN, NO_CRITIC, EXAMPLES])
def test_a_run_resumes_exactly_and_acts_alike_when_tested_exported_and_loaded(network):
    resume_exactly(f"{network} {SHORT} --data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 11")
    for command in ("test", "export --output policy.onnx", "export --format hub --episodes 1 --output hub"):
        cli(f"{command} --ckpt_path {LAST}", trusts_the_tests=False)
    if is_own := network == EXAMPLES:
        with pytest.raises(BadInput, match=r"model\.network\.(body|value_head).*trust"):
            load_agent("hub")
    agents = [load_agent(path, trust=is_own) for path in (LAST, "hub")]
    session = onnxruntime.InferenceSession("policy.onnx")
    memory = {"memory": np.zeros((1, 1, 4), np.float32)} if is_own else {}
    for obs in np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32):
        (action,), *after = session.run(None, {"obs": obs[None], **memory})
        memory = dict(zip(memory, after, strict=True))
        np.testing.assert_allclose([agent.act(obs) for agent in agents], [action, action], rtol=1e-3, atol=1e-7)
    if network == NO_CRITIC:
        assert not {"loss/value", "ppo/explained_variance"} & rows("run")[-1].keys()
        with pytest.raises(BadInput, match=r"model\.network\.value_head"):
            agents[0].value(obs)
    else:
        assert agents[0].value(obs) == agents[1].value(obs) != 0


@pytest.mark.parametrize(
    ("key", "path"), [("body", "MixtureOfExperts"), ("critic.body", "MixtureOfExperts"), ("value_head", "Quantiles")]
)
def test_a_plain_class_path_needs_trust(key, path):
    fit(f"{SHORT} --run_dir run --model.network.{key} own_{'critic' if key == 'value_head' else 'body'}.{path}")
    with pytest.raises(BadInput, match=f"model.network.{key}.*trust"):
        load_agent(LAST)


@pytest.mark.parametrize("network", [f"{EXAMPLES} {REPLAY} --model.signals.rnd rnd", NO_CRITIC])
def test_two_ranks_resume_exactly(network):
    resume_exactly(f"{network} {SHORT} --config overlays/ddp", lambda options: on_ranks(2, fit, options))


@pytest.mark.parametrize("network", [BUILT_IN, EXAMPLES])
def test_signals_with_value_heads_and_self_imitation_train_beside_them(network):
    signals = "--model.signals.rnd rnd --model.lagrangian.cost_limit 100"
    fit(f"{network} {SHORT} {REPLAY} {signals} --data.env tests.toy_envs.Costly --run_dir run")
    assert all(rows("run")[-1][name] > 0 for name in ("loss/rnd_value", "loss/cost_value", "sil/value_loss"))


@pytest.mark.parametrize(("name", "method"), [("built_in", "happo"), ("examples", "mappo"), ("none", "mappo")])
def test_every_weight_of_every_team_is_trained(name, method):
    class Remember(Callback):
        def on_train_start(self, trainer, model):
            self.weights = {name: weight.clone() for name, weight in model.named_parameters()}

    model = PPO(network=NETWORKS[name], entropy_coef=0.1)
    train(model, start := Remember(), env=toy_teams.Mixed, multi_agent={"method": method}, **SMALL)
    assert [name for name, weight in model.named_parameters() if weight.equal(start.weights[name])] == []


@pytest.mark.parametrize("name", NETWORKS)
def test_acting_and_the_value_loss_are_each_one_graph(name):
    train(model := PPO(network=NETWORKS[name]), spy := Spy(), **SMALL)
    batch = spy.batches[-1][0]

    def value_loss(batch):
        return model.value_loss(batch, model.policy(batch.step, batch.memory))

    step = batch.step._replace(obs={"obs": batch.step.obs["obs"][0]}, first=batch.step.first[0])
    for function, arguments in ((value_loss, [batch]), (model.policy.act, [step, batch.memory])):
        traced = torch.compile(function, fullgraph=True, backend="eager")
        torch.testing.assert_close(traced(*arguments), function(*arguments))


def test_ppo_trains_the_heads_own_loss():
    train(model := PPO(learning_rate=0.0, network=NETWORKS["examples"]), spy := Spy(), **SMALL | {"total_steps": 16})
    ((batch,),) = spy.batches
    gaps = batch.target[..., None] - model.policy(batch.step, batch.memory).prediction
    levels = torch.linspace(1 / 32, 31 / 32, 16)
    pinball = (gaps.abs() * torch.where(gaps > 0, levels, 1 - levels)).mean()
    assert spy.rows[0]["loss/value"] == pytest.approx(pinball.item(), rel=1e-5)


@pytest.mark.parametrize("head", ["categorical", "own_critic.Quantiles"])
def test_a_head_learns_the_values_of_a_known_task(head):
    """Three steps pay 1 each, so with gamma 0.5 the values are 1.75, 1.5 and 1."""
    model = PPO(learning_rate=0.01, network={"value_head": head, "hidden_sizes": [16]})
    task = {"env": toy_envs.PaysByTable, "env_kwargs": {"table": [1, 1]}, "gamma": 0.5}
    train(model, spy := Spy(), **task, num_envs=2, rollout_steps=24, passes=10, num_minibatches=2, total_steps=1200)
    obs = spy.batches[-1][0].step.obs["obs"].flatten(0, 1).unique(dim=0)
    assert [model.agent().value(each.numpy()) for each in obs] == pytest.approx([1.75, 1.5, 1], abs=0.05)


def test_without_a_critic_the_advantages_are_the_lambda_discounted_returns_in_every_epoch():
    task = {"env": toy_envs.Counter, "env_kwargs": {"length": 4}, "gamma": 0.5, "gae_lambda": 0.5}
    train(PPO(network=NETWORKS["none"]), spy := Spy(), **task, **SMALL, normalize_advantages=False)
    for (batch,) in spy.batches:
        assert batch.advantage.unique().tolist() == [1.75, 3, 4]  # of the rewards 1, 2, 3 and 4


def test_a_plain_module_may_take_the_value_heads_place_in_build():
    class OwnCritic(PPO):
        def build(self, spec):
            super().build(spec)
            if not isinstance(self.policy.value_head, nn.Sequential):
                self.policy.value_head = nn.Sequential(nn.Linear(128, 3), nn.Tanh(), OutputLayer(3, 1, 1.0))

    train(model := OwnCritic(value_clip=0.2), **SMALL).save_checkpoint("a.ckpt")
    assert OwnCritic.load_from_checkpoint("a.ckpt").agent().value([0, 1, 0, 1]) == model.agent().value([0, 1, 0, 1])


@pytest.mark.parametrize("change", ["body residual", "value_head categorical", "value_head none"])
def test_other_weights_than_the_checkpoints_are_refused(change, capsys):
    fit(f"{SHORT} --run_dir run --trainer.max_epochs 1")
    for start in (f"--ckpt_path {LAST}", f"{SHORT} --init_from {LAST} --run_dir new"):
        assert f"model.network.{change.split()[0]}" in refusal(capsys, f"{start} --model.network.{change}")
    assert checkpoint("run")["policy"]["network"]["body"] == "mlp"


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        (f"{BUILT_IN} --model.value_clip 0.2", ["model.value_clip", "value_head"]),
        (f"{EXAMPLES} --model.huber_delta 1", ["model.huber_delta", "value_head"]),
        (f"{BUILT_IN} --model.network.activation elu", ["model.network.activation", "body"]),
        ("--model.network.critic '{body: residual, activation: elu}'", ["model.network.critic", "activation"]),
        (f"{NO_CRITIC} --model.value_coef 1", ["model.value_coef", "value_head"]),
        (f"{NO_CRITIC} --model.schedules.value_coef '{{end: 0}}'", ["model.schedules.value_coef", "value_head"]),
        (f"{NO_CRITIC} {REPLAY}", ["data.replay", "value_head"]),
        (f"{NO_CRITIC} --model.signals.rnd rnd", ["rnd", "model.signals", "value_head"]),
        (f"{NO_CRITIC} --model.lagrangian.cost_limit 1", ["model.lagrangian", "value_head"]),
        (f"{NO_CRITIC} --model.network.shared true", ["model.network.shared", "value_head"]),
        (f"{NO_CRITIC} --model.network.critic.memory gru", ["model.network.critic", "value_head"]),
        (f"{NO_CRITIC} --data.env tests.toy_teams.Crew --data.multi_agent.method happo", ["happo", "value_head"]),
    ],
)
def test_a_combination_that_cannot_act_is_refused(options, keys, capsys):
    message = refusal(capsys, f"{options} {SHORT}")
    assert all(key in message for key in keys)


def test_a_presets_relu_and_layer_norm_suit_the_residual_body():
    fit(f"{SHORT} {BUILT_IN} --model.network.activation relu --model.network.layer_norm true --trainer.max_epochs 1")
