import pytest
import torch

from lit_ppo.features.agents.policy import turns
from lit_ppo.types import Batch
from tests.helpers import step_of


@pytest.mark.parametrize("p", [0.1, 0.6, 0.9])
def test_once_the_first_agent_has_moved_to_p_the_second_prefers_action_0_by_3_minus_5p(p):
    # Each joint action as often as two agents that play 0 with probability 0.7 take it.
    first, second = torch.tensor([[0, 0]] * 49 + [[0, 1], [1, 0]] * 21 + [[1, 1]] * 9).T[:, None]
    advantage, plays_0 = torch.tensor([[0.0, 2], [2, -1]])[first, second], {"first": 0.7, "second": 0.7}

    def rollout(team, action):
        step = step_of(torch.zeros(1, 100, 1))._replace(team=team)
        return Batch(step, None, {"action": action}, None, None, None, advantage, None)

    def log_prob(batch):
        return torch.tensor([plays_0[batch.step.team], 1 - plays_0[batch.step.team]]).log()[batch.action["action"]]

    order = turns(
        {"first": rollout("first", first), "second": rollout("second", second), "critic": rollout("critic", first)},
        log_prob,
        None,
    )
    assert torch.equal(next(order).advantage, advantage)
    plays_0["first"] = p
    weighted = next(order).advantage
    assert weighted[second == 0].mean() - weighted[second == 1].mean() == pytest.approx(3 - 5 * p, abs=1e-5)
