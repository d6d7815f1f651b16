from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from lit_ppo import BadInput, Roller
from lit_ppo.envs.make import EnvMaker
from lit_ppo.rollout import recording
from lit_ppo.rollout.roller import Actor
from lit_ppo.rollout.tensor_roller import TensorRoller
from lit_ppo.support.errors import TrainingError
from tests import toy_envs, toy_simulators
from tests.helpers import assert_equal, make_policy
from tests.toy_tensor_envs import Stairs


class AsLongAsItsSeed(toy_envs.Counter):
    """Earns t + 1 and costs 0.5 at each step. Unseeded, an episode has 2 steps. `total` counts all its steps."""

    def reset(self, *, seed=None, options=None):
        self.length = seed or 2
        return super().reset(seed=seed)

    def info(self):
        return {"cost": 0.5}


def counting(step, memory):
    memory = torch.where(step.first, 0, memory) + 1
    return memory % 2, memory, {"age": memory}


def roller_of(envs, **options):
    return Roller(envs, counting, memory=torch.zeros(envs.num_envs, dtype=torch.long), keep=True, **options)


OURS = {
    "sync": lambda env: EnvMaker(env, {}).vector(3),
    "async": lambda env: EnvMaker(env, {}, vectorization="async", num_workers=2).vector(3),
}
GYMNASIUMS = {mode.name: lambda env, mode=mode: toy_envs.vector(mode, 3, env) for mode in AutoresetMode}


@pytest.mark.parametrize("kind", OURS | GYMNASIUMS)
def test_each_env_plays_one_episode_from_its_seed_and_the_rest_is_padding(kind):
    """150 steps make the recording grow twice."""
    lengths = [3, 150, 1]
    with closing((OURS | GYMNASIUMS)[kind](AsLongAsItsSeed)) as envs:
        segment = (roller := roller_of(envs)).roll_episodes(lengths)
        if kind in OURS:
            assert list(envs.get_attr("total")) == lengths
        time = torch.arange(1, 151)[:, None]
        active = time <= torch.tensor(lengths)
        assert_equal((segment.step.active, segment.step.first), (active, (time == 1).expand(-1, 3)))
        assert_equal(segment.terminated, time == torch.tensor(lengths))
        assert_equal((segment.reward, segment.cost), (1.0 * time * active, 0.5 * active))
        assert_equal(segment.extras["age"] * active, time * active)
        assert segment.next_obs["obs"][segment.ended].tolist() == [[1], [3], [150]]
        assert (roller.env_steps, roller.vector_steps) == (154, 150)
        found = [(episode.env, episode.reward, episode.length, episode.cost) for episode in roller.episodes.kept]
        assert found == [(2, 1, 1, 0.5), (0, 6, 3, 1.5), (1, 150 * 151 / 2, 150, 75)]

        after = roller.roll(2)
        assert segment.final_step.first.all() and after.extras["age"].tolist() == [[1] * 3, [2] * 3]
        assert [episode[:3] for episode in roller.episodes.kept[3:]] == [(3, 2, 1)] * 3


@pytest.mark.parametrize("kind", OURS)
def test_a_seed_gives_gymnasiums_start_whatever_was_played_before(kind):
    with closing(OURS[kind]("CartPole-v1")) as envs:
        (roller := roller_of(envs)).roll(5)
        segment = roller.roll_episodes(np.array([5, 9, 5]))
    starts = [gym.make("CartPole-v1").reset(seed=seed)[0].tolist() for seed in (5, 9, 5)]
    assert segment.step.obs["obs"][0].tolist() == starts
    assert sorted(episode.length for episode in roller.episodes.kept) == sorted(segment.step.active.sum(0).tolist())


@pytest.mark.parametrize("kind", OURS)
def test_a_saved_roller_goes_on_exactly(kind):
    with closing(OURS[kind]("CartPole-v1")) as envs, closing(OURS[kind]("CartPole-v1")) as others:
        original, copy = roller_of(envs), roller_of(others)
        original.roll_episodes([1, 2, 3])
        torch.save(original.state_dict(), "state")
        copy.load_state_dict(torch.load("state", weights_only=True))
        assert_equal(copy.roll_episodes(), original.roll_episodes())
        assert copy.episodes.kept == original.episodes.kept and copy.env_steps == original.env_steps


def test_a_tensor_env_starts_from_each_seed_and_its_later_steps_do_not_count():
    envs = EnvMaker(Stairs, {}).vector(8)
    roller = TensorRoller(envs, Actor(make_policy(Stairs()), torch.Generator().manual_seed(0)), keep=True)
    seeds = [4] * 4 + [5] * 4
    segment = roller.roll_episodes(seeds)
    starts = [Stairs().reset(1, torch.Generator().manual_seed(seed))["place"] for seed in seeds]
    assert_equal(segment.step.obs["place"][0], torch.cat(starts))
    lengths = segment.step.active.sum(0)
    assert len(lengths.unique()) > 1 and segment.ended[lengths - 1, torch.arange(8)].all() and segment.ended.sum() == 8
    assert (roller.env_steps, roller.episodes.total) == (lengths.sum(), 8)
    assert not segment.reward[~segment.step.active].any()
    assert roller.roll(3).step.first[0].all()


@pytest.mark.parametrize("simulator", [toy_simulators.IsaacLab, toy_simulators.Mjlab, toy_simulators.ManiSkill])
def test_a_simulator_plays_one_episode_in_each_env_but_takes_no_seed_for_each(simulator):
    envs = EnvMaker(simulator, {}).vector(16)
    roller = Roller(envs, lambda step, memory: (torch.full(envs.action_space.shape, 0.5), None, None), keep=True)
    with pytest.raises(BadInput, match="a seed for each env"):
        roller.roll_episodes(range(16))
    segment = roller.roll_episodes(3)
    episodes = sorted(roller.episodes.kept, key=lambda episode: episode.env)
    assert [episode.length for episode in episodes] == segment.step.active.sum(0).tolist()
    assert [episode.reward for episode in episodes] == pytest.approx(segment.reward.sum(0).tolist(), abs=1e-4)
    assert segment.ended.sum(0).tolist() == [1] * 16


def test_a_simulator_with_no_reset_is_refused_once_under_way_and_only_whole_episodes_are_recorded():
    envs = EnvMaker(toy_simulators.RslRl, {}).vector(16)
    roller = Roller(envs, lambda step, memory: (torch.zeros(16, 1), None, None), keep=True)
    roller.roll_episodes()
    roller.roll(toy_simulators.LIMIT)
    for episode in roller.episodes.kept:
        assert pytest.approx((episode.reward, episode.length), abs=1e-5) in envs.simulator.episodes
    with pytest.raises(BadInput, match="no reset"):
        roller.roll_episodes()


@pytest.mark.parametrize("seeds", [[1, 2], [1, 2, -3], [1, 2, 0.5], [1, 2, None]])
def test_bad_seeds_are_refused(seeds):
    with pytest.raises(BadInput, match="seeds"):
        roller_of(OURS["sync"]("CartPole-v1")).roll_episodes(seeds)


@pytest.mark.parametrize(
    ("name", "limit", "steps"), [("LONGEST_EPISODE", 100, 100), ("memory_limit", lambda: (100_000, ""), 128)]
)
def test_an_endless_episode_is_refused_and_the_roller_can_go_on(name, limit, steps, monkeypatch):
    monkeypatch.setattr(recording, name, limit)
    roller = roller_of(OURS["sync"](AsLongAsItsSeed))
    with pytest.raises(TrainingError, match=f"env 1 has not ended after {steps} steps"):
        roller.roll_episodes([1, 10**9, 1])
    assert roller.roll(2).reward.tolist() == [[1] * 3, [2] * 3]
