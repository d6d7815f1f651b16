"""A large state is computed again, once a chunk. The reference is the same memory, recorded at every step."""

from functools import partial

import pytest
import torch
from gymnasium.vector import AutoresetMode
from pytorch_lightning import Callback

from lit_ppo import PPO, BadInput, BatchSource, RolloutSource, load_agent, minibatches
from lit_ppo.features.attention import Attention
from lit_ppo.support.trees import map_tensors, tensors_in
from lit_ppo.types import ReplayBatch
from tests import toy_envs, toy_games, toy_teams
from tests.helpers import Spy, as_numbers, train

SIZES = {"num_envs": 3, "rollout_steps": 13, "chunk_length": 5, "passes": 2, "num_minibatches": 2, "total_steps": 150}
EACH_PASS = {"estimator": {"class_path": "gae", "init_args": {"each_pass": True}}}
MIXED = {"env": toy_teams.Mixed, "critic_keys": ["secret"]}
REPLAY = {"admit": "all", "min_size": 1, "batch_size": 20, "updates": 2}


class Recorded(Attention):
    is_large = False


def frozen(memory, window=4, **model):
    """Neither weights nor statistics move, so a state that is computed later is the one that acted."""
    torch.manual_seed(0)
    memory = {"class_path": memory, "init_args": {"window": window, "heads": 2, "head_size": 3}}
    network = {"memory": memory, "memory_size": 6, "memory_layers": 2, "hidden_sizes": [4]}
    return PPO(learning_rate=0, normalize_observations=False, network=network, **model)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ({}, {"env": toy_envs.Picky}),
        ({}, {"env": toy_envs.Picky, "chunk_length": 1}),
        ({}, {"env": toy_envs.Picky, "value_batch_size": 2}),
        ({}, {"env": partial(toy_envs.vector, AutoresetMode.NEXT_STEP, 3, toy_envs.Picky)}),
        (EACH_PASS, {"env": toy_envs.Picky}),
        (EACH_PASS, {"env": toy_envs.Picky, "whole_episodes": True}),
        ({}, MIXED | {"multi_agent": {"method": "mappo"}}),
        ({}, MIXED | {"multi_agent": {"method": "happo"}, "whole_episodes": True}),
        ({}, {"env": toy_games.Brawl}),
    ],
)
def test_the_batches_equal_those_of_a_memory_that_is_recorded_at_every_step(model, data):
    def batches(memory):
        train(frozen(memory, **model), spy := Spy(), **SIZES | data)
        return as_numbers([own._replace(extras={}, memory_every=1) for epoch in spy.batches for own in epoch])

    ours, expected = batches(Attention), batches(Recorded)
    if data.get("whole_episodes"):  # what comes before an episode's first step differs, and is never read
        for (step, memory, *_), (_, other, *_) in zip(ours, expected, strict=True):
            unread = step[1][0] | ~step[2][0]
            memory[unread] = other[unread]
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-5)


def test_a_rollout_grows_with_the_window_only_once_a_chunk():
    def numbers(window):
        counted = []

        class Counting(RolloutSource):
            def collect(self, actor, steps):
                segments = super().collect(actor, steps)
                counted.append(sum(part.numel() for part in tensors_in(segments)))
                return segments

            def select(self, rollouts):
                counted.append(sum(part.numel() for part in tensors_in(rollouts)))
                return rollouts

        train(frozen(Attention, window), env=toy_envs.Picky, rollout_source=Counting, **SIZES | {"total_steps": 1})
        return torch.tensor(counted)

    place = 3 * 2 * 2 * 7  # envs x towers x layers x (key, value and flag)
    # A segment holds its first and its last state, and 13 steps make three chunks of up to 5.
    assert (numbers(14) - numbers(4)).tolist() == [10 * 2 * place, 10 * 3 * place]


@pytest.mark.parametrize(("length", "count", "shapes"), [(1, 20, [(5, 1)] * 9), (7, 2, [(10, 3)] * 2)])
def test_a_plugins_own_minibatches_start_where_the_memory_is_stored(length, count, shapes):
    class Again(BatchSource):
        max_batches = count

        def batches(self, rollout, generator):
            return minibatches(rollout, count, length, generator)

    data = SIZES | {"env": toy_envs.Picky, "batch_sources": {"again": Again}}
    train(model := frozen(Attention, normalize_values=False), spy := Spy(), **data)
    assert [batch.value.shape for batch in spy.batches[-1][4:]] == shapes
    for batch in spy.batches[-1][4:]:
        value, real = model.policy(batch.step, batch.memory).value, batch.step.active
        torch.testing.assert_close(value[real], batch.value[real])


def test_a_rollout_that_is_cut_without_regard_to_its_memory_is_refused():
    class Later(RolloutSource):
        def select(self, rollouts):
            return map_tensors(lambda part: part[1:], rollouts)

    with pytest.raises(BadInput, match="12 steps has 2 rows of memory, but needs one for every 5 steps"):
        train(frozen(Attention), env=toy_envs.Picky, rollout_source=Later, **SIZES)


class Replayed(Callback):
    """Keeps the value and the log-probability of each replayed step, by its return."""

    def __init__(self):
        self.steps, self.shapes = {}, set()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if isinstance(batch, ReplayBatch):
            output = module.policy(batch.step, batch.memory)
            distribution, value = output.distribution, output.value
            seen = sum(part.reshape(*value.shape, -1).sum(-1) for part in batch.step.obs.values())
            columns = torch.stack([seen, batch.returns, value, distribution.log_prob(batch.action)], -1)
            self.steps |= {key: rest for key, *rest in columns[batch.step.active].tolist()}
            self.shapes.add((len(value), value.shape[1] == len(batch.memory)))


@pytest.mark.parametrize("data", [{"env": toy_envs.Picky}, MIXED | {"multi_agent": {"method": "happo"}}])
def test_the_replay_holds_chunks_whose_steps_are_valued_as_when_they_were_played(data):
    everything = REPLAY | {"alpha": 0, "batch_size": 500, "updates": 1}
    spies, rows = [Replayed(), Replayed()], Spy()
    for memory, spy in zip((Attention, Recorded), spies, strict=True):
        train(frozen(memory), spy, rows, replay=everything, **SIZES | data)
    assert [spy.shapes for spy in spies] == [{(5, True)}, {(1, True)}] and len(spies[0].steps) > 100
    torch.testing.assert_close(spies[0].steps, spies[1].steps, atol=1e-4, rtol=1e-4)
    for name in ("sil/stored_steps", "sil/stored_episodes", "sil/best_return"):
        assert rows.rows[3][name] == rows.rows[-1][name]


@pytest.mark.parametrize("admit", ["all", "ranked"])
def test_a_full_replay_holds_one_state_for_each_chunk(admit):
    replay = REPLAY | {"capacity": 40, "admit": admit}
    trainer = train(frozen(Attention), env=toy_envs.Picky, replay=replay, **SIZES)
    rows = trainer.datamodule.collector.plugins["replay"].replay.steps
    assert rows["memory"].shape == (8, 2, 2, 4, 7) and rows["returns"].shape == (8, 5)


def test_a_ranked_replay_keeps_no_failure_for_the_success_beside_it():
    class Lottery(toy_envs.Counter):
        """A third of the episodes are wins of 3 steps, which show 1. The others take 7, and show 0."""

        def observe(self):
            if self.t == 0:
                self.wins = self.np_random.random() < 1 / 3
                self.length = 3 if self.wins else 7
            return float(self.wins)

        def reward(self, action):
            return float(self.wins)

    replay = REPLAY | {"capacity": 20, "min_size": 20, "admit": "ranked"}
    trainer = train(frozen(Attention), spy := Spy(), env=Lottery, replay=replay, **SIZES)
    assert isinstance(spy.batches[-1][-1], ReplayBatch)  # it is full, though with fewer steps than min_size
    rows = trainer.datamodule.collector.plugins["replay"].replay.steps
    assert rows["obs"]["obs"][rows["active"]].flatten().tolist() == [1] * 12


def test_a_chunks_priority_is_the_mean_over_its_real_steps():
    class Prioritize(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if isinstance(batch, ReplayBatch):
                batch.set_priorities(torch.where(batch.step.active, 3.0, 100.0))

    replay = REPLAY | {"alpha": 0, "batch_size": 500}
    trainer = train(frozen(Attention), Prioritize(), env=toy_envs.Picky, replay=replay, **SIZES)
    saved = trainer.datamodule.collector.plugins["replay"].replay.state_dict()
    assert not saved["steps"]["active"].all() and set(saved["priorities"].tolist()) == {3}


def test_an_agent_needs_no_trust_and_acts_from_its_cache_as_the_policy_does_on_a_chunk():
    trainer = train(model := frozen("attention"), spy := Spy(), env=toy_envs.Picky, **SIZES | {"chunk_length": 13})
    trainer.save_checkpoint("a.ckpt")
    agent, batch, values = load_agent("a.ckpt"), spy.batches[0][0], []
    for obs, first, mask in zip(batch.step.obs["obs"], batch.step.first, batch.step.action_mask, strict=True):
        if first[0]:
            agent.reset()
        values.append(agent.value(obs[0].numpy()))
        agent.act(obs[0].numpy(), {"action_mask": mask[0].numpy()})
    assert batch.step.first[1:, 0].any()
    assert values == pytest.approx(model.policy.raw_value(batch.step, batch.memory)[:, 0].tolist(), rel=1e-5, abs=1e-5)
