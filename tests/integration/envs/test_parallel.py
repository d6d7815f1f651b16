import numpy as np
import pytest

from lit_ppo.support.errors import TrainingError
from tests import toy_teams
from tests.helpers import train


def test_what_the_env_shows_of_terminated_agents_is_not_read():
    class Careless(toy_teams.Crew):
        def observe(self, i):
            return super().observe(i) if self.possible_agents[i] in self.agents else None

        def state(self):
            return np.array([1 / len(self.agents)])

    trainer = train(env=Careless, num_envs=1, rollout_steps=8, total_steps=1)
    assert trainer.callback_metrics["episode/return"] == 15 + 2 * 15 + 3 * 6


def test_an_active_agent_with_no_legal_action_is_named_with_its_env_and_step():
    with pytest.raises(
        TrainingError, match=r"Env 0 gave an action mask with no legal choice for 'pilot_1' at step 3\."
    ):
        train(env=toy_teams.Mixed, env_kwargs={"dead_end": [1, 3]})


def test_a_nan_names_the_agent():
    class Broken(toy_teams.Crew):
        def observe(self, i):
            return np.array([i, np.nan if (i, self.t) == (1, 2) else 0], np.float32)

    with pytest.raises(TrainingError, match="NaN in its observation '@agents/crew_1' at step 2"):
        train(env=Broken)
