"""`model.freeze`, `init_parts`, and an encoder with pretrained weights."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

from lit_ppo import PPO, load_agent
from tests.helpers import TINY, assert_equal, assert_same_run, checkpoint, cli, fit, refusal, train

QUICK = f"{TINY} --data.total_steps 96 --evaluation.episodes 0"
START = "--init_from first/checkpoints/last.ckpt"


class Scene(gym.Env):
    """A dim picture, which is stretched by its own range, a grid, and some numbers."""

    def __init__(self, entries=("arm", "grid", "picture"), offset=0.0, actions=2):
        spaces = {"arm": Box(-99, 99, (2,)), "grid": Box(-99, 99, (4, 4, 1)), "picture": Box(0, 255, (36, 36), "u1")}
        self.observation_space = Dict({name: spaces[name] for name in entries})
        self.action_space = Discrete(actions)
        self.offset = offset

    def observe(self):
        highest = {"picture": 2 + self.offset}
        return {
            name: self.np_random.uniform(0, highest.get(name, 5 + self.offset), space.shape).astype(space.dtype)
            for name, space in self.observation_space.items()
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action), self.np_random.random() < 0.1, False, {}


class Pretrained(nn.Sequential):
    def __init__(self, space, file="encoder.pt"):
        super().__init__(nn.Linear(space.shape[0], 6), nn.BatchNorm1d(6), nn.ReLU())
        self.file = file

    def load_pretrained(self):
        self.load_state_dict(torch.load(self.file))


def policy_of(folder):
    return load_agent(f"{folder}/checkpoints/last.ckpt", trust=True).policy


def changed(before, after):
    """The names of the parts, down to an entry's statistics, that hold something which differs."""
    before, after = before.state_dict(), after.state_dict()
    names = (name.split(".") for name in before if not torch.equal(before[name], after[name]))
    return {".".join(parts[: 3 if parts[0] == "inputs" else 1]) for parts in names}


SCENE = f"{QUICK} --data.env {__name__}.Scene"
ARM, GRID, PICTURE = "inputs.parts.0", "inputs.parts.1", "inputs._extra_state"
LEARNT = {"actor", "critic", "action_heads", "value_head", "value_normalizer"}


@pytest.mark.parametrize(
    ("frozen", "expected"),
    [
        ("actor,action_heads", LEARNT - {"actor", "action_heads"}),
        ("policy.critic.,value_head", {"actor", "action_heads"}),
        ("action_heads", {*LEARNT, ARM, GRID, PICTURE} - {"action_heads"}),
        ("actor.encoder.parts.1", {*LEARNT, ARM, PICTURE}),
        ("actor.encoder", {*LEARNT, ARM}),
    ],
)
def test_frozen_weights_and_the_statistics_that_feed_them_stay(frozen, expected):
    fit(f"{SCENE} --run_dir first")
    fit(f"{SCENE} {START} --model.freeze {frozen} --data.env_kwargs.offset 20 --model.optimizer AdamW --run_dir second")
    before, after = policy_of("first"), policy_of("second")
    assert changed(before, after) == expected
    prefixes = tuple(prefix.removeprefix("policy.") for prefix in frozen.split(","))
    for name, weight in after.named_parameters():
        assert not name.startswith(prefixes) or torch.equal(weight, before.get_parameter(name))


def test_parts_are_loaded_into_another_envs_policy_with_their_statistics():
    fit(f"{SCENE} --run_dir first --model.network.activation relu")
    other = "--data.env_kwargs '{entries: [arm, grid], actions: 5, offset: 20}'"
    fit(f"{SCENE} {other} {START} --init_parts actor.encoder.parts.1 --model.freeze actor.encoder --run_dir second")
    before, after = policy_of("first"), policy_of("second")
    assert_equal(after.actor.encoder.entries["grid"].state_dict(), before.actor.encoder.entries["grid"].state_dict())
    assert_equal(after.inputs.entries["grid"].state_dict(), before.inputs.entries["grid"].state_dict())
    assert after.inputs.entries["arm"].normalizer.mean.min() > 10  # of its own env, in which they go up to 25
    assert after.config.network.activation == "relu"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.freeze actor.layer", "no weight is under 'actor.layer'. The policy has actor.layers, critic.layers"),
        ("--model.freeze actr", "Did you mean actor?"),
        ("--model.freeze actor,critic,action_heads,value_head", "no weight to train"),
        ("--init_parts actor", "needs init_from"),
        (f"{START} --init_parts encoder", "init_parts: no weight is under 'encoder'"),
        (f"{START} --init_parts actor --data.env Acrobot-v1", "is [8, 4] in the checkpoint and [8, 6] in this run"),
        (f"{START} --init_parts actor --model.network.layer_norm false", "[8] in the checkpoint and missing in this"),
        (f"{START} --init_parts actor --model.normalize_observations false", "model.normalize_observations"),
        (f"{START} --init_parts critic --model.network.activation relu", "the activation silu, not relu"),
        (f"{START} --init_parts value_head --data.normalize_rewards true", "data.normalize_rewards False, not True"),
        (f"--model.network.encoder {__name__}.Pretrained", "encoder.pt"),
    ],
)
def test_what_does_not_fit_is_refused(options, message, capsys):
    if START in options:
        fit(f"{QUICK} --run_dir first")
    assert message in refusal(capsys, f"{QUICK} {options}")


def test_a_part_needs_the_wrapper_whose_observations_it_was_trained_on(capsys):
    fit(f"{QUICK} --data.wrappers gymnasium.wrappers.NormalizeObservation --run_dir first")
    fit(f"{QUICK} {START} --init_parts action_heads --run_dir heads")
    fit(f"{QUICK} {START} --init_parts actor --run_dir actor", code=2)
    assert "the wrapper NormalizeObservation" in capsys.readouterr().err


def test_a_new_frozen_value_head_keeps_the_units_of_its_first_rollout():
    for folder, options in {"first": "--trainer.max_epochs 1", "frozen": "--model.freeze value_head"}.items():
        fit(f"{QUICK} --data.normalize_rewards true {options} --run_dir {folder}")
    assert changed(policy_of("first"), policy_of("frozen")).isdisjoint({"value_normalizer", "reward_normalizer"})
    assert policy_of("frozen").reward_normalizer.std != 1


@pytest.mark.parametrize(("prefix", "teams"), [("actor", {"gunner", "pilot", "scout"}), ("pilot.actor", {"pilot"})])
def test_a_prefix_means_every_teams_part_or_one_teams(prefix, teams):
    options = f"{QUICK} --data.env tests.toy_teams.Mixed --data.multi_agent.method ippo"
    fit(f"{options} --run_dir first")
    fit(f"{options} {START} --init_parts {prefix} --model.freeze {prefix} --seed_everything 1 --run_dir second")
    before, after = (policy_of(folder).actor_critics for folder in ("first", "second"))
    assert {team for team in before if "actor" not in changed(before[team], after[team])} == teams


def test_a_preset_takes_the_network_and_the_normalisers_from_the_checkpoint():
    fit(f"{QUICK} --model.normalize_observations false --run_dir first")
    Path("preset.yaml").write_text("base: overlays/classic")  # whose activation is tanh
    for _ in range(2):  # the second finds its run finished
        fit(f"--config preset.yaml {QUICK} {START} --run_dir second")
    model = yaml.safe_load(Path("second/config.yaml").read_text())["model"]
    assert (model["network"]["activation"], model["normalize_observations"]) == ("silu", False)


def save_encoder():
    encoder = Pretrained(Box(0, 1, (4,)))
    encoder(torch.randn(9, 4) + 3)  # which moves its running statistics
    torch.save(encoder.state_dict(), "encoder.pt")
    return encoder.state_dict()


def test_a_pretrained_encoders_file_is_needed_only_at_the_start():
    weights = save_encoder()
    options = f"{TINY} --model.network.encoder {__name__}.Pretrained --model.freeze actor.encoder,critic.encoder"
    fit(f"{options} --run_dir whole")
    fit(f"{options} --run_dir first --trainer.max_epochs 2")
    Path("encoder.pt").unlink()
    fit(f"{options} --run_dir first")
    assert_same_run("whole", "first")
    for tower in policy_of("first").towers:
        assert_equal(dict(tower.encoder.module.state_dict()), dict(weights))
    assert policy_of("first").inputs.entries["obs"].normalizer.std.tolist() == [1] * 4  # as it was pretrained

    cli("test --ckpt_path first/checkpoints/last.ckpt --episodes 1")
    fit(f"{QUICK} {START} --trust --run_dir second")
    fit(f"{QUICK} {START} --trust --init_parts actor.encoder,critic --run_dir third")
    thawed = checkpoint("second")["state_dict"]["policy.actor.encoder.module.0.weight"]
    assert 0 < (thawed - weights["0.weight"]).abs().max() < 0.05


def test_a_plain_trainer_loads_it_too_but_not_over_trained_weights():
    weights = save_encoder()
    small = {"num_envs": 2, "rollout_steps": 8, "total_steps": 16}
    train(model := PPO(network={"encoder": Pretrained}, freeze="critic.encoder"), **small)
    assert_equal(dict(model.policy.critic.encoder.module.state_dict()), dict(weights))
    Path("encoder.pt").unlink()
    train(model, **small)
    assert np.isfinite(model.agent().value([0.0] * 4))
