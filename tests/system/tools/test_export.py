import json
import sys
import zipfile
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

SUFFIXES = {"onnx": ".onnx", "pt2": ".pt2", "torchscript": ".pt"}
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
        return x + torch.randn_like(x) * (torch.compiler.is_exporting() or torch.jit.is_tracing())


def exported(network, formats=("onnx",), **data):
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
    for kind in formats:
        cli(f"export --ckpt_path a.ckpt --format {kind} --output out/policy{SUFFIXES[kind]}")
    return load_agent("a.ckpt", trust=True)


def load_module(path):
    names = {"names.json": ""}
    if Path(path).suffix == ".pt2":
        module = torch.export.load(path, extra_files=names).module()
    else:
        module = torch.jit.load(path, _extra_files=names)
    return module, json.loads(names["names.json"])


class Runtime:
    """One agent in one episode, with nothing but the files. Where there are other formats, they must all agree."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.inputs = {given.name: given for given in self.session.get_inputs()}
        self.outputs = [output.name for output in self.session.get_outputs()]
        self.modules = []
        for other in filter(Path.exists, map(Path(path).with_suffix, (".pt2", ".pt"))):
            module, names = load_module(other)
            assert (names["inputs"], names["outputs"]) == (list(self.inputs), self.outputs)
            self.modules.append(module)
        self.reset()

    def reset(self):
        zeros = np.zeros((1, *self.inputs["memory"].shape[1:]), np.float32) if "memory" in self.inputs else None
        self.memory = zeros
        self.memories = dict.fromkeys(self.modules, zeros)

    def act(self, observation, info, space, **others):
        feed = {"memory": self.memory, "action_mask": np.array([info.get("action_mask", 1)], bool), **others}
        for name in self.inputs.keys() - feed.keys():
            part = observation
            for key in name.split("/")[1:]:
                part = part[int(key) if key.isdigit() else key]
            feed[name] = np.asarray(part)[None]
        expected = self.session.run(None, {name: feed[name] for name in self.inputs})
        for module, memory in self.memories.items():
            found = module(*(torch.as_tensor((feed | {"memory": memory})[name]) for name in self.inputs))
            found = [part.numpy() for part in (found if len(expected) > 1 else [found])]
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
            self.memories[module] = found[-1]
        outputs = dict(zip(self.outputs, expected, strict=True))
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
def test_each_format_acts_as_load_agent_does_over_200_steps(make, network, data):
    agent, env, actions = exported(network, SUFFIXES, env=make, **data), make(), []
    pad = padder(agent.policy.spec.observation) or (lambda observation: observation)
    runtime = Runtime("out/policy.onnx")
    while len(actions) < 200:
        (observation, info), ended = env.reset(seed=len(actions)), False
        agent.reset()
        runtime.reset()
        while not ended:
            action = runtime.act(pad(observation), info, env.action_space)
            assert_same(env.action_space, action, agent.act(observation, info))
            actions.append(str(action))
            observation, _, terminated, truncated, info = env.step(action)
            ended = terminated or truncated
    assert len(set(actions)) > 2 and "obs/secret" not in runtime.inputs and len(runtime.modules) == 2
    assert str(ROOT).encode() not in Path("out/policy.onnx").read_bytes()
    for archive in map(zipfile.ZipFile, ("out/policy.pt2", "out/policy.pt")):
        assert [name for name in archive.namelist() if str(ROOT).encode() in archive.read(name)] == []


@pytest.mark.parametrize("kind", ["pt2", "torchscript"])
def test_a_module_that_samples_has_the_policys_mean_and_deviation(kind):
    train(PPO(network={"log_std_init": -2}, learning_rate=0), env="Pendulum-v1", **SMALL).save_checkpoint("a.ckpt")
    cli(f"export --ckpt_path a.ckpt --format {kind} --deterministic false")
    actions = load_module(f"policy{SUFFIXES[kind]}")[0](torch.ones(4000, 3))
    assert actions.mean() == pytest.approx(load_agent("a.ckpt").act([1.0] * 3).item(), abs=0.02)
    assert actions.std() == pytest.approx(2 * np.exp(-2), rel=0.05)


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


@pytest.mark.parametrize("kind", SUFFIXES)
def test_a_graph_that_acts_otherwise_is_not_written(kind, capsys):
    train(PPO(network={"encoder": Noisy}), env="Pendulum-v1", **SMALL).save_checkpoint("a.ckpt")
    assert "does not act as the policy does" in refusal(capsys, f"--ckpt_path a.ckpt --format {kind}", "export")


def test_bad_input_and_a_missing_extra(capsys, monkeypatch):
    assert "must be a file that ends in .onnx" in refusal(capsys, "--ckpt_path a.ckpt --output a.ckpt", "export")
    assert "no checkpoint at a.ckpt" in refusal(capsys, "--ckpt_path a.ckpt", "export")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install ".[onnx]"' in refusal(capsys, "--ckpt_path a.ckpt", "export")
