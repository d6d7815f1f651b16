import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from lit_ppo import PPO, load_agent
from lit_ppo.support.errors import BadInput
from lit_ppo.types import Step
from tests import toy_envs
from tests.helpers import TINY, assert_same_run, fit, refusal, train

MINE = """
from torch import nn

class Mine(nn.Sequential):
    def __init__(self, space, width):
        super().__init__(nn.Linear(space.shape[0], width), nn.BatchNorm1d(width), nn.Dropout(0.5))
"""


def test_the_users_encoder_trains_resumes_exactly_and_loads_only_with_trust(monkeypatch, capsys):
    Path("my_nets.py").write_text(MINE)
    encoder = "--model.network.encoder my_nets.Mine --model.network.encoder.init_args.width 5"
    options = f"{TINY} --data.total_steps 128 {encoder}"
    fit(f"{options} --run_dir whole")
    assert "Mine with 5 outputs -> MLP [8]" in capsys.readouterr().out
    fit(f"{options} --run_dir run --trainer.max_epochs 2")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert_same_run("whole", "run")

    monkeypatch.delitem(sys.modules, "my_nets")
    with pytest.raises(BadInput, match=r"my_nets.Mine as its model.network.encoder.*trust=True"):
        load_agent("run/checkpoints/last.ckpt")
    assert "my_nets" not in sys.modules
    agent = load_agent("run/checkpoints/last.ckpt", trust=True)
    assert len({agent.value(np.ones(4)) for _ in range(5)}) == 1  # no dropout


class ByPath(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.embedding = nn.Embedding(space["arm"]["tool"].n, 3)

    def forward(self, obs):
        return torch.cat([self.embedding(obs["arm/tool"]), obs["speed"]], dim=1)


def test_an_encoder_of_a_nested_space_gets_entries_by_path_also_in_chunks():
    space = Dict(arm=Dict(tool=Discrete(4)), speed=Box(-1, 1, (2,), np.float64))
    model = PPO(network={"encoder": ByPath, "memory": "gru"})
    env = {"env": toy_envs.Drifting, "env_kwargs": {"observation_space": space, "action_space": Discrete(2)}}
    train(model, rollout_steps=16, total_steps=1, **env).save_checkpoint("a.ckpt")
    obs = {"arm/tool": torch.tensor([3]), "speed": torch.ones(1, 2)}
    step = Step(obs, torch.tensor([True]), torch.tensor([True]))
    expected = model.policy.raw_value(step, model.policy.blank_memory(1)).item()
    assert load_agent("a.ckpt", trust=True).value({"arm": {"tool": 3}, "speed": [1, 1]}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("encoder", "cause"),
    [("nowhere.Net", "cannot import"), ("torch.nn.Linear", "cannot be built"), ("torch.nn.Module", "cannot be built")],
)
def test_an_encoder_that_does_not_work_is_refused(encoder, cause, capsys):
    message = refusal(capsys, f"{TINY} --model.network.encoder {encoder}")
    assert "model.network.encoder" in message and cause in message


def test_a_frozen_part_stays_in_evaluation_mode():
    def half_frozen(space):
        return nn.Sequential(nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4))

    train(model := PPO(network={"encoder": half_frozen}), num_envs=8, rollout_steps=4, passes=1, total_steps=64)
    assert [layer.num_batches_tracked for layer in model.policy.actor.encoder.module] == [0, 2]  # once an epoch


def test_fit_prints_the_layout_of_a_picture(capsys):
    env = "--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [7,7,3] --data.rollout_steps 1"
    fit(f"{TINY} {env} --model.network.image_layout channels_first --data.total_steps 1")
    assert "obs: 7 x 3 grid with 7 channels (channels_first), small CNN -> MLP [8]\n" in capsys.readouterr().out
