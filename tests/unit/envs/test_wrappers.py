from lit_ppo.envs.wrappers import DelayReward, PayForPosition
from tests import toy_envs


def test_delayed_reward_is_paid_every_n_steps_and_at_the_end():
    env = DelayReward(toy_envs.Counter(length=7, truncate=True), steps=3)
    for steps in (2, 7, 7):  # what an abandoned episode is owed must not carry over
        env.reset()
        assert [env.step(0)[1] for _ in range(steps)] == [0, 0, 1 + 2 + 3, 0, 0, 4 + 5 + 6, 7][:steps]


def test_position_is_paid_for_and_costs_past_the_boundary():
    env = PayForPosition(toy_envs.Counter(), boundary=2)
    env.reset()
    results = [env.step(0) for _ in range(3)]
    assert [(reward, info["cost"]) for _, reward, _, _, info in results] == [(2, 0), (4, 0), (6, 1)]
