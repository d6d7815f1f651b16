from contextlib import closing
from operator import itemgetter

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import TransformObservation
from torch import nn

from lit_ppo import PPO, Roller, RolloutDataModule
from lit_ppo.core.trees import map_tensors, unstack
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.speed import in_numpy
from lit_ppo.rollout.actor import Actor
from tests import toy_envs, toy_teams
from tests.helpers import as_numbers, assert_equal, make_policy, step_of

WIDE = Box(-np.inf, np.inf, (2, 2), np.float64)
BOUNDED = Box(np.array([0, 100]), np.array([0.1, 200]), dtype=np.float64)


class Counting(nn.Module):
    """Its output depends on a Python number that changes at each call."""

    def __init__(self, space):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.calls


def picky(observation_space=None, action_space=None):
    return {"env": toy_envs.Picky, "env_kwargs": {"observation_space": observation_space, "action_space": action_space}}


def rolled(data, network, quick, sampled=True, prepare=lambda policy: None):
    """150 steps, which is more than one block of noise."""
    torch.manual_seed(0)
    model, data = PPO(network=network), RolloutDataModule(num_envs=3, **data)
    with closing(data.open_envs()) as envs:
        model.build(data.spec)
        policy, generator = model.policy, torch.Generator().manual_seed(1) if sampled else None
        for name, tensor in policy.state_dict().items():
            if tensor.dtype == torch.float32:  # so that biases and statistics matter too
                tensor.uniform_(0.05, 0.2) if name.endswith(".std") else tensor.normal_(0, 0.3)
        prepare(policy)
        noise = (row for _ in range(2) for row in unstack(policy.noise((128, 3), generator)))
        actor = (
            Actor(policy, 3, generator) if quick else lambda *given: policy.act(*given, generator and next(noise))
        )
        return Roller(envs, actor, seed=0, memory=policy.blank_memory(3)).roll(150)


@pytest.fixture
def counts(monkeypatch):
    """How often the quick actor ran `act` itself, and which NumPy calls it made."""
    found, act, convert = {"act": 0, "numpy": set()}, ActorCritic.act, in_numpy.convert

    def counted(*args, **kwargs):
        found["act"] += 1
        return act(*args, **kwargs)

    def noted(tape):
        found["numpy"] |= {call.function.__name__ for call in tape.calls}
        convert(tape)

    monkeypatch.setattr(ActorCritic, "act", counted)
    monkeypatch.setattr(in_numpy, "convert", noted)
    return found


def test_numpy_gives_what_torch_gives_and_all_of_its_calls_are_needed(counts):
    for data, network, sampled in [
        (picky(), {}, True),
        (picky(), {}, False),
        (picky(WIDE, BOUNDED), {"activation": "relu"}, True),
        (picky(Dict(a=WIDE, b=Box(0, 1, (3,))), Dict(kind=Discrete(3), force=Box(-1, 1, (2, 3)))), {}, True),
    ]:
        counts["act"] = 0
        quick = rolled(data, network, True, sampled)
        assert counts["act"] == 1
        torch.testing.assert_close(
            *(as_numbers(x) for x in (quick, rolled(data, network, False, sampled))), atol=1e-4, rtol=1e-4
        )
    assert counts["numpy"] == in_numpy.BY_ELEMENT.keys() | in_numpy.OTHERS.keys() - {"tanh_layers"}


@pytest.mark.parametrize("envs", [128, 256])
def test_many_envs_take_the_shortcut_through_the_layers_on_the_tape(envs, counts):
    policy = make_policy(toy_envs.Aim())
    for tensor in policy.parameters():
        tensor.requires_grad_(False).normal_(0, 0.3)
    actor = Actor(policy, envs)
    for step in (step_of(torch.randn(envs, *policy.spec.observation.shape)) for _ in range(2)):
        action = actor(map_tensors(torch.Tensor.numpy, step), None)[0]["action"]
        in_parts = [
            policy.act(map_tensors(itemgetter(rows), step), None)[0]["action"] for rows in torch.arange(envs).split(64)
        ]
        torch.testing.assert_close(torch.as_tensor(action), torch.cat(in_parts), atol=1e-4, rtol=1e-4)
    assert counts["act"] == 1 + 2 * envs // 64 and ("tanh_layers" in counts["numpy"]) == (envs == 128)


@pytest.mark.parametrize(
    ("data", "network", "teams"),
    [
        (picky(Discrete(5, start=2), MultiDiscrete([3, 4])), {"layer_norm": True, "activation": "gelu"}, 1),
        (picky(), {"memory": "lstm", "memory_layers": 2}, 1),
        (picky(Box(0, 255, (40, 40, 3), np.uint8)), {"memory": "gru", "shared": True}, 1),
        (picky(), {"hidden_sizes": [6000]}, 1),
        ({"env": toy_teams.Crew}, {"memory": "gru"}, 1),
        ({"env": toy_teams.Mixed, "multi_agent": {"method": "happo"}}, {}, 4),
    ],
)
def test_any_other_tape_gives_the_same_bits(data, network, teams, counts):
    quick = rolled(data, network, True)
    assert counts["act"] <= 2 * teams and not counts["numpy"]
    assert_equal(quick, rolled(data, network, False))


def test_a_users_encoder_runs_at_every_step():
    assert_equal(*(rolled(picky(), {"encoder": Counting}, quick) for quick in (True, False)))


def test_an_encoder_made_only_of_torchs_own_layers_is_no_exception(counts):
    network = {"encoder": lambda space: nn.Sequential(nn.Linear(2, 16, bias=False), nn.Tanh())}
    assert_equal(*(rolled(picky(), network, quick) for quick in (True, False)))
    assert counts["act"] == 2 * 150


def test_an_env_may_give_a_reversed_view():
    def env():
        return TransformObservation(
            toy_envs.vector(AutoresetMode.NEXT_STEP, 3, toy_envs.Picky), lambda obs: obs[:, ::-1]
        )

    assert_equal(*(rolled({"env": env}, {"memory": "gru"}, quick) for quick in (True, False)))


def test_hooks_run_at_every_step():
    calls = []
    rolled(picky(), {}, True, prepare=lambda policy: policy.inputs.register_forward_hook(lambda *_: calls.append(1)))
    assert len(calls) == 150
