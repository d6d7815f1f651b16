import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, Graph, OneOf, Sequence, Space, Text

from lit_ppo.support.errors import BadInput
from tests import toy_envs
from tests.helpers import train


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (Dict(map=Graph(Discrete(2), None)), Discrete(2), "'map' is a Graph. Set data.max_items to the most nodes"),
        (Discrete(2), Sequence(Discrete(2)), "Sequence at 'action'"),
        (Discrete(2), OneOf([Discrete(2), Discrete(3)]), "OneOf at 'action'"),
        (Discrete(2), Dict(say=Text(5)), "Text at 'say'"),
        (Space((2,), np.float32), Discrete(2), "'obs' is a Space"),
    ],
)
def test_any_other_space_is_refused_by_name(observation_space, action_space, message):
    with pytest.raises(BadInput, match=message):
        train(env=lambda: toy_envs.Drifting(observation_space, action_space))
