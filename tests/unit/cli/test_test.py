from lit_ppo.support.seeding import Stream, derive_seed
from lit_ppo.support.seeding import test_seeds as fresh_seeds


def test_its_seeds_are_above_any_that_a_run_uses():
    assert all(2**30 + 10**8 < fresh_seeds(seed, 10**6)[0] < 2**31 - 10**6 for seed in range(200))
    assert max(derive_seed(seed, Stream.ENVS) for seed in range(200)) < 2**30
