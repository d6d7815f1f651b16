"""An epoch's work grows no faster than the number of agents."""

import cProfile
import gc
import pstats

import pytest
from pytorch_lightning import Callback

from tests.helpers import train
from tests.toy_teams import Crew


class CountCalls(Callback):
    def on_train_epoch_start(self, trainer, module):
        gc.collect()  # or the finalisers of earlier tests' objects may be counted
        self.profile = cProfile.Profile()
        self.profile.enable()

    def on_train_epoch_end(self, trainer, module):
        self.profile.disable()


def calls(agents, multi_agent):
    sizes = {"num_envs": 1, "rollout_steps": 4, "passes": 1, "num_minibatches": 2}
    options = {"env": Crew, "env_kwargs": {"spans": [(0, 3)] * agents}, "multi_agent": multi_agent}
    train(None, counter := CountCalls(), trainer={"max_epochs": 2}, **options, **sizes)
    return pstats.Stats(counter.profile).total_calls


@pytest.mark.parametrize("multi_agent", [{"method": "happo"}, {"method": "mappo"}, {"teams": "each"}], ids=str)
def test_the_last_ten_agents_of_22_take_as_many_calls_as_the_ten_before(multi_agent):
    few, some, many = (calls(agents, multi_agent) for agents in (2, 12, 22))
    assert many - some < 1.05 * (some - few)
