import gc
import os
from inspect import isfunction

import psutil
import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from lit_ppo import PPO, RolloutDataModule
from tests.helpers import TINY, Spy, fit, make_trainer, train

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "total_steps": 32}
CORES = psutil.cpu_count()
IMAGES = "--data.env tests.toy_envs.BrightSide --data.env_kwargs.shape [40,40,3]"


@pytest.fixture
def threads():
    """Give the test torch's thread count to set, with no variable that fixes it."""
    del os.environ["OMP_NUM_THREADS"]
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("env", "variable", "during"),
    [("", False, 1), (IMAGES, False, CORES), ("", True, CORES)],
)
def test_the_command_trains_a_small_network_on_one_thread_unless_the_user_chose(env, variable, during, threads):
    if variable:
        os.environ["OMP_NUM_THREADS"] = str(CORES)
    threads(CORES)
    fit(f"{TINY} {env} --data.rollout_steps 2 --data.total_steps 1 --evaluation.episodes 0")
    assert torch.get_num_threads() == during


@pytest.mark.parametrize("before", [CORES, CORES + 1])
def test_a_plain_trainer_changes_nothing_for_the_whole_process(before, threads):
    def state():
        return torch.get_num_threads(), gc.get_freeze_count(), gc.get_threshold(), gc.isenabled()

    threads(before)
    expected, seen = state(), set()
    train(None, LambdaCallback(on_train_batch_start=lambda *_: seen.add(state())), **SMALL)
    assert seen == {expected} and state() == expected


def test_batch_hooks_and_a_profiler_still_work():
    class Doubling(PPO):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch._replace(loss_weight=torch.full_like(batch.loss_weight, 2))

    trainer = train(Doubling(), spy := Spy(), trainer={"profiler": "simple"}, **SMALL)
    assert (spy.batches[0][0].loss_weight == 2).all() and len(
        trainer.profiler.recorded_durations["run_training_batch"]
    ) == 8


@pytest.mark.filterwarnings("error:Trying to infer the `batch_size`")
def test_what_is_logged_late_in_a_run_is_not_skipped():
    class Late(PPO):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.log("at_the_end", 7.0)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.current_epoch == 1:
                self.log("at_a_step", float(batch_idx), prog_bar=True)

    trainer = train(Late(), **SMALL)
    assert trainer.callback_metrics["at_the_end"] == 7 and trainer.logged_metrics["at_a_step"] == 3


def test_a_fit_that_raises_leaves_lightning_and_the_garbage_collector_as_they_were():
    trainer = make_trainer(LambdaCallback(on_train_batch_end=lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        trainer.fit(PPO(), datamodule=RolloutDataModule(**SMALL))
    assert gc.get_freeze_count() == 0
    assert not any(map(isfunction, (vars(trainer.fit_loop.epoch_loop) | vars(trainer._logger_connector)).values()))
