"""Training on Sequences, Graphs and OneOfs, and acting on them afterwards."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from lit_ppo import PPO, BadInput, load_agent
from tests import toy_envs
from tests.helpers import TINY, Spy, assert_equal, cli, fit, refusal, rows, train
from tests.toy_spaces import MOST, SCENE, SPACES, Scenes, Watchers, draw

SMALL = {"num_envs": 2, "rollout_steps": 9, "passes": 1, "num_minibatches": 1, "total_steps": 36, "max_items": MOST}


@pytest.mark.parametrize("name", SPACES)
def test_a_space_trains_from_a_ratio_of_1_and_its_agent_takes_the_envs_own_values(name):
    train(None, spy := Spy(), env=Scenes, env_kwargs={"name": name}, **SMALL).save_checkpoint("a.ckpt")
    assert all(row["ppo/approx_kl"] < 1e-9 < row["loss/value"] for row in spy.rows)
    agent, env = load_agent("a.ckpt"), Scenes(name)
    observation, info = env.reset(seed=0)
    assert info["action_mask"][agent.act(observation, info) + 1] and np.isfinite(agent.value(observation))


def test_empty_sequences_and_graphs_train():
    train(model := PPO(), spy := Spy(), env=Scenes, env_kwargs={"count": 0}, **SMALL)
    assert not spy.batches[0][0].step.obs["things/@present"].any() and spy.rows[-1]["ppo/grad_norm"] > 0
    assert all(part.isfinite().all() for part in model.policy.state_dict().values())


def test_an_agent_for_sets_ignores_the_order_and_refuses_one_item_too_many():
    train(model := PPO(network={"ordered": False}), env=Scenes, critic_keys=["roads"], **SMALL)
    model.policy.heads["action"].output.weight.data.normal_()
    agent, rng, legal = model.agent(), np.random.default_rng(0), {"action_mask": [1] * 4}
    scenes = [draw(SCENE, rng, MOST) for _ in range(20)]
    actions = [agent.act(own, legal) for own in scenes]
    turned = [{"goal": own["goal"], "tool": own["tool"], "things": own["things"][::-1]} for own in scenes]
    assert [agent.act(own, legal) for own in turned] == actions and len(set(actions)) > 1
    with pytest.raises(BadInput, match=r"'things' has 5 items, but data\.max_items is 4"):
        agent.act(scenes[0] | {"things": draw(SCENE["things"], rng, MOST + 1)}, legal)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "'obs' is a Sequence. Set data.max_items to the most items in one."),
        ("--data.max_items 0", "data.max_items must be"),
        ("--data.max_items 3", "'obs' has 4 items, but data.max_items is 3."),
        ("--data.max_items 3 --data.vectorization async", "'obs' has 4 items, but data.max_items is 3."),
    ],
)
def test_too_small_a_limit_names_the_key(capsys, options, message):
    fit(f"{TINY} --data.env tests.toy_spaces.Scenes --data.env_kwargs.name boxes {options}", code=2)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [{"vectorization": "async"}, *({"env": partial(toy_envs.vector, own, 2, Scenes)} for own in AutoresetMode)],
)
def test_workers_and_vector_envs_give_the_first_episodes_that_single_envs_do(data):
    def first_rollout(**data):
        torch.manual_seed(0)
        train(None, spy := Spy(), **SMALL | {"env": Scenes, "rollout_steps": 7, "total_steps": 1} | data)
        return spy.batches[0][0]

    assert_equal(first_rollout(**data), first_rollout())


def test_a_final_observation_that_is_a_tuple_is_padded():
    make = partial(toy_envs.vector, AutoresetMode.SAME_STEP, 2, partial(Scenes, "in a tuple"))
    train(None, spy := Spy(), env=make, **SMALL)
    assert spy.rows[-1]["episode/length"] == 7


@pytest.mark.parametrize("env", ["Scenes --data.critic_keys [roads]", "Watchers"])
def test_trained_weights_go_on_with_a_higher_limit_but_a_resume_does_not(capsys, env):
    options, path = f"{TINY} --data.env tests.toy_spaces.{env} --trainer.max_epochs 1", "run/checkpoints/last.ckpt"
    fit(f"{options} --data.max_items {MOST} --run_dir run")
    assert "data.max_items cannot change on a resume" in refusal(capsys, f"--ckpt_path {path} --data.max_items 9")
    fit(f"{options} --data.max_items 9 --init_from {path} --run_dir more --model.learning_rate 0")
    weights = [dict(load_agent(own).policy.named_parameters()) for own in (path, "more/checkpoints/last.ckpt")]
    assert_equal(*weights)
    if env != "Watchers":
        cli(f"test --ckpt_path {path} --episodes 1 --data.env_kwargs.count 9", code=2)
        cli(f"test --ckpt_path {path} --episodes 1 --data.env_kwargs.count 9 --data.max_items 9")
        few, many = (draw(SCENE, np.random.default_rng(0), count) for count in (MOST, 9))
        agent = load_agent(path, max_items=9)
        assert agent.value(few) == pytest.approx(load_agent(path).value(few), abs=1e-5) != agent.value(many)


def test_symmetry_is_given_the_items_of_an_observation_that_is_one_sequence():
    def mirror(seen):
        given.append(sorted(seen))
        return seen

    given = []
    symmetry = {"class_path": "symmetry", "init_args": {"observation": mirror, "action": torch.clone}}
    train(PPO(extra_losses={"symmetry": symmetry}), env=Scenes, env_kwargs={"name": "boxes"}, **SMALL)
    assert given[0] == ["@items", "@present"]


@pytest.mark.parametrize("method", ["ippo", "mappo", "happo"])
def test_several_agents_and_their_state_are_padded(method):
    train(model := PPO(), spy := Spy(), env=Watchers, multi_agent={"method": method}, **SMALL)
    assert ("@state/@present" in spy.batches[0][-1].step.obs) == (method != "ippo")
    agent, env = model.agent(), Watchers()
    observations, _ = env.reset(seed=0)
    del observations["crew_1"]
    assert agent.act(observations).keys() == agent.value(observations, env.state()).keys() == {"crew_0", "crew_2"}


def test_recorded_episodes_are_padded_and_can_be_imitated():
    options = (
        f"{TINY} --data.env tests.toy_spaces.Scenes --data.env_kwargs.name 'stacked dicts' --data.max_items {MOST}"
    )
    fit(f"{options} --run_dir run --trainer.max_epochs 1")
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 2 --record demos")
    fit(f"{options} --run_dir more --trainer.max_epochs 1 --data.demonstrations demos --data.replay.updates 1")
    assert "loss/sil" in rows("more")[0]
