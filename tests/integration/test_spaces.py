import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, Graph, OneOf, Sequence, Space, Text, Tuple

from lit_ppo import load_agent
from lit_ppo.support.errors import BadInput
from tests import toy_envs
from tests.helpers import Spy, train


def test_text_is_left_out_with_a_notice_also_under_async(caplog):
    space = Dict(mission=Text(5), pair=Tuple([Text(5), Discrete(3)]))
    data = {"env_kwargs": {"observation_space": space, "action_space": Discrete(2)}, "vectorization": "async"}
    trainer = train(None, spy := Spy(), env=toy_envs.Drifting, num_envs=2, rollout_steps=8, total_steps=1, **data)
    assert caplog.text.count("Text is left out of the observation: mission, pair/0.") == 1
    assert list(spy.batches[0][0].step.obs) == ["pair/1"]
    trainer.save_checkpoint("a.ckpt")
    assert load_agent("a.ckpt").act({"mission": "go", "pair": ("left", 2)}) in (0, 1)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (Dict(map=Graph(Discrete(2), None)), Discrete(2), "'map' is a Graph. Set data.max_items to the most nodes"),
        (Discrete(2), Sequence(Discrete(2)), "Sequence at 'action'"),
        (Discrete(2), OneOf([Discrete(2), Discrete(3)]), "OneOf at 'action'"),
        (Discrete(2), Dict(say=Text(5)), "Text at 'say'"),
        (Text(5), Discrete(2), "needs an entry that is not text"),
        (Space((2,), np.float32), Discrete(2), "'obs' is a Space"),
    ],
)
def test_any_other_space_is_refused_by_name(observation_space, action_space, message):
    with pytest.raises(BadInput, match=message):
        train(env=lambda: toy_envs.Drifting(observation_space, action_space))
