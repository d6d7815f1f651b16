import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pytorch_lightning import Callback

from lit_ppo import PPO
from lit_ppo.types import Batch, ReplayBatch
from tests import toy_envs
from tests.helpers import TINY, Spy, checkpoint, fit, refusal, rows, train

SIL = f"{TINY} --run_dir run --data.replay.min_size 1 --data.replay.updates 2"
RESUME = "--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 6"


def test_replay_batches_follow_the_passes_and_each_is_drawn_with_the_last_ones_priorities():
    # Only one of an episode's two steps beats the critic: the returns are -1 and 1.
    class Dip(toy_envs.Counter):
        def reward(self, action):
            return [-2.0, 1.0][self.t]

    model = PPO(learning_rate=0, normalize_values=False, network={"hidden_sizes": []})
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
                module.policy(batch.step, batch.memory).distribution.log_prob(batch.action)
                if is_replay
                else batch.log_prob
            )
            (replayed.extend if is_replay else played.update)(zip(names, log_prob.flatten().tolist(), strict=True))

    model = PPO(learning_rate=0, normalize_observations=False, network={"memory": memory})
    data = {"num_envs": 2, "rollout_steps": 5, "passes": 1, "num_minibatches": 1, "total_steps": 60}
    options = {"replay": {"admit": "all", "min_size": 1, "updates": 2}, "whole_episodes": whole_episodes}
    train(model, Check(), env=toy_envs.Picky, env_kwargs={"action_space": action_space}, **data, **options)
    known = [(played[name], log_prob) for name, log_prob in replayed if name in played]
    assert len(known) > 100 and all(before == pytest.approx(now, abs=1e-4) for before, now in known)


def test_a_task_with_no_positive_reward_is_imitated_unless_only_such_episodes_are_asked_for(capsys):
    pendulum = "--data.env Pendulum-v1 --data.env_kwargs.max_episode_steps 10"
    fit(f"{SIL} {pendulum} --data.replay.admit positive")
    output = capsys.readouterr().out
    assert output.count("Nothing has entered the replay") == 1 and "a positive reward" in output
    assert rows("run")[-1]["sil/stored_steps"] == 0 and "loss/sil" not in rows("run")[-1]
    fit(f"{SIL} {pendulum} --run_dir all")
    assert "Nothing" not in capsys.readouterr().out and rows("all")[-1]["sil/stored_episodes"] == 32


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--config pong --data.num_envs 1 --data.replay.capacity 1e8", "data.replay.capacity = 100,000,000 needs 2,63"),
        ("--data.replay.capacity 10", "nothing would ever be replayed"),
        ("--data.replay.admit best", "one of auto, positive, all"),
        ("--data.replay.alfa 1", "Did you mean data.replay.alpha?"),
        ("--model.sil.clip 0", "model.sil.clip must be a number above 0"),
    ],
)
def test_bad_settings_are_refused_at_the_start(options, cause, capsys):
    assert cause in refusal(capsys, options)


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
