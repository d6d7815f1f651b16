"""Random streams. Each is a function of the run's seed, a purpose and counters, so none has a state to save."""

import random
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    """The purposes of random streams. Only append, since the numbers decide what a seed means."""

    GLOBAL = 0
    ENVS = 1
    ACTIONS = 2
    SHUFFLE = 3
    EVALUATION = 4
    REPLAY = 5
    TURNS = 6
    TEST = 7
    OPPONENT = 8
    SEARCH = 9


def derive_seed(seed: int, stream: Stream, *counters: int) -> int:
    """Return a seed below 2**30, which leaves room to add an env's index for envs that take only 31 bits."""
    return int(np.random.SeedSequence(seed, spawn_key=(stream, *counters)).generate_state(1)[0]) >> 2


def test_seeds(seed: int, episodes: int) -> range:
    """Return seeds above any from `derive_seed`, so that no run has used them, and still below 2**31."""
    first = 3 * 2**29 + (derive_seed(seed, Stream.TEST) >> 2)
    return range(first, first + episodes)


def generator(seed: int, stream: Stream, *counters: int) -> torch.Generator:
    """Return a CPU generator, so that a seed gives the same draws on every device."""
    return torch.Generator().manual_seed(derive_seed(seed, stream, *counters))


def seed_globals(seed: int, *counters: int) -> None:
    """Seed Python's, NumPy's and torch's own generators, which users' envs and layers may draw from."""
    value = derive_seed(seed, Stream.GLOBAL, *counters)
    random.seed(value)
    np.random.seed(value + 1)  # all three are Mersenne Twisters, so equal seeds could give equal draws
    # `torch.manual_seed` would spend a millisecond on kinds of device that are not there.
    seed_torch = torch.manual_seed if torch.accelerator.is_available() else torch.default_generator.manual_seed
    seed_torch(value + 2)
