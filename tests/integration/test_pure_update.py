"""Whole updates, with loss, gradient, clipping and Adam, trace as one graph that gives the Trainer's own weights."""

import sys
from copy import deepcopy

import pytest
import torch
from pytorch_lightning import Callback
from torch import nn
from torch.func import functional_call, grad
from torch.optim.adam import adam

from lit_ppo import PPO
from lit_ppo.runs.compiling import pure_loss
from lit_ppo.update import clip_factor, total_norm
from tests.helpers import ROOT, train

RATE, UPDATES = 0.01, 3
SMALL = {"hidden_sizes": [8], "memory_size": 8}
REPLAY = {"min_size": 1, "updates": 1, "admit": "all", "batch_size": 8}
CASES = {
    "mlp": {},
    "lstm": {"network": {"memory": "lstm", **SMALL}},
    "scheduled": {
        "entropy_coef": 0.1,
        "huber_delta": 0.5,
        "anneal_clip": True,
        "schedules": {"entropy_coef": {}, "huber_delta": {"end": 1}},
    },
    "own_head": {"network": {"head": "own_head.GaussianMixture"}},
    "own_memory": {"network": {"memory": "own_memory.LRU", **SMALL}},
    "own_body": {"network": {"memory": "gru", "body": "own_body.MixtureOfExperts", "memory_size": 8}},
    "own_critic": {"network": {"value_head": "own_critic.Quantiles"}},
    "own_signal": {"signals": {"curiosity": "own_signal.Curiosity"}},
    "own_estimator": {"estimator": "own_estimator.VTrace"},
    "extra_loss": {"extra_losses": {"smooth": "extra_loss.Smoothness"}},
    "next_observation": {"extra_losses": {"next": "next_observation.NextObservation"}},
    "no_critic": {"network": {"value_head": "none"}},
}


class Loss(nn.Module):
    """Lets `functional_call` reach the model's loss."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        loss, terms, priorities = pure_loss(self.model, batch)
        return loss, (terms, priorities)


def updates(loss, weights, batches, rate):
    """Take a step of Adam on each batch, from new moments."""
    weights = {name: weight.clone() for name, weight in weights.items()}
    first, second = ([torch.zeros_like(weight) for weight in weights.values()] for _ in range(2))
    counts = [torch.zeros(()) for _ in weights]
    settings = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-5, "weight_decay": 0, "amsgrad": False, "maximize": False}
    results = []
    for batch in batches:
        by_name, result = grad(lambda given: functional_call(loss, given, (batch,)), has_aux=True)(weights)  # noqa: B023
        factor = clip_factor(total_norm([*by_name.values()]), loss.model.max_grad_norm)
        gradients = [factor * gradient for gradient in by_name.values()]
        adam([*weights.values()], gradients, first, second, [], counts, foreach=False, lr=rate, **settings)
        results.append(result)
    return weights, results


class Recorder(Callback):
    """Keeps the model from before the first update, and each batch with the terms of its loss."""

    def __init__(self):
        self.batches, self.terms = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if not batch_idx:
            self.before = deepcopy(module)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches.append(batch)
        self.terms.append(dict(module.epoch_log.terms))


def record(settings, **data):
    sys.path.append(str(ROOT / "examples"))
    model, recorder = PPO(RATE, **settings), Recorder()
    sizes = {"num_envs": UPDATES, "rollout_steps": 4, "passes": 1, "num_minibatches": UPDATES}
    train(model, recorder, trainer={"max_epochs": 1}, env="Pendulum-v1", **sizes, **data)
    return model, recorder


def traced(recorder):
    """Return the compiled updates, and the list of the graphs that they have needed."""
    graphs, loss = [], Loss(recorder.before)
    torch.compiler.reset()
    graph = torch.compile(
        updates, fullgraph=True, dynamic=False, backend=lambda found, _: graphs.append(found) or found
    )

    def run():
        weights = {name: weight.detach() for name, weight in loss.named_parameters() if weight.requires_grad}
        with recorder.before.schedules.as_tensors(copied=False):
            return graph(loss, weights, recorder.batches, RATE)

    return run, graphs


@pytest.mark.parametrize("name", CASES)
def test_several_updates_are_one_graph_that_gives_the_trainers_weights(name):
    model, recorder = record(CASES[name])
    run, graphs = traced(recorder)
    weights, results = run()
    assert len(graphs) == 1 and len(results) == UPDATES
    trained = dict(Loss(model).named_parameters())
    torch.testing.assert_close(weights, {key: trained[key] for key in weights}, rtol=0, atol=RATE / 100)
    for (terms, _), expected in zip(results, recorder.terms, strict=True):
        torch.testing.assert_close(terms["loss/total"], expected["loss/total"], rtol=1e-4, atol=1e-4)


def test_self_imitation_is_in_the_graph_too_and_gives_its_priorities_as_a_result():
    model, recorder = record({}, replay=REPLAY, env_kwargs={"max_episode_steps": 3})
    weights, results = traced(recorder)[0]()
    assert [len(priorities) for _, priorities in results] == [0] * UPDATES + [1]
    torch.testing.assert_close(weights, dict(Loss(model).named_parameters()), rtol=0, atol=RATE / 100)


def test_a_scheduled_number_changes_the_result_and_needs_no_new_graph():
    _, recorder = record(CASES["scheduled"])
    run, graphs = traced(recorder)
    (early, _), *_ = run()[1]
    recorder.before.schedules.start_epoch(progress=0.5)
    (late, _), *_ = run()[1]
    assert len(graphs) == 1
    for terms, entropy_coef in ((early, 0.1), (late, 0.05)):
        expected = terms["loss/policy"] + 0.5 * terms["loss/value"] - entropy_coef * terms["loss/entropy"]
        torch.testing.assert_close(terms["loss/total"], expected)
