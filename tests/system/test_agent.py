import json
import shutil
import sys

import numpy as np
import pytest
import torch

from lit_ppo import PPO
from tests import toy_envs
from tests.helpers import run, step_of, train


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("sign") / "a.ckpt"
    model = PPO(learning_rate=0.01)
    data = {"rollout_steps": 16, "passes": 4, "total_steps": 1500}
    train(model, env=toy_envs.Sign, env_kwargs={"offset": 1000.0}, **data).save_checkpoint(path)
    return model, path


@pytest.fixture
def model(trained):
    shutil.copy(trained[1], "a.ckpt")
    return trained[0]


def test_observations_near_1000_give_the_same_actions_in_a_new_process(model):
    observations = np.linspace(999, 1001, 21)[:, None].tolist()
    script = f"""
import sys
from lit_ppo import load_agent
agent = load_agent("a.ckpt")
agent.reset()
print([[int(agent.act(x, {{}})), agent.value(x)] for x in {observations}])
assert "pytorch_lightning" not in sys.modules and "tests.toy_envs" not in sys.modules
"""
    actions, values = zip(*json.loads(run([sys.executable, "-c", script])), strict=True)
    step = step_of(observations)
    assert list(actions) == model.policy.act(step, None)[0]["action"].tolist()
    assert (actions[0], actions[-1]) == (0, 1)
    assert values == pytest.approx(model.policy.raw_value(step, None).tolist(), abs=1e-5)
