"""Score a scripted listener that is told its goal, on the episodes that the `test` command plays. No trained pair can
expect more, since their listener has to wait a step for the speaker."""

from itertools import product

import numpy as np
from mpe2 import simple_speaker_listener_v4
from particles import DIRECTIONS, mean_returns

PUSHES = 0.5 * DIRECTIONS  # what each action adds to the velocity
DAMPING, DT = 0.75, 0.1
DEPTH, HORIZON = 6, 9


class Planner:
    """Tries every sequence of `DEPTH` actions, then coasts, and starts the one that stays nearest to the goal."""

    def __init__(self) -> None:
        self.plans = np.array(list(product(range(len(PUSHES)), repeat=DEPTH)))
        # How far a unit of velocity has carried after n steps. A push first moves the listener one step later.
        self.carried = DT * (1 - DAMPING ** np.arange(HORIZON + 1)) / (1 - DAMPING)
        since = np.arange(HORIZON) - np.arange(DEPTH)[:, None]
        moves = np.einsum("pdx,dh->phx", PUSHES[self.plans], self.carried[since.clip(min=0)])
        self.moves = moves.reshape(len(moves), -1)
        self.squares = (self.moves**2).sum(1)

    def act(self, observations: dict) -> dict:
        seen = observations["listener_0"]
        goal = seen[2:8].reshape(3, 2)[observations["speaker_0"].argmax()]
        drift = self.carried[1:, None] * seen[:2] - goal
        return {"speaker_0": 0, "listener_0": self.plans[(self.squares + 2 * self.moves @ drift.flatten()).argmin(), 0]}


def scripted_score(seed: int, episodes: int) -> float:
    """The mean return, summed over both agents, for the test command's `--seed` and `--episodes`."""
    return sum(mean_returns(simple_speaker_listener_v4.parallel_env(), Planner().act, seed, episodes).values())
