"""The `count` and `rnd` signals, and self-imitation's scale."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode
from pytorch_lightning import Callback, seed_everything

from lit_ppo import PPO, ReplayBatch, Roller
from lit_ppo.features.exploration import RND
from tests import toy_envs
from tests.helpers import TINY, Spy, attach, checkpoint, fit, make_policy, refusal, rows, train

ONE_EPOCH = {"num_envs": 2, "rollout_steps": 4, "passes": 1, "num_minibatches": 1, "total_steps": 8}


class Corridor(toy_envs.Counter):
    """Of four actions, one leads on, and which one differs from place to place. It pays only at the far end."""

    observation_space, action_space = Discrete(13), Discrete(4)

    def __init__(self, pays=1.0):
        super().__init__(length=16)
        self.pays = pays

    def observe(self):
        self.place = self.place if self.t else 0
        return np.int64(self.place)

    def reward(self, action):
        self.place = min(self.place + 1, 12) if action == self.place * 3 % 4 else max(self.place - 1, 0)
        return self.pays * (self.place == 12)


class BackAndForth(toy_envs.Counter):
    observation_space = Discrete(3)

    def observe(self):
        return np.int64([0, 1, 0, 2, 1][self.t])

    def reward(self, action):
        return 0.0


def test_the_count_bonus_equals_a_worked_example():
    class Advantages(PPO):
        def standardize(self, rollouts, stats):
            self.targets_seen = rollouts[""].target
            return super().standardize(rollouts, stats)

    # Both envs go from 0 to 1, 0, 2 and 1. So 1 has four visits and 2 has two, and each is paid once.
    model = Advantages(signals={"count": {"weight": 3}})
    trainer = train(model, env=BackAndForth, env_kwargs={"length": 4}, gamma=0, **ONE_EPOCH)
    assert model.targets_seen.T.tolist() == [pytest.approx([3 / 2, 0, 3 / 2**0.5, 0], abs=1e-6)] * 2
    assert trainer.callback_metrics["signal/count"] == pytest.approx((1 / 2 + 1 / 2**0.5) / 4)


@pytest.mark.parametrize(
    ("table", "truncate", "others", "is_informative"),
    [
        ([0, 0], False, {}, False),
        ([-1, -1], True, {}, False),
        ([-1, -1], False, {}, True),
        ([0, 1], True, {}, True),
        ([0, 0], False, {"other": "count"}, True),
    ],
)
def test_the_rewards_advantage_counts_only_once_the_reward_tells_paths_apart(table, truncate, others, is_informative):
    class Pays(toy_envs.Counter):
        def reward(self, action):
            return float(table[self.t % 2])

    class Advantages(PPO):
        def standardize(self, rollouts, stats):
            self.plain = rollouts[""]
            self.mixed = super().standardize(rollouts, stats)
            return self.mixed

    model = Advantages(signals={"count": {"relative_weight": 0.25}, **others})
    train(model, env=Pays, env_kwargs={"truncate": truncate}, **ONE_EPOCH)
    plain, own = (
        (raw - raw.mean()) / raw.std() for raw in (model.plain.advantage, model.plain.signals["count"].advantage)
    )
    weight = 0.25 * (1 - 0.8 * (1 - 0.95**2)) if 1 in table else 0.25  # two episodes have ended
    expected = plain + weight * own if is_informative else own
    torch.testing.assert_close(model.mixed[""].advantage, expected)


@pytest.mark.parametrize("signal", ["{count: count}", "{count: {relative_weight: 1}}", "{rnd: rnd}"])
def test_a_bonus_is_in_no_return_no_evaluation_and_no_replay(signal):
    fit(f"{TINY} --data.env {__name__}.BackAndForth --model.signals '{signal}' --config overlays/sil --run_dir run")
    last = rows("run")[-1]
    assert last.get("signal/count", last.get("signal/rnd")) > 0
    assert last["episode/return"] == last["eval/return"] == last["sil/stored_steps"] == 0
    assert checkpoint("run", "best")["policy"]


@pytest.mark.parametrize(
    ("signals", "pays", "is_found"),
    [
        ({}, 1, False),
        ({"count": {"weight": 0.1}}, 1, True),
        ({"count": {"relative_weight": 0.5}}, 1e3, True),
        ({"rnd": "rnd"}, 1, True),
    ],
)
def test_a_bonus_finds_a_reward_that_chance_does_not(signals, pays, is_found):
    seed_everything(0)
    model = PPO(3e-3, anneal=False, entropy_coef=0.01, signals=signals)
    data = {"num_envs": 16, "rollout_steps": 32, "passes": 4, "num_minibatches": 2, "total_steps": 25 * 512}
    trainer = train(model, env=Corridor, env_kwargs={"pays": pays}, **data)
    assert (trainer.callback_metrics["episode/return"] > pays) == is_found


def test_rnd_divides_the_error_by_the_deviation_of_its_return_which_runs_across_episodes_and_rollouts():
    signal = attach(RND(gamma=0.5), "rnd", policy := make_policy(toy_envs.Counter))
    roller, returns, total = Roller(toy_envs.vector(AutoresetMode.DISABLED, 1), policy.act), [], 0
    signal.reward(roller.roll(3))  # its statistics are dropped
    for count in (1, 2):
        with torch.no_grad():
            reward = signal.reward(roller.roll(6)).flatten()
            inputs = (torch.tensor([[1.0], [2], [3]] * 2) - 2) / (2 / 3) ** 0.5  # the next observations, standardised
            errors = (signal.predictor(inputs) - signal.target(inputs)).square().mean(1)
        returns += [total := error + 0.5 * total for error in errors.tolist()]
        assert len(returns) == 6 * count
        assert reward.tolist() == pytest.approx((errors / np.std(returns)).tolist(), rel=1e-4)


def test_rnd_trains_its_predictor_and_never_its_target():
    class Before(Callback):
        def on_fit_start(self, trainer, module):
            self.weights = {name: own.clone() for name, own in module.signals.named_parameters()}

    model = PPO(signals={"rnd": "rnd"}, optimizer="AdamW")
    train(model, before := Before(), spy := Spy(), env=toy_envs.Counter, **ONE_EPOCH | {"total_steps": 320})
    for name, weight in model.signals.named_parameters():
        assert torch.equal(weight, before.weights[name]) == ("target" in name)
    assert spy.rows[-1]["loss/rnd"] < spy.rows[1]["loss/rnd"] / 2


@pytest.mark.parametrize("normalize_values", [False, True])
@pytest.mark.parametrize("normalize_rewards", [False, True])
@pytest.mark.parametrize("pays", [0.01, 1, 500])
def test_self_imitation_weighs_steps_alike_in_any_units(normalize_values, normalize_rewards, pays):
    class Pays(toy_envs.PaysAtTheEnd):
        def reward(self, action):
            return pays * super().reward(action)

    class Weights(PPO):
        def sil_loss(self, batch):
            policy = self.policy  # its critic is made to expect 0.3 of the reward
            policy.value_head.weight.data.zero_()
            policy.value_head.bias.data.fill_(policy.value_normalizer(0.3 * pays / policy.reward_normalizer.std))
            loss = super().sil_loss(batch._replace(set_priorities=(found := []).append))
            self.by_step = dict(zip(batch.step.obs["obs"].flatten().tolist(), found[0].flatten().tolist(), strict=True))
            return loss

    data = {"gamma": 0.5, "normalize_rewards": normalize_rewards, "replay": {"min_size": 1, "alpha": 0}}
    train(model := Weights(normalize_values=normalize_values), env=Pays, **data, **ONE_EPOCH)
    assert model.by_step == pytest.approx({0: 0, 1: 0.5 - 0.3, 2: 1 - 0.3}, abs=1e-5)


@pytest.mark.parametrize(("admit", "imitates"), [("all", False), ("ranked", True)])
def test_before_any_reward_only_ranking_imitates_and_the_critics_noise_sets_no_scale(admit, imitates):
    data = {"env": BackAndForth, "env_kwargs": {"truncate": True}, "replay": {"min_size": 1, "admit": admit}}
    train(PPO(), spy := Spy(), **data, **ONE_EPOCH)
    assert spy.batches[0][-1].returns.any() and isinstance(spy.batches[0][-1], ReplayBatch)
    assert (spy.rows[0]["sil/valid_samples"], spy.rows[0]["sil/advantage"]) == ((6, 1) if imitates else (0, 0))


@pytest.mark.parametrize(
    ("signal", "cause"),
    [
        ("{count: {weight: -1}}", "weight must be a number of at least 0"),
        ("{count: {bits: 0}}", "bits must be a whole number"),
        ("{count: {table_size: 1e12}}", "table_size must be a whole number"),
        ("{count: {wieght: 1}}", "wieght"),
        ("{rnd: {gamma: 2}}", "rnd signal's gamma"),
        ("{bonus: cuont}", "Did you mean count?"),
    ],
)
def test_bad_settings_are_refused(signal, cause, capsys):
    assert cause in refusal(capsys, f"--model.signals '{signal}'")
