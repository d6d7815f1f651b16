"""Envs whose observations are Sequences, Graphs and OneOfs."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiBinary, OneOf, Sequence, Text, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

from tests import toy_envs, toy_teams

MOST = 4  # items or nodes
THING = Dict(place=Box(1, 9, (2,)), kind=Discrete(3, start=1))
SCENE = Dict(
    goal=Discrete(2),
    things=Sequence(THING),
    roads=Graph(Box(-1, 1, (2,)), Discrete(2)),
    tool=OneOf([Discrete(2), Box(-1, 1, (3,))]),
)
SPACES = {
    "boxes": Sequence(Box(1, 9, (2,))),
    "stacked boxes": Sequence(Box(1, 9, (2,), np.float64), stack=True),
    "numbers": Sequence(Box(1, 9, ())),
    "choices": Sequence(Discrete(3, start=1)),
    "dicts": Sequence(THING),
    "stacked dicts": Sequence(THING, stack=True),
    "tuples": Sequence(Tuple([Box(0, 1, (2,)), MultiBinary(2)])),
    "stacked tuples": Sequence(Tuple([Box(0, 1, (2,)), MultiBinary(2)]), stack=True),
    "grids": Sequence(Box(0, 9, (3, 3, 2))),
    "sets of sets": Sequence(Sequence(Box(0, 1, (2,)))),
    "things of two kinds": Sequence(OneOf([THING, Box(0, 1, (3,))])),
    "graph": Graph(Box(-1, 1, (2,)), Box(0, 1, (5,))),
    "graph without edge features": Graph(Discrete(3), None),
    "one of": OneOf([Discrete(2), THING, Sequence(Discrete(2))]),
    "in a tuple": Tuple([Discrete(2), Sequence(Discrete(2))]),
    "scene": SCENE,
}


def draw(space, rng, count=None):
    """Sample a space, with at most MOST items or nodes."""
    if isinstance(space, Dict):
        return {key: draw(child, rng, count) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(draw(child, rng, count) for child in space)
    if isinstance(space, OneOf):
        return (chosen := rng.integers(len(space.spaces))), draw(space.spaces[chosen], rng, count)
    if isinstance(space, Sequence | Graph):
        size = int(rng.integers(isinstance(space, Graph), MOST + 1)) if count is None else count
        if isinstance(space, Sequence):
            items = tuple(draw(space.feature_space, rng, count) for _ in range(size))
            return stacked(space.feature_space, items) if space.stack else items
        nodes = stacked(space.node_space, [draw(space.node_space, rng) for _ in range(size)])
        if space.edge_space is None or not size:
            return GraphInstance(nodes, None, None)
        edges = stacked(space.edge_space, [draw(space.edge_space, rng) for _ in range(size)])
        return GraphInstance(nodes, edges, rng.integers(size, size=(size, 2)).astype(np.int32))
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def stacked(space, items):
    empty = create_empty_array(space, len(items))
    return concatenate(space, items, empty) if items else empty


class Scenes(toy_envs.Picky):
    def __init__(self, name="scene", count=None):
        super().__init__(observation_space=SPACES[name])
        self.count = count

    def observe(self, space=None):
        return draw(self.seen, self.np_random, self.count)


class Errands(toy_envs.Drifting):
    """Has text, a list, and a number in tiny units."""

    def __init__(self):
        seen = Dict(note=Text(5), things=Sequence(Box(0, 1, (1,))), tiny=Box(0, 1e-9, (1,), np.float64))
        super().__init__(seen, Discrete(2), length=5)

    def observe(self):
        return errand(self.np_random.random(3))


def errand(numbers):
    return {"note": "go", "things": tuple(np.float32(numbers[:2, None])), "tiny": 1e-9 * numbers[2:]}


class Watchers(toy_teams.Crew):
    """Agents that come and go, and each see a scene. The state is a Sequence."""

    state_space = SPACES["boxes"]

    def observation_space(self, agent):
        return SCENE

    def observe(self, i):
        return draw(SCENE, self.rng)

    def state(self):
        return draw(self.state_space, self.rng)
