"""Plug-ins together with memory, whole episodes and teams."""

import math

import pytest
import torch
from gymnasium.vector import AutoresetMode
from pytorch_lightning import seed_everything
from torch import nn

from lit_ppo import PPO, BadInput, BatchSource, LossTerm, RewardSignal, RolloutDataModule, RolloutSource
from lit_ppo.support.errors import TrainingError
from tests import toy_envs, toy_teams
from tests.helpers import Spy, assert_equal, make_trainer, train

ONCE = {"num_envs": 1, "passes": 1, "num_minibatches": 1, "total_steps": 1}
RAW = {"normalize_observations": False, "normalize_values": False, "network": {"hidden_sizes": []}}
NEXT_STEP = {"env": toy_envs.vector, "env_kwargs": {"mode": AutoresetMode.NEXT_STEP, "truncate": True}}
SETUPS = {
    "plain": (None, {"env": toy_envs.Picky}),
    "memory": ("gru", {"env": toy_envs.Picky}),
    "whole episodes": ("lstm", {"env": toy_envs.Picky, "whole_episodes": True}),
    "mappo": ("gru", {"env": toy_teams.Mixed}),
    "happo": (None, {"env": toy_teams.Mixed, "multi_agent": {"method": "happo"}}),
    "happo on whole episodes": (
        None,
        {"env": toy_teams.Mixed, "multi_agent": {"method": "happo"}, "whole_episodes": True},
    ),
}


class Bonus(RewardSignal):
    """Pays the same at every step."""

    def __init__(self, pays=1.0, **attributes):
        super().__init__()
        self.pays = pays
        vars(self).update(attributes)

    def reward(self, segment):
        return torch.full_like(segment.reward, self.pays)


def bonus(**arguments):
    return {"bonus": {"class_path": Bonus, "init_args": arguments}}


class ZeroCritic(Spy):
    def on_fit_start(self, trainer, module):
        module.policy.value_head.weight.data.zero_()


@pytest.mark.parametrize(("memory", "data"), [*SETUPS.values(), (None, NEXT_STEP)], ids=[*SETUPS, "filler steps"])
def test_estimating_at_each_pass_changes_nothing_while_the_weights_stay_the_same(memory, data):
    def run(each_pass):
        seed_everything(0)
        estimator = {"class_path": "gae", "init_args": {"each_pass": each_pass}}
        options = {"normalize_values": False, "network": {"memory": memory, "hidden_sizes": [8]}}
        # Where the queue splits an episode, a new estimate has to bootstrap. Two episodes of 7 steps avoid that.
        steps = 7 if data.get("whole_episodes") else 5
        sizes = {"num_envs": 2, "rollout_steps": steps, "passes": 2, "num_minibatches": 1, "total_steps": 1}
        train(PPO(learning_rate=0, estimator=estimator, signals=bonus(), **options), spy := Spy(), **data, **sizes)
        return [[part[batch.step.active] for part in (batch.advantage, batch.target)] for batch in spy.batches[0]]

    torch.testing.assert_close(run(each_pass=True), run(each_pass=False), atol=1e-4, rtol=1e-4)


def test_estimating_at_each_pass_follows_the_critic():
    class Rising(ZeroCritic):
        def on_train_batch_end(self, trainer, module, *_):
            module.policy.value_head.bias.data += 2

    model = PPO(learning_rate=0, estimator={"class_path": "gae", "init_args": {"each_pass": True}}, **RAW)
    data = ONCE | {"rollout_steps": 4, "chunk_length": 4, "passes": 2, "gamma": 0.5, "gae_lambda": 0}
    train(model, spy := Rising(), env=toy_envs.Counter, **data)
    # The rewards are 1, 2, 3 and 1, and the third step ends an episode.
    assert [batch.target.flatten().tolist() for batch in spy.batches[0]] == [[1, 2, 3, 1], [2, 3, 3, 2]]


@pytest.mark.parametrize(
    ("attributes", "returns"),
    [
        ({}, [1.5, 1, 1.5, 1]),
        ({"value_head": True}, [1.5, 1, 1.5, 1]),
        ({"value_head": True, "gamma": 1.0}, [2, 1, 2, 1]),
        ({"value_head": True, "episodic": False}, [1.875, 1.75, 1.5, 1]),
    ],
)
def test_a_signal_enters_the_advantage_but_no_logged_return_and_no_replay(attributes, returns):
    model = PPO(learning_rate=0, signals=bonus(weight=3.0, **attributes), **RAW)
    data = ONCE | {"rollout_steps": 4, "chunk_length": 4, "gamma": 0.5, "gae_lambda": 1, "normalize_advantages": False}
    train(model, spy := ZeroCritic(), env=toy_envs.Constant, env_kwargs={"length": 2, "pays": 0}, replay={}, **data)
    ((batch,),), (row,) = spy.batches, spy.rows
    assert (batch.advantage.flatten() / 3).tolist() == returns
    assert (row["signal/bonus"], row["episode/return"], row["sil/stored_steps"]) == (1, 0, 0)


def test_a_signal_of_the_wrong_shape_or_with_a_nan_is_named():
    class Flat(RewardSignal):
        def reward(self, segment):
            return segment.reward.flatten()

    with pytest.raises(BadInput, match=r"model.signals.flat must give a reward of \[T, B\] = \[4, 1\], not \[4\]"):
        train(PPO(signals={"flat": Flat}), rollout_steps=4, **ONCE)
    with pytest.raises(TrainingError, match=r"model\.signals\.bonus gave a reward of NaN"):
        train(PPO(signals=bonus(pays=math.nan)), rollout_steps=4, **ONCE)


class Asking(LossTerm):
    columns = ("next_obs", "reward", "terminated", "t")

    def forward(self, batch, output, policy):
        return torch.zeros(())


@pytest.mark.parametrize("whole_episodes", [False, True])
@pytest.mark.parametrize("with_teams", [False, True])
def test_the_columns_that_a_term_asks_for_belong_to_its_steps(with_teams, whole_episodes):
    class Timed(toy_teams.Crew):
        def info(self, i):
            return {"t": self.t} if i == 0 else {}

    env = {"env": Timed, "env_kwargs": {"spans": [(0, 3), (0, 2)]}} if with_teams else {"env": toy_envs.Counter}
    data = {"num_envs": 2, "rollout_steps": 4, "passes": 1, "total_steps": 24, "whole_episodes": whole_episodes}
    train(PPO(extra_losses={"asking": Asking}), spy := Spy(), **env, **data)
    assert len(spy.batches) == 3
    for batch in (batch for epoch in spy.batches for batch in epoch):
        active, obs, extras = batch.step.active, batch.step.obs["obs"], batch.extras
        agent, t = obs[..., 0] * with_teams, obs[..., -1] + 1
        assert_equal(extras["reward"][active], ((agent + 1) * t)[active])
        assert_equal(extras["t"][active], t[active])
        assert_equal(extras["terminated"][active], (t == 3 - agent)[active])
        going_on = active & ~extras["terminated"]
        assert_equal(extras["next_obs"]["obs"][..., -1][going_on], t[going_on])


class Counting(RolloutSource):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def collect(self, actor, steps):
        self.steps += steps
        return super().collect(actor, steps)

    def metrics(self):
        return {"counted": self.steps}


class Pulling(BatchSource):
    """Pulls a weight of its own towards the number of segments that it has seen."""

    max_batches = 2

    def __init__(self, batches=2):
        super().__init__()
        self.count, self.seen, self.weight = batches, 0, nn.Parameter(torch.zeros(()))

    def add(self, segment):
        self.seen += 1

    def batches(self, rollout, generator):
        yield from [self.seen] * self.count

    def loss(self, batch):
        return (self.weight - batch) ** 2


@pytest.mark.parametrize(("memory", "data"), SETUPS.values(), ids=SETUPS)
def test_plugins_of_both_sides_train_and_resume_exactly(memory, data):
    def fit(ckpt_path=None, **trainer):
        seed_everything(0)
        model = PPO(
            network={"memory": memory, "hidden_sizes": [8]},
            signals=bonus(value_head=True, episodic=False),
            schedules={"signals.bonus.weight": {"end": 0.5}, "entropy_coef": {"end": 0.1}},
            ewma={"advantage_decay": 0.5},
        )
        sources = {
            "rollout_source": Counting,
            "batch_sources": {"pull": Pulling},
            "replay": {"min_size": 1, "updates": 1},
        }
        sizes = {"num_envs": 2, "rollout_steps": 5, "passes": 1, "num_minibatches": 1, "total_steps": 30}
        datamodule = RolloutDataModule(normalize_rewards=True, **data, **sources, **sizes)
        (trainer := make_trainer(**trainer)).fit(model, datamodule=datamodule, ckpt_path=ckpt_path)
        return trainer

    whole = fit()
    fit(max_epochs=1).save_checkpoint("paused.ckpt")
    resumed = fit("paused.ckpt")
    assert_equal(resumed.lightning_module.state_dict(), whole.lightning_module.state_dict())
    assert resumed.callback_metrics["counted"] == whole.callback_metrics["counted"] > 0
    assert all(weight > 0 for weight in whole.lightning_module.source_weights.values())


def test_a_batch_source_that_yields_more_than_it_declares_is_refused():
    with pytest.raises(BadInput, match=r"data\.batch_sources\.pull yields more batches .* max_batches = 2"):
        train(batch_sources={"pull": {"class_path": Pulling, "init_args": {"batches": 3}}}, rollout_steps=4, **ONCE)


@pytest.mark.parametrize("whole_episodes", [False, True])
def test_a_rollout_source_that_returns_no_segment_is_refused(whole_episodes):
    class Forgetful(RolloutSource):
        def collect(self, actor, steps):
            super().collect(actor, steps)

    with pytest.raises(BadInput, match=r"data\.rollout_source must return a list of Segments .* not NoneType"):
        train(rollout_source=Forgetful, whole_episodes=whole_episodes, rollout_steps=4, **ONCE)


@pytest.mark.parametrize("method", ["mappo", "happo"])
def test_teams_train_from_the_queue_in_epochs_in_which_no_episode_ends(method):
    """The first epoch queues two episodes of 7 steps, which last for seven epochs."""
    model = PPO(network={"memory": "gru", "memory_size": 4}, signals=bonus(), lagrangian={"cost_limit": 99})
    data = ONCE | {"num_envs": 2, "rollout_steps": 1, "total_steps": 8, "chunk_length": 1, "normalize_rewards": True}
    options = {"multi_agent": {"method": method}, "replay": {"admit": "all", "min_size": 1, "updates": 1}}
    train(model, spy := Spy(), env=toy_teams.Mixed, whole_episodes=True, **data, **options)
    assert [row["env_steps"] for row in spy.rows] == [2, 4, 6, 8]
    assert {row["sil/stored_steps"] for row in spy.rows} == {2 * (7 if method == "happo" else 7 + 4 + 4 + 7)}
    assert all(math.isfinite(value) for row in spy.rows for value in row.values())


def test_adam_takes_a_plugins_complex_weights():
    class Complex(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor(1 + 1j))

        def forward(self, batch, output, policy):
            return self.weight.abs()

    train(
        PPO(learning_rate=0.1, max_grad_norm=None, extra_losses={"own": (term := Complex())}), rollout_steps=4, **ONCE
    )
    assert term.weight.item() == pytest.approx(0.9 + 0.9j, abs=1e-4)  # Adam's first step is as long as its rate


def test_a_scheduled_ewma_decay_is_the_one_that_is_used():
    model = PPO(ewma={"decay": 0.5}, schedules={"ewma.decay": {"end": 0.0}})
    train(model, rollout_steps=4, **ONCE | {"total_steps": 8})
    assert model.proximal.by_team[""].total.item() == 1 + 0.25 * (1 + 0.5)


@pytest.mark.parametrize("key", ["global_step", "value_clip", "anneal", "ewma.delay"])
def test_a_schedule_for_anything_but_a_number_that_can_be_set_is_refused(key):
    with pytest.raises(BadInput, match=f"model.{key} is not a number that can be scheduled"):
        train(PPO(ewma={}, schedules={key: "linear"}), rollout_steps=4, **ONCE)


def test_info_keys_are_reduced_over_the_agents_and_a_missing_one_gets_one_warning(caplog):
    class Reporting(toy_teams.Crew):
        def info(self, i):
            return {"fuel": i + 1, "height": (i + 1) * self.t, "is_success": i == 0}

    data = ONCE | {"rollout_steps": 2, "total_steps": 4, "info_keys": {"fuel": "sum", "height": "last", "typo": "sum"}}
    row = train(env=Reporting, env_kwargs={"spans": [(0, 2)] * 2}, **data).callback_metrics
    assert [row[f"episode/{key}"] for key in ("fuel", "height", "success")] == [2 * 3, (2 + 4) / 2, 0.5]
    assert [text for text in caplog.messages if "No env" in text] == [
        "No env has given info['typo'] so far. Is its name right?"
    ]
