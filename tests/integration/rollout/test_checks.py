import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete

from lit_ppo.support.errors import TrainingError
from tests import toy_envs
from tests.helpers import train


class Counts(toy_envs.Counter):
    """Its space ends at t = 2."""

    observation_space = MultiDiscrete([3, 9], start=[5, 0])

    def observe(self):
        return np.array([5 + self.t, 0])


@pytest.mark.parametrize(("ending", "which"), [({"length": 9}, "the"), ({"truncate": True}, "the last")])
def test_a_discrete_observation_outside_its_space_stops_the_run(ending, which):
    with pytest.raises(TrainingError, match=rf"env 0 at step 3, {which} observation 'obs' is \[8 0\]"):
        train(env=Counts, env_kwargs=ending)


def test_unless_the_episode_terminates_with_it():
    assert train(env=Counts, rollout_steps=4, total_steps=1).callback_metrics["episode/length"] == 3
