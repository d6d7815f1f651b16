import pytest
import torch
from torch import distributions as reference

from lit_ppo.networks.distributions import Categorical, Gaussian, Joint


@pytest.mark.parametrize("rows", [5, 500])
def test_log_probs_and_entropies_equal_torchs_and_add_up_over_parts(rows):
    logits, mean, log_std = torch.randn(2, rows, 3), torch.randn(2, rows, 4), torch.randn(4)
    kind, force = reference.Categorical(logits=logits), reference.Independent(reference.Normal(mean, log_std.exp()), 1)
    joint = Joint({"kind": Categorical(logits), "force": Gaussian(mean, log_std)})
    action = {"kind": kind.sample(), "force": force.sample()}
    torch.testing.assert_close(joint.log_prob(action), kind.log_prob(action["kind"]) + force.log_prob(action["force"]))
    torch.testing.assert_close(joint.entropy(), kind.entropy() + force.entropy())
    torch.testing.assert_close(joint.sample(None), {"kind": kind.mode, "force": mean})
