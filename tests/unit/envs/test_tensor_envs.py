import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import VectorWrapper

from examples.tensor_env import CartPole, Pendulum
from lit_ppo import BadInput, Roller
from lit_ppo.envs.restore import CannotRestore
from lit_ppo.envs.tensor_env import TensorVectorEnv
from lit_ppo.rollout.roller import Actor
from lit_ppo.rollout.tensor_roller import TensorRoller
from lit_ppo.support.errors import TrainingError
from tests.helpers import assert_equal, make_policy
from tests.toy_tensor_envs import Stairs


def make_roller(env, cls=TensorRoller, num_envs=3, memory=None):
    torch.manual_seed(0)
    policy = make_policy(env, memory=memory)
    options = {"seed": 1, "memory": policy.blank_memory(num_envs), "keep": True, "info_keys": {"height": "mean"}}
    return cls(TensorVectorEnv(env, num_envs), Actor(policy, torch.Generator().manual_seed(2)), **options)


@pytest.mark.parametrize(("env", "name"), [(CartPole(), "CartPole-v1"), (Pendulum(), "Pendulum-v1")])
def test_each_step_of_the_examples_equals_gymnasiums(env, name):
    segment, theirs = make_roller(env, num_envs=1).roll(450), gym.make(name)
    assert segment.ended.sum() >= 2 and env.action_space == theirs.action_space
    assert env.observation_space == theirs.observation_space
    assert env.max_episode_steps == theirs.spec.max_episode_steps
    for t, obs in enumerate(segment.step.obs["obs"][:, 0].double().numpy()):
        if segment.step.first[t]:
            theirs.reset()
        theirs.unwrapped.state = obs if len(obs) == 4 else np.array([math.atan2(obs[1], obs[0]), obs[2]])
        after, reward, *flags, _ = theirs.step(segment.action["action"][t, 0].numpy()[()])
        assert segment.next_obs["obs"][t, 0].numpy() == pytest.approx(after, abs=1e-5)
        assert segment.reward[t].item() == pytest.approx(reward, abs=1e-4)
        assert [segment.terminated[t].item(), segment.truncated[t].item()] == flags


@pytest.mark.parametrize(("env", "high"), [(CartPole(), [0.05] * 4), (Pendulum(), [math.pi, 1])])
def test_the_examples_start_uniformly_within_gymnasiums_bounds(env, high):
    states = env.reset(20_000, torch.Generator().manual_seed(0))
    states = (torch.stack(states, dim=1) if isinstance(states, tuple) else states) / torch.tensor(high)
    levels = torch.tensor([0.0, 0.25, 0.5, 1.0])
    expected = (2 * levels - 1)[:, None].expand(4, len(high))
    torch.testing.assert_close(states.quantile(levels, dim=0), expected, atol=0.03, rtol=0)


def test_episodes_end_reset_and_are_counted_as_by_a_slow_loop():
    segment = (roller := make_roller(Stairs(wind=0.5))).roll(43)
    obs, after, episodes = segment.step.obs, segment.next_obs, []
    for env in range(3):
        heights, total = [], 0.0
        for t in range(43):
            stair, climb = int(obs["stair"][t, env]), int(segment.action["climb"][t, env])
            assert segment.step.first[t, env] == (not heights) and (heights or stair < 2)
            assert segment.step.action_mask[t, env].tolist() == [stair + own <= 6 for own in range(3)]
            assert after["stair"][t, env] == stair + climb <= 6 and segment.cost[t, env] == (climb == 2)
            heights, total = [*heights, stair + climb], total + float(segment.reward[t, env])
            assert segment.terminated[t, env] == (heights[-1] == 6)
            assert segment.truncated[t, env] == (len(heights) == 5)
            if segment.ended[t, env]:
                episodes.append((t + 1, env, total, len(heights), np.mean(heights), heights[-1] == 6))
                heights, total = [], 0.0
    names = ("return", "length", "height", "success")
    found = [(own.ended_at, own.env, *map(own.stats.get, names)) for own in roller.episodes.kept]
    assert np.array(found) == pytest.approx(np.array(sorted(episodes)))
    assert segment.terminated.any() and (segment.truncated & ~segment.terminated).any()
    wind = after["place"] - obs["place"] - segment.action["lean"]
    assert wind.std() == pytest.approx(0.5, abs=0.08) and len(wind.unique()) > 250


@pytest.mark.parametrize("memory", [None, "gru", "attention"])
def test_blocks_of_steps_give_the_segments_of_the_ordinary_roller_and_the_two_may_alternate(memory):
    ordinary, in_blocks = (make_roller(Stairs(), cls, memory=memory) for cls in (Roller, TensorRoller))
    actor = in_blocks.policy
    for steps, is_wrapped in ((19, False), (4, True), (8, False), (1, False)):
        in_blocks.policy = (lambda *given: actor(*given)) if is_wrapped else actor
        assert_equal(in_blocks.roll(steps), ordinary.roll(steps))
    assert [own.stats for own in in_blocks.episodes.kept] == [own.stats for own in ordinary.episodes.kept]
    assert (in_blocks.env_steps, in_blocks.vector_steps) == (96, 32)


def test_an_env_that_works_in_place_does_not_change_what_was_recorded():
    class InPlace(Stairs):
        def step(self, state, action, noise):
            after, *rest = super().step(state, action, noise)
            for name in state:
                state[name].copy_(after[name])
            action["climb"].zero_()
            return state, *rest

    assert_equal(make_roller(InPlace()).roll(20), make_roller(Stairs()).roll(20))


def test_infos_are_matched_by_name_and_a_mask_may_come_at_only_some_steps():
    class Fickle(Stairs):
        def step(self, state, action, noise):
            *result, info = super().step(state, action, noise)
            return *result, dict(reversed(info.items())) if state["stair"][0] % 2 else info

        def action_masks(self, state):
            return None if (mask := super().action_masks(state)).all() else mask

    assert_equal(*(make_roller(env).roll(40)._replace(final_step=None) for env in (Fickle(), Stairs())))


@pytest.mark.parametrize(
    "cls", [TensorRoller, lambda envs, *given, **named: Roller(VectorWrapper(envs), *given, **named)]
)
def test_reset_options_reach_the_episodes_that_start_later_also_through_a_wrapper(cls):
    (roller := make_roller(Stairs(), cls)).roll(1)
    roller.reset_options = {"lowest": 3}
    step = roller.roll(20).step
    assert set(step.obs["stair"][step.first].tolist()) == {3, 4}


def test_a_saved_state_goes_on_exactly_and_one_of_another_size_is_refused():
    first, second = (make_roller(Stairs(wind=0.5), memory="gru") for _ in range(2))
    first.roll(11)
    second.load_state_dict(first.state_dict())
    for roller in (first, second):
        roller.policy = Actor(roller.policy.policy, torch.Generator())
    assert_equal(second.roll(20), first.roll(20))
    with pytest.raises(CannotRestore, match="another number of envs"):
        make_roller(Stairs(), num_envs=4).load_state_dict(first.state_dict())


def changed(method, change):
    return type("Changed", (Stairs,), {method: lambda self, *given: change(getattr(Stairs, method)(self, *given))})()


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("reset", lambda state: {name: part[:1] for name, part in state.items()}, "`count` rows"),
        ("step", lambda result: result[:2], r"must return \(state, reward, terminated\)"),
        ("step", lambda result: (result[0], 1.0, result[2]), "reward as a tensor"),
        ("step", lambda result: ({"stair": result[0]["stair"]}, *result[1:]), "but step gives {'stair'"),
        (
            "step",
            lambda result: (result[0] | {"stair": result[0]["stair"] / 1}, *result[1:]),
            "'stair': .torch.float32",
        ),
        ("step", lambda result: (result[0] | {"more": result[1]}, *result[1:]), "but step gives .*'more'"),
        ("step", lambda result: (*result[:3], result[2]), "set max_episode_steps"),
        ("step", lambda result: result if result[2].any() else result[:3], "the same infos at every step"),
        ("reset", lambda state: state | {"time": 0}, "but has the type int"),
        ("noise", lambda _: np.zeros(3), "noise must be tensors"),
        ("observe", lambda obs: obs | {"place": obs["place"].numpy()}, "observation must be tensors"),
        ("observe", lambda obs: obs | {"stair": obs["stair"] + 0.5 * (obs["stair"] == 6)}, "does not fit"),
        ("observe", lambda obs: obs | {"place": obs["place"].T}, "'place'"),
        ("action_masks", lambda mask: mask[:, :2], "has 2 entries"),
        ("action_masks", lambda mask: mask.float().log(), "tensor of booleans"),
    ],
)
def test_a_result_of_the_wrong_form_is_refused(method, change, message):
    with pytest.raises(BadInput, match=message):
        make_roller(changed(method, change)).roll(40)


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("observe", lambda obs: obs | {"place": obs["place"] / (obs["stair"][:, None] < 4)}, "inf in its"),
        ("observe", lambda obs: obs | {"place": obs["place"] / (obs["stair"][:, None] < 6)}, "last observation"),
        ("observe", lambda obs: obs | {"stair": obs["stair"].where(obs["stair"] != 4, 9)}, "is 9, which is not in"),
        ("step", lambda result: (result[0], result[1] / ~result[2], result[2]), "inf in its reward"),
        ("action_masks", lambda mask: mask & mask[:, 2:], "no legal choice"),
    ],
)
def test_a_bad_value_names_the_env_and_the_step_that_the_ordinary_roller_does(method, change, message):
    errors = []
    for cls in (Roller, TensorRoller):
        with pytest.raises(TrainingError, match=message) as error:
            make_roller(changed(method, change), cls).roll(40)
        errors.append(str(error.value))
    assert errors[0] == errors[1]
