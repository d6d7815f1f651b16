"""An `ActionHead` turns features into a distribution, and the trainer relies on its samples and log-probs agreeing."""

import numpy as np
import pytest
import torch

from lit_ppo.envs.spaces.layout import Layout, choices_of
from lit_ppo.envs.spaces.masks import MaskLayout
from lit_ppo.networks.distributions import Joint
from tests.contracts.harness import Harness, assert_close, assert_gradients_reach, assert_shape, unchanged

pytestmark = pytest.mark.seams("ActionHead")


class Probe:
    """Calls a head as the policy does. Its weights are moved first, since a new policy is nearly uniform."""

    def __init__(self, candidate):
        harness = Harness(candidate)
        self.head, self.generator, self.width = harness.plugin, harness.generator, harness.policy.feature_size
        name = next(name for name, head in harness.policy.heads.items() if head is self.head)
        whole = harness.policy.spec.action
        self.space = Layout(whole, "action").leaves.get(name, whole)
        self.layout, self.masks = Layout(self.space, "action"), MaskLayout(self.space)
        with torch.no_grad():
            for weight in self.head.parameters():
                weight.add_(0.2 * torch.randn_like(weight))

    def features(self, *shape):
        return torch.randn(*shape, self.width)

    def mask(self, steps):
        """Return None if the space has no choices to mask, and else a random mask that leaves each part a choice."""
        sizes = [size for leaf in self.layout.leaves.values() for size in choices_of(leaf)]
        scores = [torch.rand(steps, size) for size in sizes]
        return torch.cat([own >= own.amax(1, keepdim=True).clamp(max=0.5) for own in scores], 1) if sizes else None

    @torch.no_grad()
    def sample(self, features, mask=None):
        return self.head.sample(self.head(features, mask), self.head.noise((len(features),), self.generator))

    @torch.no_grad()
    def greedy(self, features, mask=None):
        return self.head.greedy(self.head(features, mask))

    def joint(self, features, mask=None):
        return Joint({"action": self.head(features, mask)}, features[..., 0])

    def log_prob(self, features, sample, mask=None):
        return self.joint(features, mask).log_prob({"action": sample})

    def to_env(self, sample):
        """Return the env's actions by path."""
        action = self.head.to_env(sample)
        return action if isinstance(action, dict) else {"action": action}


def test_each_step_has_a_sample_a_log_prob_and_an_entropy(candidate):
    probe = Probe(candidate)
    for steps in (1, 7):
        features = probe.features(steps)
        sample, greedy = probe.sample(features), probe.greedy(features)
        assert_shape(sample, (steps, *getattr(sample, "shape", ())[1:]), "The sample", "[B, ...]")
        assert_shape(greedy, sample.shape, "The greedy action", "like a sample")
        shape = probe.head(features, None).log_prob(sample).shape
        assert shape[:1] == (steps,), f"log_prob must keep the batch dimension of {steps}, but gave {list(shape)}."
        assert_shape(probe.log_prob(features, sample), [steps], "The log-prob", "[B]")
        assert_shape(probe.joint(features).entropy(), [steps], "The entropy", "[B]")


def test_a_chunk_has_the_log_probs_of_its_single_steps(candidate):
    probe = Probe(candidate)
    features, mask = probe.features(15), probe.mask(15)
    sample = probe.sample(features, mask)
    masks = [None] * 15 if mask is None else mask.split(1)
    alone = torch.cat([probe.log_prob(*step) for step in zip(features.split(1), sample.split(1), masks, strict=True)])
    chunks = (None if part is None else part.unflatten(0, (3, 5)) for part in (features, sample, mask))
    problem = (
        "A step's log-prob differs between acting, [B, F], and training, [L, M, F]. Count dimensions from the end."
    )
    assert_close(probe.log_prob(*chunks), alone.view(3, 5), problem)


def test_the_log_prob_is_that_of_the_samples(candidate):
    """If the samples follow the distribution, the gradient of their log-prob has a mean of 0."""
    probe, scores = Probe(candidate), []
    features = probe.features(1).requires_grad_()
    inputs = [features, *(weight for weight in probe.head.parameters() if weight.requires_grad)]
    for _ in range(32):
        repeated = features.repeat(256, 1)
        log_prob = probe.log_prob(repeated, probe.sample(repeated)).mean()
        gradients = torch.autograd.grad(log_prob, inputs, materialize_grads=True)
        scores.append(torch.cat([gradient.flatten() for gradient in gradients]))
    deviation, mean = torch.std_mean(torch.stack(scores), dim=0)
    assert (mean.abs() <= 6 * deviation / len(scores) ** 0.5 + 0.005).all(), (
        "The samples do not follow log_prob, so the policy gradient is biased. Squash or clip in to_env, not in sample."
    )


def test_the_entropy_is_that_of_the_samples(candidate):
    probe = Probe(candidate)
    features = probe.features(1).repeat(4096, 1)
    error = probe.joint(features).entropy() + probe.log_prob(features, probe.sample(features))
    assert error.mean().abs() <= 6 * error.std() / 64 + 0.005, (
        f"The entropy differs by {error.mean():.3g} from the samples' mean negative log-prob."
    )


def test_actions_are_in_the_envs_space(candidate):
    probe = Probe(candidate)
    features = 5 * probe.features(32)
    for sample in (probe.sample(features), probe.greedy(features)):
        actions = probe.to_env(sample)
        for name, leaf in probe.layout.leaves.items():
            assert name in actions, f"to_env must give a dict with the paths {list(probe.layout.leaves)}."
            assert_shape(actions[name], (32, *leaf.shape), f"to_env's {name!r}", "[B, *space.shape]")
            for action in actions[name].numpy():
                assert leaf.contains(np.asarray(action, leaf.dtype)), f"to_env gave {action}, which is outside {leaf}."


def test_masks_are_respected(candidate):
    """A space with no choices gets no mask, and then only the gradient is checked."""
    probe = Probe(candidate)
    features, mask = probe.features(256), probe.mask(256)
    for sample in (probe.greedy(features, mask), probe.sample(features, mask)):
        actions = probe.to_env(sample)
        for name, place in probe.masks.slices.items():
            leaf = probe.layout.leaves[name]
            indices = (actions[name].long() - torch.tensor(leaf.start)).reshape(256, -1).unbind(1)
            for index, legal in zip(indices, mask[:, place].split(choices_of(leaf), 1), strict=True):
                assert legal.gather(1, index[:, None]).all(), f"The head chose an illegal action for {name!r}."
    loss = probe.log_prob(features, sample, mask) + probe.joint(features, mask).entropy()
    assert loss.isfinite().all(), "A log-prob or an entropy is NaN or inf. Mask with a finite logit, such as -1e9."
    assert_gradients_reach(probe.head, loss.sum(), "the log-prob")


def test_gradients_reach_the_features(candidate):
    probe = Probe(candidate)
    features = probe.features(16).requires_grad_()
    probe.log_prob(features, probe.sample(features)).sum().backward()
    assert features.grad is not None and features.grad.any(), "No gradient reaches the features, so no layer learns."


def test_the_noise_comes_from_the_generator_and_the_greedy_action_has_none(candidate):
    probe = Probe(candidate)
    noise, again = (probe.head.noise((5, 3), torch.Generator().manual_seed(1)) for _ in range(2))
    assert_shape(noise, (5, 3, *noise.shape[2:]), "The noise", "[*shape, ...]")
    assert_close(noise, again, "noise() must draw from the generator that it is given.", tolerance=0)
    features = probe.features(64)
    assert_close(probe.greedy(features), probe.greedy(features), "greedy() must not be random.", tolerance=0)


def test_the_inputs_are_not_changed(candidate):
    probe = Probe(candidate)
    features, mask = 5 * probe.features(32), probe.mask(32)
    with unchanged("forward", features=features, mask=mask):
        sample = probe.sample(features, mask)
    with unchanged("to_env or log_prob", sample=sample):
        probe.to_env(sample)
        probe.log_prob(features, sample, mask)
