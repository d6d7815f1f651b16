import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.first_ratio import check_training_sees_what_acted
from tests.helpers import TINY, cli, fit
from tests.toy_spaces import MOST

UNBOUNDED = Box(-np.inf, np.inf, (3,))


LEAVES = [
    Discrete(3, start=-1),
    Discrete(1),
    MultiDiscrete([3, 4]),
    MultiDiscrete([[2, 3], [1, 2]], start=[[1, -1], [0, 5]], dtype=np.int8),
    MultiBinary(2),
    MultiBinary([2, 2]),
    Box(-1, 1, ()),
    Box(-1, 1, (2, 3), np.float64),
    Box(0, 1, (2,), np.bool_),
    *(Box(1, 5, (2,), dtype) for dtype in (np.float16, np.int8, np.int64, np.uint16, np.uint32, np.uint64)),
]


def nested(leaves):
    def containers(children):
        entries = st.dictionaries(st.sampled_from(["a", "keys", "x.y"]), children, min_size=1, max_size=2)
        return entries.map(Dict) | st.lists(children, min_size=1, max_size=2).map(Tuple)

    return st.recursive(st.sampled_from(leaves), containers, max_leaves=3)


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    env_kwargs=st.fixed_dictionaries(
        {
            "observation_space": nested([*LEAVES, UNBOUNDED, Box(0, 9, (5, 5, 2), np.uint8), MultiBinary([2, 3, 3])]),
            "action_space": nested(LEAVES),
            "source": st.sampled_from(["info", "observation", "method"]),
            "length": st.integers(1, 25),
        }
    ),
    network=st.fixed_dictionaries(
        {
            "memory": st.sampled_from([None, "gru", "lstm", {"class_path": "attention", "init_args": {"window": 3}}]),
            "memory_layers": st.integers(1, 2),
            "shared": st.booleans(),
            "layer_norm": st.booleans(),
        }
    ),
    chunk_length=st.integers(1, 10),
)
def test_any_spaces_memory_masks_and_chunks_give_legal_actions_and_a_first_ratio_of_1(
    env_kwargs, network, chunk_length
):
    network = network if network["memory"] else network | {"memory_layers": 1}
    torch.manual_seed(0)
    check_training_sees_what_acted(env_kwargs, network, chunk_length=chunk_length)


@pytest.mark.parametrize("env", ["Scenes", "Watchers"])
def test_doctor_and_test_take_sets_and_graphs(capsys, env):
    options = f"{TINY} --data.env tests.toy_spaces.{env} --data.max_items {MOST} --config overlays/attention"
    cli(f"doctor {options} --steps 30")
    fit(f"{options} --run_dir run --trainer.max_epochs 1")
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 2")
    assert "2 greedy episodes" in capsys.readouterr().out
