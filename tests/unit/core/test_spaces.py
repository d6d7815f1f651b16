import io

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import data_equivalence

from lit_ppo.envs.spaces.layout import Layout, Spec

NESTED = Dict(
    arm=Dict(angle=Box(0, 1, (2,), np.float64)), pair=Tuple([Discrete(3, start=-1), Box(0, 9, (2, 2), np.uint8)])
)


def test_nested_values_flatten_by_path_and_come_back():
    layout, value = Layout(NESTED, "obs"), NESTED.sample()
    flat = layout.flatten(value)
    assert {name: part.dtype for name, part in flat.items()} == {"arm/angle": "f8", "pair/0": "i8", "pair/1": "u1"}
    assert data_equivalence(layout.unflatten(flat), value, exact=True)


def test_a_spec_survives_a_safe_load():
    boxes = [Box(-np.inf, np.array([1, np.inf], np.float32)), Box(0, 1, (2,), np.bool_), Box(0, 9, (), np.uint16)]
    bits = [MultiBinary(2), MultiBinary(np.array([2, 3])), MultiDiscrete([[2, 3]], np.int8, start=[[1, 0]])]
    spec, buffer = Spec(NESTED, Tuple([*boxes, *bits])), io.BytesIO()
    torch.save(spec.to_dict(), buffer)
    assert Spec.from_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)) == spec
