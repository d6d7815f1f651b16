"""The `shaping` signal."""

import pytest

from lit_ppo import PPO
from tests import toy_envs
from tests.helpers import TINY, refusal, train


class Terms(toy_envs.Counter):
    """Pays 1, 2 and 3, and reports the steps so far, and a slip at the second."""

    def info(self):
        return {"t": self.t} | ({"slip": 1.0} if self.t == 2 else {})


def test_the_weighted_terms_are_trained_on_and_are_not_in_the_logged_return():
    class Targets(PPO):
        def standardize(self, rollouts, stats):
            self.seen = rollouts[""].target
            return super().standardize(rollouts, stats)

    shaping = {"terms": {"t": 10, "slip": -4}, "weight": 0.5}
    model = Targets(signals={"shaping": shaping}, normalize_values=False)
    trainer = train(model, env=Terms, num_envs=1, rollout_steps=3, num_minibatches=1, gamma=0, total_steps=3)

    assert model.seen.flatten().tolist() == pytest.approx([1 + 5, 2 + 10 - 2, 3 + 15])
    assert trainer.callback_metrics["episode/return"] == 6


@pytest.mark.parametrize(
    ("terms", "cause"),
    [("[t]", "must map keys"), ("{}", "must map keys"), ("{t: high}", "weight for t")],
)
def test_bad_terms_are_refused(capsys, terms, cause):
    options = f"{TINY} --data.env {__name__}.Terms --data.total_steps 64"
    assert cause in refusal(capsys, f"{options} --model.signals.shaping '{{terms: {terms}}}'")


@pytest.mark.parametrize("teams", ["auto", "shared"])
def test_several_agents_are_refused_since_each_would_be_paid_for_all(capsys, teams):
    options = f"{TINY} --data.env tests.toy_teams.Crew --data.multi_agent.teams {teams}"
    assert "one agent" in refusal(capsys, f"{options} --model.signals.shaping '{{terms: {{t: 1}}}}'")
