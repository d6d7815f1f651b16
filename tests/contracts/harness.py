"""A small training set-up round one plug-in, and the assertions that the suites share."""

from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from itertools import islice

import torch
from pytorch_lightning import seed_everything

import lit_ppo
from lit_ppo import PPO, NetworkConfig, RolloutDataModule, minibatches
from lit_ppo.runs.assemble import assemble
from lit_ppo.support.trees import map_tensors, tensors_in
from tests.contracts.candidates import Walk
from tests.helpers import make_trainer

STEPS, ENVS, CHUNK = 12, 3, 4
LONGEST_WAIT = 64  # epochs, for a batch source's first batch
SMALL = {
    "model.entropy_coef": 0.01,
    "model.network.hidden_sizes": [8],
    "data.env": Walk,
    "data.num_envs": ENVS,
    "data.rollout_steps": STEPS,
    "data.chunk_length": CHUNK,
    "data.passes": 2,
    "data.num_minibatches": 2,
}
idle_trainer = cache(make_trainer)  # it only says which device and how many ranks there are, and is slow to make


def make(candidate, epochs, seed=0):
    """Return a new model and datamodule that use the candidate."""
    config, sizes = {}, {"model.network.memory_size": 16} if candidate.seam == "Memory" else {}
    if candidate.seam == "Body":  # one that takes no sizes would refuse them
        sizes = {"model.network.hidden_sizes": NetworkConfig().hidden_sizes}
    for key, value in (SMALL | sizes | {"data.total_steps": epochs * STEPS * ENVS} | candidate.settings).items():
        *sections, name = key.split(".")
        node = config
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = deepcopy(value)
    seed_everything(seed, verbose=False)
    return PPO(**config["model"]), RolloutDataModule(**config["data"])


def find(candidate, model, data):
    """Return the instance that the candidate became. Of an optimiser there is none."""
    if candidate.seam == "LossTerm":
        return model.extra_losses.by_name["own"]
    if candidate.seam == "RolloutSource":
        return data.collector.source
    if candidate.seam == "Schedule":
        return model.schedules.entries["entropy_coef"].schedule
    if candidate.seam != "Optimizer":
        cls = candidate.cls or getattr(lit_ppo, candidate.seam)
        return next(own for own in (*model.modules(), *data.collector.plugins.values()) if isinstance(own, cls))
    return None


class Harness:
    """Builds everything as a fit does, and then leaves each step of the iteration to the test."""

    def __init__(self, candidate, seed=0):
        self.model, self.data = model, data = make(candidate, LONGEST_WAIT, seed)
        data.use_assembly(assemble(model, data, idle_trainer()))
        data.start()
        self.policy, self.plugin = model.policy, find(candidate, model, data)
        self.generator = torch.Generator().manual_seed(seed)

    def segment(self, steps=STEPS):
        """Return a segment that no plug-in has seen."""
        roller = self.data.collector.roller
        roller.policy = self.model.make_actor(self.generator)
        return roller.roll(steps)

    def rollout(self):
        """Run an iteration up to its first pass, and return the [T, B] rollout."""
        model, collector = self.model, self.data.collector
        segments, stats = collector.collect(model.make_actor)
        return model.standardize(collector.source.select(model.estimate_advantages(segments, stats)), stats)[""]

    def minibatch(self):
        return next(minibatches(self.rollout(), 1, CHUNK, self.generator))

    def batches(self, rollout):
        """Return a batch source's batches, up to the first that is too many."""
        return islice(self.plugin.batches(rollout, self.generator), self.plugin.max_batches + 1)


@cache
def first_epoch_with_batches(candidate):
    harness = Harness(candidate)
    for epoch in range(1, LONGEST_WAIT + 1):
        if list(harness.batches(harness.rollout())):
            return epoch
    raise AssertionError(f"batches() yielded nothing in {LONGEST_WAIT} epochs of {STEPS * ENVS} steps.")


def assert_shape(tensor, shape, what, letters):
    assert isinstance(tensor, torch.Tensor), f"{what} must be a tensor, not {type(tensor).__name__}."
    assert list(tensor.shape) == list(shape), f"{what} must be {letters} = {list(shape)}, not {list(tensor.shape)}."
    assert tensor.isfinite().all(), f"{what} holds NaN or inf."


def assert_close(a, b, problem, tolerance=1e-4):
    """Compare the tensors of two trees."""
    a, b = tensors_in(a), tensors_in(b)
    torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, msg=lambda details: f"{problem}\n\n{details}")


def assert_gradients_reach(module, loss, what):
    weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    assert loss.requires_grad, f"{what} has no gradient. Is something detached, or computed under no_grad?"
    gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True) if weights else ()
    for name, gradient in zip(weights, gradients, strict=True):
        assert gradient is not None, f"No gradient reaches {name} from {what}. Freeze it if it is not to be trained."
        assert gradient.isfinite().all(), f"The gradient of {name} holds NaN or inf."


@contextmanager
def unchanged(method, **inputs):
    """Fail if the block writes into a tensor of `inputs`."""
    before = map_tensors(lambda tensor: tensor.detach().clone(), inputs)
    yield
    for name, tree in inputs.items():
        problem = f"{method} changed its input {name!r} in place, and the trainer uses that again. Work on a copy."
        assert_close(tree, before[name], problem, tolerance=0)
