import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from lit_ppo import Roller
from lit_ppo.algorithms.returns import GAE
from lit_ppo.algorithms.targets import TargetConfig, Targets
from tests import toy_envs
from tests.helpers import make_policy


def scaled(mode, *lengths, **env):
    roller = Roller(toy_envs.vector(mode, 1, **env), lambda step, memory: ([0], None, None))
    targets = Targets(make_policy(toy_envs.Counter), TargetConfig(gamma=0.5, normalize_rewards=True), GAE(), signals={})
    return [targets.rewards(segment, {}).flatten().tolist() for segment in map(roller.roll, lengths)]


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_rewards_are_divided_by_the_deviation_of_the_return_so_far(mode):
    filler = mode is AutoresetMode.NEXT_STEP
    first, second = scaled(mode, 2, 2 + filler)
    returns = [1, 2.5, 4.25, 1]
    assert first == pytest.approx(np.array([1, 2]) / np.std(returns[:2]))
    assert second == pytest.approx(np.array([3, 0, 1] if filler else [3, 1]) / np.std(returns))


def test_scaled_rewards_are_clipped_to_10():
    class Rich(toy_envs.Counter):
        def reward(self, action):
            return 0.0 if self.total else 1.0

    assert scaled(AutoresetMode.SAME_STEP, 400, env=Rich, length=1)[0][0] == 10


def test_returns_that_never_vary_are_in_units_of_the_reward():
    assert scaled(AutoresetMode.SAME_STEP, 3, env=toy_envs.Constant, length=1, pays=3.0) == [[1, 1, 1]]
