import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from lit_ppo import PPO, Roller, load_agent
from lit_ppo.envs.make import EnvMaker
from lit_ppo.support.errors import BadInput
from lit_ppo.support.trees import map_tensors
from tests import toy_envs, toy_teams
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


def test_sampled_actions_vary_within_bounds():
    train(env=toy_envs.Aim, rollout_steps=4, total_steps=1).save_checkpoint("a.ckpt")
    agent = load_agent("a.ckpt")
    sampled = [agent.act([1.0], deterministic=False) for _ in range(50)]
    assert all(action in toy_envs.Aim.action_space for action in sampled) and np.std(sampled) > 10
    assert agent.act([1.0]) == agent.act([1.0])


@pytest.mark.parametrize(("observation", "message"), [([1.0, 2.0], r"shape \(2,\)"), ([np.nan], "NaN")])
def test_a_bad_observation_is_refused(model, observation, message):
    with pytest.raises(BadInput, match=message):
        load_agent("a.ckpt").act(observation)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_code_in_a_checkpoint_runs_only_with_trust(model):
    torch.save(torch.load("a.ckpt") | {"extra": Payload()}, "b.ckpt")
    with pytest.raises(BadInput, match=r"would run code.*pathlib.*trust=True"):
        load_agent("b.ckpt")
    assert not Path("ran").exists()
    assert load_agent("b.ckpt", trust=True).act([1001.0]) == 1
    assert Path("ran").exists()


def test_a_built_in_part_needs_no_trust_however_its_name_is_capitalised():
    model = PPO(network={"head": "Beta", "critic": {"memory": "GRU"}})
    sizes = {"num_envs": 2, "rollout_steps": 4, "num_minibatches": 1, "total_steps": 8}
    train(model, env=toy_envs.Aim, **sizes).save_checkpoint("a.ckpt")
    assert load_agent("a.ckpt").act([1001.0]) == model.agent().act([1001.0])


def test_nothing_that_a_checkpoint_names_is_imported(model, monkeypatch):
    Path("named.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(".")
    saved = torch.load("a.ckpt")
    saved["hyper_parameters"] |= {"optimizer": "named.X", "_instantiator": "named.X", "_class_path": "named.X"}
    saved["datamodule_hyper_parameters"]["env"] = "named.X"
    torch.save(saved, "b.ckpt")
    assert load_agent("b.ckpt").act([1001.0]) == 1
    assert not Path("ran").exists()


@pytest.mark.parametrize("value_first", [False, True])
def test_with_memory_values_follow_the_episode_and_reset_forgets_it(value_first):
    model = PPO(network={"memory": "lstm"})
    train(model, env=toy_envs.Counter, rollout_steps=16, total_steps=1).save_checkpoint("a.ckpt")
    agent, observations = load_agent("a.ckpt"), [[1.0], [1.0], [-2.0]]
    expected = model.policy.raw_value(step_of([[x] for x in observations]), model.policy.blank_memory(1))
    for _ in range(2):
        agent.reset()
        values = []
        for observation in observations:
            before = agent.value(observation)
            agent.act(observation)
            values.append(before if value_first else agent.value(observation))
        assert values == pytest.approx(expected.flatten().tolist(), abs=1e-5)


def test_with_memory_a_repeated_int_is_valued_alike_before_and_after_acting():
    spaces = {"observation_space": Discrete(2), "action_space": Discrete(2)}
    model = PPO(network={"memory": "gru"})
    train(model, env=toy_envs.Drifting, env_kwargs=spaces, rollout_steps=16, total_steps=1).save_checkpoint("a.ckpt")
    agent = load_agent("a.ckpt")
    before = [(agent.value(0), agent.act(0))[0] for _ in range(4)]
    agent.reset()
    assert [(agent.act(0), agent.value(0))[1] for _ in range(4)] == before and len(set(before)) == 4
    with pytest.raises(BadInput, match="is 2, which is not in Discrete"):
        agent.act(2)


def trained_crew(method, memory="gru"):
    model = PPO(learning_rate=0.01, network={"memory": memory, "hidden_sizes": [8]})
    teams = {"method": method, "agent_ids": True}
    data = {"num_envs": 1, "rollout_steps": 16, "passes": 2, "num_minibatches": 1, "total_steps": 32}
    train(model, env=toy_teams.Mixed, multi_agent=teams, critic_keys=["secret"], **data).save_checkpoint("crew.ckpt")
    return model.policy


@pytest.mark.parametrize("method", ["ippo", "mappo", "happo"])
def test_several_agents_act_and_value_through_dicts_as_they_did_in_training(method):
    policy, env = trained_crew(method), toy_teams.Mixed()
    envs = EnvMaker(toy_teams.Mixed, {}, with_state=method != "ippo").vector(1)
    segment = Roller(envs, policy.act, seed=5, memory=policy.blank_memory(1)).roll(7)
    values = policy.raw_value(*map_tensors(lambda tensor: tensor[:, 0], (segment.step, segment.extras["memory"])))
    agent, blind = load_agent("crew.ckpt"), load_agent("crew.ckpt")
    for _ in range(2):
        observations, infos = env.reset(seed=5)
        agent.reset(), blind.reset()
        for t in range(7):
            live = {name: observations[name] for name in env.agents}
            before = agent.value(live, state=env.state())
            actions = agent.act(live, infos, state=env.state())
            assert agent.value(live, state=env.state()) == before
            assert before == pytest.approx({a: values[t, env.possible_agents.index(a)].item() for a in live}, abs=1e-5)
            # Neither the state nor the secret is needed to act.
            hidden = {name: {"seen": obs["seen"]} if name == "gunner" else obs for name, obs in live.items()}
            for result in (actions, blind.act(hidden, infos)):
                assert list(result) == env.agents
                assert all(np.allclose(action, segment.action[name][t, 0]) for name, action in result.items())
            observations, *_, infos = env.step(actions)
    assert agent.act(observations, infos) == {}  # their last masks allow nothing
    with pytest.raises(BadInput, match="each `act` of the episode needs all"):
        blind.value(live, state=env.state())


def test_several_agents_take_masks_by_agent_and_ignore_entries_that_are_no_agent():
    trained_crew("ippo", memory=None)
    agent, (observations, _) = load_agent("crew.ckpt"), toy_teams.Mixed().reset(seed=0)
    for choice, mask in enumerate(np.eye(4), start=-1):
        actions = agent.act(observations | {"common": "?"}, {"action_mask": {"pilot_0": mask, "pilot_1": mask[::-1]}})
        assert list(actions) == list(observations) and (actions["pilot_0"], actions["pilot_1"]) == (choice, 1 - choice)
    assert list(agent.value({"pilot_0": observations["pilot_0"], "common": "?"})) == ["pilot_0"]


def test_several_agents_refuse_what_they_cannot_use():
    trained_crew("mappo", memory=None)
    agent, (observations, infos) = load_agent("crew.ckpt"), toy_teams.Mixed().reset(seed=0)
    for call, cause in [
        (lambda: agent.act(observations["pilot_0"]), "a dict by agent"),
        (lambda: agent.act({"common": 1}), "no agent 'common'"),
        (lambda: agent.act({"pilot0": observations["pilot_0"]}), "no agent 'pilot0'. Did you mean pilot_0"),
        (lambda: agent.act(observations | {"pilot_1": [0]}, infos), "pilot_1' has shape"),
        (lambda: agent.value(observations), r"gunner/secret, state=env.state\(\)"),
    ]:
        with pytest.raises(BadInput, match=cause):
            call()
    assert PPO.load_from_checkpoint("crew.ckpt").policy.spec.teams["pilot"] == ["pilot_0", "pilot_1"]


def test_one_agent_acts_without_its_critic_keys_and_values_with_them():
    class Hint(toy_envs.Counter):
        """Pays the hint, whatever is done."""

        observation_space = Dict(seen=Box(0, 1), hint=Discrete(2))

        def observe(self):
            return {"seen": np.zeros(1, np.float32), "hint": self.np_random.integers(2)}

        def reward(self, action):
            return 5.0 * self.last["hint"]

    data = {"env_kwargs": {"length": 1}, "critic_keys": ["hint"], "rollout_steps": 16, "total_steps": 1000}
    train(PPO(learning_rate=0.01), env=Hint, **data).save_checkpoint("hint.ckpt")
    agent = load_agent("hint.ckpt")
    assert agent.act({"seen": [0.0]}) in (0, 1)
    assert [agent.value({"seen": [0.0], "hint": hint}) for hint in (0, 1)] == pytest.approx([0, 5], abs=0.3)
    with pytest.raises(BadInput, match="the critic sees: hint"):
        agent.value({"seen": [0.0]})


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
