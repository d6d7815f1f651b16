import pytest
from pytorch_lightning import seed_everything

from lit_ppo import PPO
from tests import toy_envs
from tests.helpers import train


def test_it_finds_the_constrained_optimum():
    """Of 8 offers, 3 may be taken: the two 4s and one of the two 3s, on average."""
    seed_everything(0)
    data = {"num_envs": 32, "rollout_steps": 16, "passes": 4, "num_minibatches": 2, "total_steps": 40_000}
    metrics = train(PPO(lagrangian={"cost_limit": 3}), env=toy_envs.Offers, **data).callback_metrics
    assert metrics["episode/cost"].item() == pytest.approx(3, rel=0.1)
    assert metrics["episode/return"].item() == pytest.approx(11, rel=0.15)
