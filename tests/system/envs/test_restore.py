import pytest

from tests.unit.envs.test_restore import assert_same_future


@pytest.mark.parametrize("steps", [0, 5, 230])
def test_a_restored_mujoco_env_has_the_same_future(steps):
    assert_same_future("Hopper-v5", steps)
