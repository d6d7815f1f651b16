from pathlib import Path

import psutil
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode
from pytorch_lightning import Callback

from lit_ppo import PPO, Roller, load_agent
from lit_ppo.core.types import Batch, ReplayBatch
from lit_ppo.replay.sil_buffer import SILBuffer, ReplayConfig
from lit_ppo.algorithms.targets import Targets
from tests import toy_envs
from tests.helpers import TINY, Spy, checkpoint, fit, make_policy, refusal, rows, train

SIL = f"{TINY} --run_dir run --data.replay.min_size 1 --data.replay.updates 2"
RESUME = "--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 6"


def gathered(envs, rollouts, steps, slope=0.0, gamma=0.5, sign_rewards=False, policy=None, **config):
    """The critic outputs `slope` x the observation."""
    policy = policy or make_policy(toy_envs.Counter, hidden_sizes=[])
    policy.value_head.weight.data.fill_(slope)
    imitation = SILBuffer(ReplayConfig(min_size=1, **config), Targets(policy, gamma, 1, False, 99, sign_rewards), {})
    roller = Roller(envs, policy.act)
    for _ in range(rollouts):
        imitation.add(roller.roll(steps))
    return imitation


def stored(imitation):
    steps = imitation.replay.steps
    return list(zip(steps["obs"]["obs"].flatten().tolist(), steps["returns"].tolist(), strict=True))


def one(env=toy_envs.Counter, mode=AutoresetMode.DISABLED, **kwargs):
    return toy_envs.vector(mode, 1, env, **kwargs)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(("truncate", "returns"), [(False, [2.75, 3.5, 3]), (True, [3.5, 5, 6])])
def test_an_episode_that_spans_rollouts_gets_its_returns_when_it_ends(mode, truncate, returns):
    assert not gathered(one(mode=mode), rollouts=1, steps=2).replay
    imitation = gathered(toy_envs.vector(mode, truncate=truncate), rollouts=4, steps=2, slope=2)
    assert stored(imitation) == list(enumerate(returns)) * 4  # rewards 1, 2, 3; the last observation is worth 6
    assert imitation.replay.steps["first"].tolist() == [True, False, False] * 4
    assert imitation.metrics() == {"sil/stored_steps": 12, "sil/stored_episodes": 4, "sil/best_return": 6}


def test_an_episode_longer_than_the_ring_keeps_its_last_steps():
    class PaysFirst(toy_envs.Counter):
        def reward(self, action):
            return -1.0 if self.t else 100.0

    imitation = gathered(one(PaysFirst, length=20), rollouts=5, steps=4, capacity=3)
    assert stored(imitation) == [(17, -1.75), (18, -1.5), (19, -1)]
    assert imitation.metrics()["sil/best_return"] == 81  # the reward that admits it was no longer held


def test_an_episode_that_began_before_the_replay_is_stored_but_has_no_score():
    class Falling(toy_envs.Counter):
        def reward(self, action):
            return [-9.0, 1, 2][self.t]

    imitation = gathered(envs := one(Falling), rollouts=0, steps=0)
    roller = Roller(envs, imitation.targets.policy.act)
    roller.roll(1)
    imitation.add(roller.roll(5))
    assert stored(imitation) == [(1, 2), (2, 2), (0, -8), (1, 2), (2, 2)]
    assert imitation.metrics() == {"sil/stored_steps": 5, "sil/stored_episodes": 1, "sil/best_return": -6}


def test_an_endless_episode_takes_bounded_memory():
    imitation = gathered(toy_envs.vector(AutoresetMode.DISABLED, length=10**9), rollouts=9, steps=5, capacity=7)
    assert len(imitation.state_dict()["held"]["stream"]) == 2 * 7


def test_steps_near_a_time_limit_are_not_given_inflated_returns():
    envs = one(toy_envs.Constant, truncate=True, pays=-1.0)
    imitation = gathered(envs, rollouts=1, steps=5, slope=-10, gamma=0.9, admit="all")  # -1 for ever is worth -10
    assert imitation.replay.steps["returns"].tolist() == pytest.approx([-10] * 5)


@pytest.mark.parametrize(("admit", "expected"), [("positive", [1, 1]), ("all", [0, 0, 1, 1, 2, 2])])
def test_positive_admits_episodes_with_a_positive_reward_whatever_their_sum(admit, expected):
    class ByEpisode(toy_envs.Counter):
        def observe(self):
            return self.episode

        def reward(self, action):
            return [(0, 0), (1, -5), (-1, 0), (1, 1)][self.episode][self.t]

    assert [obs for obs, _ in stored(gathered(one(ByEpisode, length=2), 7, 1, admit=admit))] == expected


def test_signs_count_for_the_returns_but_not_for_the_logged_score():
    imitation = gathered(one(), rollouts=1, steps=3, sign_rewards=True)
    assert stored(imitation) == [(0, 1.75), (1, 1.5), (2, 1)] and imitation.metrics()["sil/best_return"] == 6


def test_returns_are_stored_raw_and_drawn_in_todays_units():
    policy = make_policy(toy_envs.Counter, hidden_sizes=[])
    policy.value_normalizer.mean += 1
    policy.reward_normalizer.std *= 2
    imitation = gathered(one(length=1, truncate=True), 1, 1, slope=3, policy=policy)
    assert stored(imitation) == [(0, 1 + 0.5 * (3 + 1) * 2)]
    policy.reward_normalizer.std *= 5
    policy.value_normalizer.std *= 0.25
    assert next(imitation.batches(torch.Generator())).returns.item() == (5 / 10 - 1) / 0.25


def test_replay_batches_follow_the_passes_and_each_is_drawn_with_the_last_ones_priorities():
    # Only one of an episode's two steps beats the critic: the returns are -1 and 1.
    class Dip(toy_envs.Counter):
        def reward(self, action):
            return [-2.0, 1.0][self.t]

    model = PPO(learning_rate=0, normalize_values=False, target_kl=1e-12, network={"hidden_sizes": []})
    replay = {"alpha": 1, "updates": 12, "min_size": 9, "batch_size": 8}
    data = {"num_envs": 2, "rollout_steps": 4, "passes": 1, "num_minibatches": 2, "total_steps": 16, "gamma": 1}

    class Flat(Spy):
        def on_fit_start(self, trainer, module):
            module.policy.value_head.weight.data.zero_()

    train(model, spy := Flat(), env=Dip, env_kwargs={"length": 2}, replay=replay, **data)
    assert [[type(batch) for batch in epoch] for epoch in spy.batches] == [
        [Batch] * 2,
        [Batch] * 2 + [ReplayBatch] * 12,
    ]
    losers = [int((batch.returns < 0).sum()) for batch in spy.batches[1][2:]]
    assert losers[0] > 0 and losers[-3:] == [0] * 3
    # From the second batch on, the least priority is 1e-6.
    assert spy.batches[1][2].weight.min() == 1 and spy.batches[1][3].weight.max() == pytest.approx(1e6**-0.1)


@pytest.mark.parametrize("whole_episodes", [False, True])
@pytest.mark.parametrize(
    ("action_space", "memory"),
    [(Discrete(4, start=-1), "gru"), (Box(0, 9, (2,)), None), (Dict(a=MultiDiscrete([3, 4]), b=Box(0, 1)), "lstm")],
)
def test_replayed_steps_have_the_log_probs_that_they_were_played_with(action_space, memory, whole_episodes):
    """Which needs their own observation, action, mask, start flag and memory."""
    played, replayed = {}, []

    class Check(Callback):
        def on_fit_start(self, trainer, module):
            for head in module.policy.heads.values():
                head.output.weight.data *= 100

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            names = batch.step.obs["obs"][..., 0].flatten().tolist()
            is_replay = isinstance(batch, ReplayBatch)
            log_prob = (
                module.policy(batch.step, batch.memory)[0].log_prob(batch.action) if is_replay else batch.log_prob
            )
            (replayed.extend if is_replay else played.update)(zip(names, log_prob.flatten().tolist(), strict=True))

    model = PPO(learning_rate=0, normalize_observations=False, network={"memory": memory})
    data = {"num_envs": 2, "rollout_steps": 5, "passes": 1, "num_minibatches": 1, "total_steps": 60}
    options = {"replay": {"admit": "all", "min_size": 1, "updates": 2}, "whole_episodes": whole_episodes}
    train(model, Check(), env=toy_envs.Picky, env_kwargs={"action_space": action_space}, **data, **options)
    known = [(played[name], log_prob) for name, log_prob in replayed if name in played]
    assert len(known) > 100 and all(before == pytest.approx(now, abs=1e-4) for before, now in known)


def test_it_warns_once_when_nothing_is_admitted_and_names_all(capsys):
    pendulum = "--data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 10"
    fit(f"{SIL} {pendulum}")
    output = capsys.readouterr().out
    assert output.count("Nothing has entered the replay") == 1 and "data.replay.admit to all" in output
    assert rows("run")[-1]["sil/stored_steps"] == 0 and "loss/sil" not in rows("run")[-1]
    fit(f"{SIL} {pendulum} --data.replay.admit all --run_dir all")
    assert "Nothing" not in capsys.readouterr().out and rows("all")[-1]["sil/stored_episodes"] == 32


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--config pong --data.num_envs 1 --data.replay.capacity 1e8", "data.replay.capacity = 100,000,000 needs 2,63"),
        ("--data.replay.capacity 10", "nothing would ever be replayed"),
        ("--data.replay.admit best", "one of positive, all"),
        ("--data.replay.alfa 1", "Did you mean data.replay.alpha?"),
        ("--model.sil.clip 0", "model.sil.clip must be a number above 0"),
    ],
)
def test_bad_settings_are_refused_at_the_start(options, cause, capsys):
    assert cause in refusal(capsys, options)


def test_best_ckpt_and_load_agent_do_not_pay_for_the_replay():
    images = "--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [100,100,3] --data.replay.admit all"
    fit(f"{SIL} {images} --model.network.image_layout flat --model.network.hidden_sizes [] --data.replay.capacity 400")
    last, best = (Path(f"run/checkpoints/{name}.ckpt") for name in ("last", "best"))
    replay = 320 * 30_000
    assert replay < last.stat().st_size - best.stat().st_size < 1.05 * replay
    load_agent(best)  # for the imports
    before = psutil.Process().io_counters().read_chars
    load_agent(last)
    assert psutil.Process().io_counters().read_chars - before < replay / 10


@pytest.mark.parametrize(
    ("change", "message", "kept"),
    [
        ("--data.num_envs 1", "new episodes start", True),
        ("--data.replay.alpha 0.1 --data.replay.capacity 1000", "data.replay.capacity: 50000 -> 1000", True),
        ("--data.gamma 0.5", "earned under another data.gamma", False),
        ("--ckpt_path run/checkpoints/best.ckpt", "only last.ckpt holds it", False),
    ],
)
def test_a_resume_keeps_the_replay_or_says_why_not(change, message, kept, capsys):
    fit(f"{SIL} --data.env_kwargs.max_episode_steps 8 --trainer.max_epochs 5 --evaluation.every_steps 160")
    assert rows("run")[-1]["sil/stored_steps"] == 160
    fit(f"{RESUME} {change}")
    assert message in capsys.readouterr().out and (rows("run")[-1]["sil/stored_steps"] > 160) == kept


def test_it_can_be_turned_on_and_off_beside_ckpt_path(capsys):
    fit(f"{TINY} --run_dir run --trainer.max_epochs 5 --data.env_kwargs.max_episode_steps 8")
    assert "data.replay: None -> on" in refusal(capsys, "--config run/config.yaml --data.replay {}")
    fit(f"{RESUME} --data.replay.min_size 1")
    fit(f"{RESUME} --data.replay null --trainer.max_epochs 7")
    assert "data.replay: on -> None" in capsys.readouterr().out
    assert ["loss/sil" in row for row in rows("run")[-3:]] == [False, True, False]
    assert checkpoint("run")["run"]["config"]["data"]["replay"] is None
