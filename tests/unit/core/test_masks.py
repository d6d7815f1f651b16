import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from lit_ppo.envs.spaces.masks import MaskLayout
from lit_ppo.support.errors import BadInput

HYBRID = Dict(force=Box(-1, 1, (1,)), kind=Discrete(2), pair=MultiDiscrete([1, 2]))


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (HYBRID, [True, False, True, True, True]),
        (HYBRID, {"kind": np.array([1, 0], np.int8), "pair": ([1], [1.0, 1.0])}),
        (HYBRID, {"kind": torch.tensor([1, 0]), "force": None}),
        (MultiDiscrete([2, 3]), (np.array([1, 0]), np.array([1, 1, 1]))),
        (Tuple([Discrete(2), Box(0, 1), Discrete(3)]), ([1, 0], None, None)),
    ],
)
def test_flat_and_structured_masks_give_one_row(space, mask):
    assert MaskLayout(space).row(mask).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1], "has 2 entries.*has 5 choices"),
        ([0, 0, 0, -np.inf, 0], "only true or 1"),
        ({"knid": [1, 1]}, "'knid'"),
        (([1], [1, 1], [1, 1]), r"parts of \[1, 2, 2\] entries.*\[2, 1, 2\]"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(mask, message):
    with pytest.raises(BadInput, match=message):
        MaskLayout(HYBRID).row(mask)
