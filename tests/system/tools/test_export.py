import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from lit_ppo import PPO, Evaluation, load_agent
from lit_ppo.envs.padding import padder
from lit_ppo.envs.spaces.layout import Layout
from tests import toy_envs, toy_spaces, toy_teams
from tests.helpers import ROOT, cli, refusal, train

SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 1, "num_minibatches": 1, "total_steps": 64}
SEEN = Dict(
    picture=Box(0, 255, (40, 40, 3), np.uint8),
    grid=Box(0, 9, (5, 5, 2), np.int16),
    arm=Dict(angle=Box(-np.inf, np.inf, (2, 2), np.float64), kind=Discrete(3, start=2)),
    pair=Tuple([MultiDiscrete([2, 3]), MultiBinary(3)]),
    secret=Box(0, 1, (2,)),
)
ACTIONS = Dict(
    force=Box(np.array([0, 100.0]), np.array([0.1, 200]), dtype=np.float64),
    count=Box(0, 9, (2,), np.int32),
    kinds=MultiDiscrete([3, 4], start=[1, -2]),
    bits=MultiBinary(2),
)


class Noisy(torch.nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, x):
        return x + torch.randn_like(x) * torch.onnx.is_in_onnx_export()


def exported(network, **data):
    """With large output weights, so that actions depend on everything that the network sees."""
    trainer = train(
        model := PPO(network=network, lagrangian={}, ewma={}),
        Evaluation(episodes=0, deterministic=True),
        trainer={"max_epochs": 2},  # a pause, since only some of the envs give a cost
        **SMALL | data | {"total_steps": 10_000},
    )
    for policy in model.policy.actor_critics.values():
        for head in policy.heads.values():
            head.output.weight.data.normal_(std=0.3)
    trainer.save_checkpoint("a.ckpt")
    cli("export --ckpt_path a.ckpt --output out/policy.onnx")
    return load_agent("a.ckpt", trust=True)


class Runtime:
    """One agent in one episode, with nothing but the file."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.inputs = {given.name: given for given in self.session.get_inputs()}
        self.memory = np.zeros((1, *self.inputs["memory"].shape[1:]), np.float32) if "memory" in self.inputs else None

    def act(self, observation, info, space, **others):
        feed = {"memory": self.memory, "action_mask": np.array([info.get("action_mask", 1)], bool), **others}
        for name in self.inputs.keys() - feed.keys():
            part = observation
            for key in name.split("/")[1:]:
                part = part[int(key) if key.isdigit() else key]
            feed[name] = np.asarray(part)[None]
        names = [output.name for output in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, {name: feed[name] for name in self.inputs}), strict=True))
        self.memory = outputs.pop("next_memory", None)
        action = {name.removeprefix("action/"): part[0] for name, part in outputs.items()}
        action = action.get("action", action)
        assert space.contains(action)
        return action


def assert_same(space, ours, expected):
    flatten = Layout(space, "action").flatten
    torch.testing.assert_close(flatten(ours), flatten(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "network", "data"),
    [
        (lambda: gym.make("Pendulum-v1", max_episode_steps=40), {"encoder": "examples.own_encoder.Fourier"}, {}),
        (lambda: toy_envs.Picky("observation"), {"memory": "gru", "shared": True, "layer_norm": True}, {}),
        (
            lambda: toy_envs.Picky("info", SEEN, ACTIONS),
            {"memory": "lstm", "memory_layers": 2},
            {"critic_keys": ["secret"]},
        ),
        (toy_envs.Picky, {"memory": {"class_path": "attention", "init_args": {"window": 3}}, "memory_layers": 2}, {}),
        (toy_spaces.Scenes, {}, {"max_items": toy_spaces.MOST}),
        (lambda: toy_envs.Picky("info", Dict(note=Text(5), tiny=Box(0, 1e-60, (2,), np.float64))), {}, {}),
    ],
    ids=["box", "masked", "nested", "attention", "sets and graphs", "text and tiny units"],
)
def test_it_acts_as_load_agent_does_over_whole_episodes(make, network, data):
    agent, env, actions = exported(network, env=make, **data), make(), set()
    pad = padder(agent.policy.spec.observation) or (lambda observation: observation)
    for seed in range(3):
        (observation, info), runtime, ended = env.reset(seed=seed), Runtime("out/policy.onnx"), False
        agent.reset()
        while not ended:
            action = runtime.act(pad(observation), info, env.action_space)
            assert_same(env.action_space, action, agent.act(observation, info))
            actions.add(str(action))
            observation, _, terminated, truncated, info = env.step(action)
            ended = terminated or truncated
    assert len(actions) > 2 and "obs/secret" not in runtime.inputs
    assert str(ROOT).encode() not in Path("out/policy.onnx").read_bytes()


@pytest.mark.parametrize(
    ("multi_agent", "network", "files"),
    [
        ({"agent_ids": True}, {"memory": "gru"}, ["gunner", "pilot", "scout"]),
        ({"method": "happo"}, {}, ["gunner", "pilot_0", "pilot_1", "scout"]),
    ],
)
def test_each_team_gets_a_file_that_acts_as_its_agents_do(multi_agent, network, files):
    agent = exported(network, env=toy_teams.Mixed, multi_agent=multi_agent, critic_keys=["secret"])
    paths, env = sorted(Path("out").iterdir()), toy_teams.Mixed()
    assert [path.name for path in paths] == [f"policy_{team}.onnx" for team in files]
    for seed in range(3):
        runtimes = {}
        for path in paths:
            members = json.loads(Runtime(path).session.get_modelmeta().custom_metadata_map["agents"])
            runtimes |= {name: (Runtime(path), np.array([index])) for index, name in enumerate(members)}
        observations, infos = env.reset(seed=seed)
        agent.reset()
        while env.agents:
            actions = agent.act({name: observations[name] for name in env.agents}, infos)
            for name, expected in actions.items():
                (runtime, index), space = runtimes[name], env.action_space(name)
                assert_same(space, runtime.act(observations[name], infos[name], space, agent_id=index), expected)
            observations, *_, infos = env.step(actions)


def test_a_box_with_the_widest_bounds_and_an_entry_called_obs(capsys):
    class Wide(toy_envs.Counter):
        observation_space = Dict(obs=Box(-np.finfo(float).max, np.finfo(float).max, (1,), np.float64))

        def observe(self):
            return {"obs": np.array([1000.0 + self.t])}

    exported({}, env=Wide)
    assert "obs/obs: float64 [batch, 1]" in capsys.readouterr().out


def test_a_graph_that_acts_otherwise_is_not_written(capsys):
    train(PPO(network={"encoder": Noisy}), env="Pendulum-v1", **SMALL).save_checkpoint("a.ckpt")
    assert "does not act as the policy does" in refusal(capsys, "--ckpt_path a.ckpt", "export")


def test_bad_input_and_a_missing_extra(capsys, monkeypatch):
    assert "must be a file that ends in .onnx" in refusal(capsys, "--ckpt_path a.ckpt --output a.ckpt", "export")
    assert "no checkpoint at a.ckpt" in refusal(capsys, "--ckpt_path a.ckpt", "export")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install ".[onnx]"' in refusal(capsys, "--ckpt_path a.ckpt", "export")
