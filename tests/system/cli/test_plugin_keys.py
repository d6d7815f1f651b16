"""Each key that chooses a plug-in, from a file and from the command line."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn
from torch.distributions import Categorical

from lit_ppo import (
    ActionHead,
    BadInput,
    BatchSource,
    Estimator,
    Memory,
    RewardSignal,
    RolloutSource,
    Schedule,
    load_agent,
)
from tests.helpers import TINY, assert_same_run, checkpoint, cli, fit, refusal, rows

USED = {}  # by name, the `scale` that each plug-in had when training last called it


class Scaled:
    """Takes one argument, and counts its calls so that a resume has state to restore."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale, self.calls = scale, 0

    def called(self):
        USED[type(self).__name__] = self.scale
        self.calls += 1
        return self.scale / self.calls


class Head(ActionHead):
    def __init__(self, space, features, scale=1.0):
        super().__init__(space, features)
        self.logits, self.scale = nn.Linear(features, space.n), scale

    def forward(self, features, mask):
        USED["Head"] = self.scale
        return Categorical(logits=self.scale * self.logits(features))


class Leaky(Memory):
    def __init__(self, inputs, size, scale=1.0):
        super().__init__(inputs, size)
        self.linear, self.scale = nn.Linear(inputs, size), scale

    def step(self, x, state):
        USED["Leaky"] = self.scale
        state = state / 2 + self.scale * self.linear(x)
        return state, state


class Bonus(Scaled, RewardSignal):
    def reward(self, segment):
        return torch.full_like(segment.reward, self.called())


class OneStep(Scaled, Estimator):
    def forward(self, reward, value, discount, log_ratio):
        target = reward + self.called() * discount * value[1:]
        return target - value[:-1], target


class Decay(Scaled, Schedule):
    passes = 0

    def forward(self, initial, progress):
        USED["Decay"] = self.scale
        return self.scale / (10 + self.passes)

    def observe(self, stats):
        self.passes += 1


class Source(Scaled, RolloutSource):
    def collect(self, actor, steps):
        (segment,) = super().collect(actor, steps)
        return [segment._replace(reward=segment.reward + self.called())]


class Extra(Scaled, BatchSource):
    max_batches = 1

    def batches(self, rollout, generator):
        yield self.called()

    def loss(self, batch):
        return batch * sum(weight.square().sum() for weight in self.policy.parameters())


def factory(named_parameters, lr, scale=1.0):
    USED["factory"] = scale
    return torch.optim.SGD([weight for _, weight in named_parameters], lr, momentum=scale / 2)


KEYS = {
    "model.network.head": Head,
    "model.network.memory": Leaky,
    "model.signals.bonus": Bonus,
    "model.estimator": OneStep,
    "model.schedules.entropy_coef": Decay,
    "model.optimizer": factory,
    "data.rollout_source": Source,
    "data.batch_sources.extra": Extra,
}
PATHS = {key: f"{__name__}.{plugin.__name__}" for key, plugin in KEYS.items()}
WITH_ARGUMENTS = {key: {"class_path": path, "init_args": {"scale": 0.5}} for key, path in PATHS.items()}
FORMS = {"class path": (PATHS, 1.0), "init_args": (WITH_ARGUMENTS, 0.5)}
SMALL = f"{TINY} --data.env tests.toy_envs.Counter --data.total_steps 96 --evaluation.every_steps 1000"


def as_options(values):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    return " ".join(f"--{key} {shlex.quote(text)}" for key, text in texts.items())


def as_file(values):
    tree = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    Path("plugins.yaml").write_text(yaml.safe_dump(tree))
    return "--config plugins.yaml"


def entry(config, key):
    for name in key.split("."):
        config = config[name]
    return config


@pytest.fixture
def printed(capsys):
    def print_config(arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit):
            fit(f"{arguments} --print_config")
        Path("printed.yaml").write_text(text := capsys.readouterr().out)
        return yaml.safe_load(text)

    return print_config


@pytest.mark.parametrize("form", FORMS)
def test_a_file_the_command_line_and_the_printed_config_give_one_run_that_resumes_exactly(form, printed, capsys):
    values, scale = FORMS[form]
    values = values | {"data.info_keys": {"t": "sum"}}
    config = printed(f"{SMALL} {as_file(values)}")
    assert {key: entry(config, key) for key in values} == values
    assert printed(f"{SMALL} {as_options(values)}") == config == printed("--config printed.yaml")

    fit(f"{SMALL} {as_options(values)} --run_dir whole")
    fit("--config printed.yaml --run_dir run --trainer.max_epochs 2")
    USED.clear()
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert {plugin.__name__: scale for plugin in KEYS.values()} == USED
    assert_same_run("whole", "run")
    assert [row["signal/bonus"] for row in rows("run")] == pytest.approx([scale, scale / 2, scale / 3])
    assert rows("run")[-1]["episode/t"] == 1 + 2 + 3 and "loss/extra" in rows("run")[-1]
    assert {key: entry(checkpoint("run")["run"]["config"], key) for key in values} == values

    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 1")
    assert "  t       mean 6," in capsys.readouterr().out
    with pytest.raises(BadInput, match=r"as its model.network.*trust=True"):
        load_agent("run/checkpoints/last.ckpt")
    assert load_agent("run/checkpoints/last.ckpt", trust=True).act([0.0]) in (0, 1)


def test_arguments_join_a_class_path_and_another_class_path_drops_them(printed):
    arguments = " ".join(f"--{key}.init_args.scale 0.5" for key in KEYS)
    config = printed(f"{as_file(PATHS)} {arguments}")
    assert {key: entry(config, key) for key in KEYS} == WITH_ARGUMENTS
    config = printed("--config printed.yaml " + " ".join(f"--{key}.class_path a.Other" for key in KEYS))
    assert [entry(config, key) for key in KEYS] == [{"class_path": "a.Other"}] * len(KEYS)


@pytest.mark.parametrize(
    ("options", "key", "value"),
    [
        ("--data.info_keys a,007", "data.info_keys", ["a", "007"]),
        ("--data.info_keys a --data.info_keys+ b", "data.info_keys", ["a", "b"]),
        ("--data.info_keys [a] --data.info_keys.b mean", "data.info_keys", {"a": "last", "b": "mean"}),
        ("--model.schedules.sil.coef.end 1e-3", "model.schedules", {"sil": {"coef": {"end": 0.001}}}),
        ("--model.network.head Gaussian", "model.network.head", "gaussian"),
    ],
)
def test_short_forms_on_the_command_line(options, key, value, printed):
    assert entry(printed(options), key) == value


def test_a_resume_can_change_arguments_and_turn_off_what_has_no_weights_but_not_change_the_network(capsys):
    fit(f"{SMALL} {as_file(PATHS)} --run_dir run --trainer.max_epochs 1")
    finish = "--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1"
    for key in ("model.network.head", "model.network.memory", "model.optimizer"):
        assert f"cannot change on a resume:\n  {key}: " in refusal(capsys, f"{finish} --{key}.init_args.scale 2")
    assert "model.signals" in refusal(capsys, f"{SMALL} --config plugins.yaml --run_dir run --model.signals {{}}")
    fit(f"{finish} --model.signals.bonus.init_args.scale 6 --data.batch_sources.extra null --data.info_keys t")
    assert [row["signal/bonus"] for row in rows("run")] == [1, 6 / 2, 6 / 3]
    assert ["loss/extra" in row for row in rows("run")] == [True, False, False] and rows("run")[-1]["episode/t"] == 3


@pytest.mark.parametrize("key", KEYS)
def test_a_bad_choice_is_refused_by_its_key(key, capsys):
    causes = {
        "no_such_module.Plugin": "No module named 'no_such_module'",
        "collections.Counter": "torch optimiser" if key == "model.optimizer" else "must name a subclass of lit_ppo.",
        f"'{{class_path: {PATHS[key]}, init_args: {{scael: 1}}}}'": "'scael'",
        "3": "3",
    }
    for value, cause in causes.items():
        message = refusal(capsys, f"{SMALL} --{key} {value}")
        assert key in message and cause in message


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("model.network.head", "gausian", "Did you mean gaussian?"),
        ("model.network.memory", "lsmt", "Did you mean lstm?"),
        ("model.estimator", "vtrace", "model.estimator must be gae or a class path"),
        ("model.signals", "a.B", "model.signals must be a mapping"),
        ("model.signals.class_path", "a.B", "model.signals needs a name for each entry"),
        ("model.schedules.entropy_cof.end", 0, "Did you mean entropy_coef?"),
        ("model.schedules.entropy_coef.end", "soon", "must be a number"),
        ("data.info_keys.t", "median", "data.info_keys.t must be one of last, mean, sum, total"),
        ("data.info_keys", "return", "data.info_keys cannot hold 'return'"),
    ],
)
def test_a_bad_value_in_a_file_is_refused_with_the_files_name(key, value, cause, capsys):
    message = refusal(capsys, f"{SMALL} {as_file({key: value})}")
    assert message.startswith("Error: plugins.yaml: ") and cause in message
