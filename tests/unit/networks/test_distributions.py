import pytest
import torch
from torch import distributions as reference

from lit_ppo.networks.distributions import Categorical, Gaussian, Joint


@pytest.mark.parametrize("rows", [5, 500])
def test_log_probs_and_entropies_equal_torchs_and_add_up_over_parts(rows):
    logits, mean, log_std = torch.randn(2, rows, 3), torch.randn(2, rows, 4), torch.randn(4)
    kind, force = reference.Categorical(logits=logits), reference.Independent(reference.Normal(mean, log_std.exp()), 1)
    joint = Joint({"kind": Categorical(logits), "force": Gaussian(mean, log_std)}, like=mean[..., 0])
    action = {"kind": kind.sample(), "force": force.sample()}
    torch.testing.assert_close(joint.log_prob(action), kind.log_prob(action["kind"]) + force.log_prob(action["force"]))
    torch.testing.assert_close(joint.entropy(), kind.entropy() + force.entropy())
    torch.testing.assert_close([part.mode for part in joint.parts.values()], [kind.mode, mean])


@pytest.mark.parametrize("steps", [(), (5,), (4, 5), (3, 3)])
def test_a_gaussian_whose_deviation_depends_on_the_state_equals_torchs(steps):
    mean, log_std, other_mean, action = torch.randn(4, *steps, 3, requires_grad=True)
    ours = Joint({"force": Gaussian(mean, log_std)}, like=mean[..., 0])
    other = Joint({"force": Gaussian(other_mean, log_std / 2)}, like=mean[..., 0])
    normal, other_normal = reference.Normal(mean, log_std.exp()), reference.Normal(other_mean, (log_std / 2).exp())

    found = [ours.log_prob({"force": action}), ours.entropy(), ours.kl(other)]

    by_number = [normal.log_prob(action), normal.entropy(), reference.kl_divergence(normal, other_normal)]
    expected = [term.sum(-1) for term in by_number]
    torch.testing.assert_close(found, expected)
    slope, exact_slope = (torch.autograd.grad(sum(terms).sum(), log_std)[0] for terms in (found, expected))
    is_too_wide = log_std.exp() > 2  # there the entropy's slope, which is 1, is left out
    torch.testing.assert_close(slope, exact_slope - is_too_wide.float())
