import io

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence

from lit_ppo.errors import BadInput
from lit_ppo.spaces import Layout, Spec

NESTED = Dict(
    arm=Dict(angle=Box(0, 1, (2,), np.float64)), pair=Tuple([Discrete(3, start=-1), Box(0, 9, (2, 2), np.uint8)])
)


def test_nested_values_flatten_by_path_and_come_back():
    layout, value = Layout(NESTED, "obs"), NESTED.sample()
    flat = layout.flatten(value)
    assert {name: part.dtype for name, part in flat.items()} == {"arm/angle": "f8", "pair/0": "i8", "pair/1": "u1"}
    assert data_equivalence(layout.unflatten(flat), value, exact=True)


def test_a_spec_survives_a_safe_load():
    spec, buffer = Spec(NESTED, Box(-np.inf, np.array([1, np.inf], np.float32))), io.BytesIO()
    torch.save(spec.to_plain(), buffer)
    assert Spec.from_plain(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)) == spec


def test_a_space_that_is_not_an_array_is_refused_by_name():
    with pytest.raises(BadInput, match="Text at 'mission'"):
        Layout(Dict(mission=Text(5)), "obs")
