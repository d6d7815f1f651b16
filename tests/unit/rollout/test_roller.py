from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from lit_ppo import Roller
from lit_ppo.envs.make import EnvMaker
from lit_ppo.support.errors import BadInput, TrainingError
from lit_ppo.support.trees import index_tensors, map_tensors, tensors_in
from tests import toy_envs
from tests.helpers import assert_equal

MODES = pytest.mark.parametrize("mode", list(AutoresetMode))


def idle(step, memory):
    return torch.zeros(len(step.first), dtype=torch.long), memory, None


def counting(step, memory):
    """Its memory is the number of steps that it has taken in this episode."""
    memory = torch.where(step.first, 0, memory) + 1
    return memory % 2, memory, {"seen": memory}


def make(env=toy_envs.Counter, policy=idle, env_kwargs=None, **options):
    return Roller(EnvMaker(env, env_kwargs or {}).vector(2), policy, **options)


@MODES
@pytest.mark.parametrize("truncate", [False, True])
def test_every_reset_mode_gives_the_same_real_transitions(mode, truncate):
    roller = Roller(toy_envs.vector(mode, truncate=truncate), idle)
    steps = 8 if mode is AutoresetMode.NEXT_STEP else 6
    segment = roller.roll(steps)
    real = segment.step.active[:, 0]
    assert segment.step.obs["obs"][real, 0, 0].tolist() == [0, 1, 2] * 2
    assert segment.reward[real, 0].tolist() == [1, 2, 3] * 2 and not segment.reward[~real].any()
    assert segment.step.first[real, 0].tolist() == [True, False, False] * 2
    assert segment.ended[real, 0].tolist() == [False, False, True] * 2
    assert segment.truncated.any() == truncate and segment.terminated.any() != truncate
    assert segment.ended_obs["obs"].flatten().tolist() == [3] * 4
    assert (roller.vector_steps, roller.env_steps, roller.episodes.total) == (steps, 12, 4)
    assert [episode[:4] for episode in roller.episodes.recent] == [(6, 3, 0, {"t": 3})] * 4


@MODES
def test_the_policy_sees_what_is_recorded_and_always_in_one_layout(mode):
    seen, layouts = [], set()

    def watching(step, memory):
        seen.append(map_tensors(torch.clone, step))
        layouts.add(tuple((part.shape, part.stride(), part.dtype, part.is_contiguous()) for part in tensors_in(step)))
        return idle(step, memory)

    lengths = iter([2, 5])
    segment = Roller(toy_envs.vector(mode, env=lambda: toy_envs.Counter(next(lengths))), watching).roll(12)
    assert_equal(seen, [index_tensors(segment.step, t) for t in range(12)])
    starts = [0, 3, 6, 9] if mode is AutoresetMode.NEXT_STEP else [0, 2, 4, 6, 8, 10]
    assert segment.step.first[:, 0].nonzero().flatten().tolist() == starts
    assert layouts == {(((2, 1), (1, 1), torch.float32, True), *[((2,), (1,), torch.bool, True)] * 2)}


def test_an_action_that_requires_a_gradient_reaches_the_env():
    action = torch.full((2, 1), 0.5, requires_grad=True)
    segment = make("Pendulum-v1", lambda step, memory: (action, memory, None)).step()
    assert segment.action["action"].tolist() == [[[0.5], [0.5]]]


@MODES
def test_costs_line_up_with_their_actions_in_every_reset_mode(mode):
    class FloatCost(toy_envs.Counter):
        def info(self):
            return {"cost": self.t / 2}

    roller = Roller(toy_envs.vector(mode, env=FloatCost), idle)
    segment = roller.roll(5)
    assert segment.cost[segment.step.active[:, 0], 0].tolist()[:4] == [0.5, 1, 1.5, 0.5]
    assert roller.episodes.recent[0].cost == 3


@pytest.mark.parametrize("six_values", [False, True])
def test_costs_come_from_the_info_or_a_six_value_step(six_values):
    lengths = iter([2, 4])
    segment = make(lambda: toy_envs.Costly(next(lengths), six_values)).roll(4)
    assert segment.cost.T.tolist() == [[0, 0.5, 0, 0.5], [0, 0.5, 1, 1.5]]


def test_an_env_that_reuses_its_buffer_keeps_its_last_observation():
    class Reusing(toy_envs.Counter):
        def observe(self):
            self.buffer = getattr(self, "buffer", np.zeros(1, np.float32))
            self.buffer[0] = self.t
            return self.buffer

    segment = make(Reusing).roll(4)
    assert segment.step.obs["obs"][:, 0, 0].tolist() == [0, 1, 2, 0]
    assert segment.ended_obs["obs"].flatten().tolist() == [3, 3]


def test_memory_and_unfinished_episodes_carry_across_calls():
    roller = make(policy=counting, memory=torch.tensor([9, 9]))
    first, second, third = roller.roll(2), roller.step(), roller.roll(2)
    assert torch.cat([s.extras["seen"][:, 0] for s in (first, second, third)]).tolist() == [1, 2, 3, 1, 2]
    assert first.action["action"][:, 0].tolist() == [1, 0]
    assert (first.start_memory.tolist(), first.final_memory.tolist()) == ([9, 9], [2, 2])
    assert_equal(second.start_memory, first.final_memory)
    assert (first.final_step.obs["obs"].tolist(), first.final_step.first.tolist()) == ([[2], [2]], [False, False])
    assert second.final_step.first.all()
    assert [(episode.reward, episode.length) for episode in roller.episodes.recent] == [(6, 3)] * 2


def test_keyword_arguments_reach_the_policy_and_nested_extras_are_copied():
    buffer = np.zeros(2)

    def policy(step, memory, steps):
        buffer[:] += steps
        return [0, 1], memory, {"a": {"b": buffer, "c": {"d": 7}}}

    extras = make(policy=policy).roll(3, steps=5).extras
    assert {name: value.tolist() for name, value in extras.items()} == {
        "a/b": [[5, 5], [10, 10], [15, 15]],
        "a/c/d": [7] * 3,
    }


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ([{"x": torch.zeros(2)}, {"x": torch.zeros(2).long()}], r"'x' changed.*float32.*int64"),
        ([{"x": 1}, {"y": 1}], "changed.*absent"),
        ([{"reward": 1}], "'reward' clashes"),
        ([{"a/b": 1, "a": {"b": 2}}], "'a/b' clashes"),
    ],
)
def test_bad_extras_are_an_error(extras, message):
    remaining = iter(extras)
    roller = make(policy=lambda step, memory: ([0, 0], memory, next(remaining)))
    with pytest.raises(BadInput, match=message):
        for _ in extras:
            roller.step()


def test_an_action_of_the_wrong_shape_is_an_error():
    with pytest.raises(BadInput, match=r"'action' of shape \(2,\), but gave \(\)"):
        make(policy=lambda step, memory: (0, memory, None)).step()


def test_the_three_records_fill_and_clear_on_their_own():
    lengths = iter([1, 2])
    roller = make(lambda: toy_envs.Counter(next(lengths)), window=2, per_env=True, keep=True)
    roller.roll(4)
    episodes = roller.episodes
    assert [(episode.env, episode.ended_at) for episode in episodes.recent] == [(0, 4), (1, 4)]
    assert {env: [episode.reward for episode in own] for env, own in episodes.per_env.items()} == {
        0: [1] * 4,
        1: [3] * 2,
    }
    assert [episode.env for episode in episodes.kept] == [0, 0, 1, 0, 0, 1]
    for record in (episodes.recent, episodes.per_env, episodes.kept):
        record.clear()
    roller.step()
    assert (len(episodes.recent), len(episodes.per_env[0]), len(episodes.kept), episodes.total) == (1, 1, 1, 7)


def test_the_optional_records_are_off_and_the_window_holds_100():
    (roller := make()).roll(300)
    assert (len(roller.episodes.recent), roller.episodes.per_env, roller.episodes.kept) == (100, {}, [])


@pytest.mark.parametrize("value", ["NaN", "inf"])
@pytest.mark.parametrize(("field", "at"), [("reward", 3), ("cost", 3), ("observation", 3), ("observation", 5)])
def test_a_value_that_is_not_finite_names_env_step_and_field(field, at, value):
    envs = iter([toy_envs.Counter(), toy_envs.Faulty(field, at, value)])
    with pytest.raises(TrainingError, match=f"Env 1 returned {value} in its (last )?{field} at step {at}"):
        make(lambda: next(envs)).roll(8)


def test_a_vector_env_that_gives_final_observations_resets_in_the_same_step_without_saying_so():
    declared, silent = toy_envs.vector(AutoresetMode.SAME_STEP), toy_envs.vector(AutoresetMode.SAME_STEP)
    silent.metadata = {}
    expected = Roller(declared, idle).roll(12)
    assert expected.ended.any()
    assert_equal(Roller(silent, idle).roll(12), expected)


def test_a_vector_env_that_gives_final_observations_and_claims_next_step_reset_is_refused():
    envs = toy_envs.vector(AutoresetMode.SAME_STEP)
    envs.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    with pytest.raises(BadInput, match="autoreset_mode"):
        Roller(envs, idle).roll(12)


def test_worker_processes_give_the_same_segment():
    segments = []
    for vectorize in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv):
        envs = vectorize([partial(gym.make, "CartPole-v1")] * 2)
        segments.append(Roller(envs, idle, seed=1).roll(30))
        envs.close()
    assert segments[0].ended.any()
    assert_equal(*segments)


def test_its_state_holds_memory_counters_and_records():
    original, copy = (
        make("CartPole-v1", counting, seed=seed, memory=torch.zeros(2).long(), keep=True) for seed in (1, 2)
    )
    original.roll(70)
    torch.save(original.state_dict(), "state")
    copy.load_state_dict(torch.load("state", weights_only=True))
    assert_equal(copy.roll(70), original.roll(70))
    assert copy.episodes.kept == original.episodes.kept and copy.env_steps == 280
