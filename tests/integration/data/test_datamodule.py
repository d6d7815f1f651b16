from pathlib import Path

import pytest
import torch
from pytorch_lightning import seed_everything

from lit_ppo import PPO, RolloutDataModule
from lit_ppo.support.errors import BadInput
from tests import toy_envs
from tests.helpers import Spy, assert_equal, make_trainer, train

SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 2, "total_steps": 128}


def trained(seed=0, optimizer="Adam", **trainer):
    seed_everything(seed)
    return train(PPO(optimizer=optimizer), trainer=trainer, **SMALL)


def test_the_run_ends_with_the_epoch_that_reaches_total_steps():
    train(None, spy := Spy(), **SMALL | {"total_steps": 1e2})
    assert [row["env_steps"] for row in spy.rows] == [32, 64, 96, 128]


def test_episode_metrics_are_means_over_the_last_100():
    class PaysItsNumber(toy_envs.Counter):
        def reward(self, action):
            return self.episode

        def info(self):
            return {"cost": 2}

    sizes = {"num_envs": 1, "rollout_steps": 60, "passes": 1, "total_steps": 120}
    train(None, spy := Spy(), env=PaysItsNumber, env_kwargs={"length": 1}, **sizes)
    means = [(row["episode/return"], row["episode/length"], row["episode/cost"]) for row in spy.rows]
    assert means == [(29.5, 1, 2), (69.5, 1, 2)]  # of 0 to 59, then of 20 to 119


def test_a_seed_decides_the_run_and_zero_is_a_seed():
    first, again, other = (trained(seed).lightning_module.state_dict() for seed in (0, 0, 1))
    assert_equal(first, again)
    assert not torch.equal(first["policy.value_head.weight"], other["policy.value_head.weight"])


def test_an_env_that_seeds_torch_does_not_make_all_seeds_one():
    def env():
        torch.manual_seed(42)
        return toy_envs.Counter()

    seeds, weights = [], []
    for seed in (1, 2):
        seed_everything(seed)
        trainer = train(PPO(learning_rate=0), env=env, **SMALL)
        seeds.append(trainer.datamodule.history.seed)
        weights.append(trainer.lightning_module.policy.value_head.weight)
    assert seeds == [1, 2] and not torch.equal(*weights)


def test_no_two_envs_share_a_stream_across_seeds():
    for seed in (0, 1):
        seed_everything(seed)
        train(env=toy_envs.Witness, num_envs=8, rollout_steps=1, total_steps=1)
    draws = Path("draws").read_text().split()
    assert len(set(draws)) == len(draws) == 2 * 2 * 8


def test_a_plain_trainer_resumes_exactly_with_a_subclass_and_no_seed():
    class Mine(RolloutDataModule):
        pass

    whole = trained().lightning_module
    trained(max_epochs=2).save_checkpoint("half.ckpt")
    seed_everything(999)
    make_trainer().fit(resumed := PPO(), datamodule=Mine(**SMALL), ckpt_path="half.ckpt")
    assert_equal(resumed.state_dict(), whole.state_dict())


def test_lightnings_default_checkpoints_resume_exactly():
    whole = trained().lightning_module
    path = trained(max_epochs=2, enable_checkpointing=True).checkpoint_callback.best_model_path
    make_trainer().fit(resumed := PPO(), datamodule=RolloutDataModule(**SMALL), ckpt_path=path)
    assert_equal(resumed.state_dict(), whole.state_dict())


def test_the_same_trainer_can_go_on_after_a_pause():
    # With SGD, because each `fit` without a checkpoint makes a new optimiser.
    whole, trainer = trained(optimizer="SGD").lightning_module, trained(optimizer="SGD", max_epochs=2)
    trainer.fit_loop.max_epochs = -1
    trainer.fit(trainer.lightning_module, datamodule=trainer.datamodule)
    assert_equal(trainer.lightning_module.state_dict(), whole.state_dict())


def test_a_finished_run_does_not_train_again_but_a_new_one_can_reuse_the_datamodule():
    (finished := trained()).save_checkpoint("end.ckpt")
    make_trainer(spy := Spy()).fit(PPO(), datamodule=RolloutDataModule(**SMALL), ckpt_path="end.ckpt")
    assert spy.batches == []
    make_trainer(spy := Spy()).fit(PPO(), datamodule=finished.datamodule)
    assert len(spy.batches) == 4


def test_envs_are_closed_at_the_end():
    closed = []

    class Closing(toy_envs.Counter):
        def close(self):
            closed.append(self)

    train(env=Closing, **SMALL)
    assert len(set(closed)) == 2


def test_a_rollout_that_cannot_fit_is_refused_after_making_one_env():
    made = []
    data = RolloutDataModule(env=lambda: made.append(1) or toy_envs.Counter(), num_envs=60_000, rollout_steps=10**9)
    with pytest.raises(BadInput, match=r"data.num_envs x data.rollout_steps.*GiB"):
        data.open_envs()
    assert made == [1]


def test_an_envs_infos_stay_out_of_the_checkpoint():
    class Chatty(toy_envs.Counter):
        def info(self):
            return {"frame": torch.zeros(10**6)}

    train(env=Chatty, **SMALL).save_checkpoint("a.ckpt")
    assert Path("a.ckpt").stat().st_size < 10**6


def test_an_epochs_time_is_split_into_env_acting_and_update(monkeypatch):
    """On a clock that only the env, the encoder while it acts, and the loss move."""
    now = [0.0]

    class Slow(toy_envs.Counter):
        def step(self, action):
            now[0] += 1
            return super().step(action)

    class Encoder(torch.nn.Identity):
        def forward(self, x):
            now[0] += 100 * (len(x) == 3 and now[0] % 100 < 24)
            return x

    class Learner(PPO):
        def loss(self, batch):
            now[0] += 10_000
            return super().loss(batch)

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    sizes = {"num_envs": 3, "rollout_steps": 8, "passes": 1, "num_minibatches": 2, "total_steps": 1}
    row = train(Learner(network={"encoder": Encoder}), env=Slow, env_kwargs={"length": 99}, **sizes).callback_metrics
    assert [row[f"time/{part}"] for part in ("env", "acting", "update", "seconds")] == [24, 800, 20_000, 20_824]
