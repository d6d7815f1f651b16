"""What a user of Lightning expects of callbacks, loggers, the Trainer's flags and its other entry points."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
)
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.tuner import Tuner
from torch.nn.utils import parameters_to_vector

from lit_ppo import PPO, BadInput, Evaluation, RolloutDataModule, load_agent
from lit_ppo.envs.spaces.layout import Spec
from tests import toy_envs
from tests.helpers import TINY, Spy, assert_equal, checkpoint, cli, fit, make_trainer, rows, train

# Four epochs of four gradient steps.
SMALL = {"num_envs": 2, "rollout_steps": 16, "passes": 2, "num_minibatches": 2, "total_steps": 128}
ONE_STEP = SMALL | {"passes": 1, "num_minibatches": 1, "total_steps": 1}
STEPS, RATES = [32, 64, 96, 128], [1.5e-3 * share for share in (1, 0.75, 0.5, 0.25)]


class Points(Logger):
    """Keeps each metric's x and y values, in the order in which they came."""

    name, version = "points", 0

    def __init__(self):
        super().__init__()
        self.x, self.y, self.steps = defaultdict(list), defaultdict(list), []

    def log_metrics(self, metrics, step=None):
        self.steps.append(step)
        for name, value in metrics.items():
            self.x[name].append(step)
            self.y[name].append(float(value))

    def log_hyperparams(self, params):
        pass


# Callbacks and loggers


@pytest.mark.parametrize("target_kl", [None, 1e-12])
def test_callbacks_and_the_module_see_this_epochs_row_at_its_end(target_kl):
    seen = defaultdict(list)

    def note(who, trainer):
        seen[who].append({name: value.item() for name, value in trainer.callback_metrics.items()})

    class Reading(PPO):
        def configure_callbacks(self):
            return type("Own", (Callback,), {"on_train_epoch_end": lambda _, trainer, model: note("own", trainer)})()

        def on_train_epoch_end(self):
            note("module", self.trainer)

    first = LambdaCallback(on_train_epoch_end=lambda trainer, _: note("callback", trainer))
    train(
        Reading(target_kl=target_kl),
        first,
        Evaluation(1, episodes=1),
        trainer={"logger": (logged := Points())},
        **SMALL,
    )
    assert seen["callback"] == seen["own"] == seen["module"]
    assert [row["env_steps"] for row in seen["callback"]] == STEPS
    for name in ("loss/total", "episode/return", "eval/return", "ppo/learning_rate", "time/seconds"):
        assert [row[name] for row in seen["callback"] if name in row] == pytest.approx(logged.y[name])


@pytest.mark.parametrize("interval", ["epoch", "step", None])
def test_the_learning_rate_monitor_logs_the_rate_in_use_once_at_each_epochs_env_steps(interval):
    monitor = LearningRateMonitor(interval, log_momentum=True)
    trainer = train(PPO(), monitor, trainer={"logger": (logged := Points()), "log_every_n_steps": 3}, **SMALL)
    assert logged.steps == sorted(logged.steps) and set(logged.steps) == set(STEPS)
    assert logged.x["lr-Adam"] == logged.x["lr-Adam-momentum"] == logged.x["ppo/learning_rate"] == STEPS
    assert logged.y["lr-Adam"] == pytest.approx(RATES) and logged.y["ppo/learning_rate"] == pytest.approx(RATES)
    assert (monitor.logging_interval, trainer.log_every_n_steps) == (interval, 3)


def test_the_learning_rate_monitor_reaches_a_runs_rows_also_after_a_resume():
    monitor = "--trainer.callbacks+ pytorch_lightning.callbacks.LearningRateMonitor"
    fit(f"{TINY} {monitor} --data.total_steps 128 --run_dir run --trainer.max_epochs 2")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert [row["env_steps"] for row in rows("run")] == STEPS
    assert [row["lr-Adam"] for row in rows("run")] == pytest.approx(RATES)


@pytest.mark.filterwarnings("error:Trying to infer the `batch_size`")
@pytest.mark.parametrize("every", [1, 50])
def test_whatever_goes_through_log_has_one_point_an_epoch_at_its_env_steps(every):
    class Logging(PPO):
        def training_step(self, batch, batch_idx):
            self.log("last", float(self.global_step))
            self.log("mean", float(self.global_step), on_step=False, on_epoch=True)
            self.log_dict({"both": float(self.global_step)}, on_epoch=True, logger=True)
            self.log("hidden", 1.0, logger=False)
            if self.current_epoch == 1:
                self.log("once", 7.0)
            super().training_step(batch)

        def on_train_epoch_end(self):
            self.log("epoch_end", float(self.current_epoch))

    callback = LambdaCallback(on_train_batch_end=lambda trainer, model, *_: model.log("callback", 2.0))
    train(Logging(), callback, trainer={"logger": (logged := Points()), "log_every_n_steps": every}, **SMALL)

    last, mean = [3, 7, 11, 15], [1.5, 5.5, 9.5, 13.5]
    expected = {"last": last, "mean": mean, "both_step": last, "both_epoch": mean}
    for name, values in (expected | {"epoch_end": [0, 1, 2, 3], "callback": [2] * 4}).items():
        assert (logged.x[name], logged.y[name]) == (STEPS, values), name
    assert logged.steps == STEPS and logged.x["once"] == [64] and "hidden" not in logged.x


def test_seeds_that_early_stopping_ends_are_finished_evaluated_and_reported(capsys):
    Path("stop.yaml").write_text(
        "trainer:\n  callbacks:\n    - class_path: pytorch_lightning.callbacks.EarlyStopping\n"
        "      init_args: {monitor: episode/return, mode: max, stopping_threshold: 1.5, patience: 99}\n"
    )
    options = (
        f"{TINY} --config stop.yaml --data.env {__name__}.Paying --data.total_steps 96 --evaluation.every_steps 96"
    )
    for seed in range(4):
        Paying.pays = float(seed)
        fit(f"{options} --seed_everything {seed} --run_dir runs/{seed}")
        assert "Finished" in "".join(capsys.readouterr())

    last = [rows(f"runs/{seed}")[-1] for seed in range(4)]
    assert [(row["env_steps"], row["eval/return"]) for row in last] == [(96, 0), (96, 1), (32, 2), (32, 3)]
    assert checkpoint("runs/3", "best")["epoch"] == checkpoint("runs/3")["epoch"] == 0
    cli("report runs --output report")
    report = Path("report/report.md").read_text().split("## Runs")
    assert "| unfinished" not in report[1] and "left out |" not in report[0]
    assert "| 4 |" in report[0] and "| 1.5" in report[0]

    fit(f"{options} --seed_everything 3 --run_dir runs/3")
    assert len(rows("runs/3")) == 1


class Paying(toy_envs.Counter):
    """One step, which pays what the class is set to."""

    pays = 0.0

    def __init__(self):
        super().__init__(length=1)

    def reward(self, action):
        return self.pays


@pytest.mark.parametrize(
    ("callback", "options", "is_finished"),
    [
        (LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True)), {}, True),
        (LambdaCallback(on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", True)), {}, True),
        (LambdaCallback(), {"max_epochs": 1}, False),
        (LambdaCallback(), {"max_time": {"seconds": 0}}, False),
    ],
)
def test_a_callback_finishes_a_run_and_a_limit_only_pauses_it(callback, options, is_finished):
    options = options | {"logger": (logged := Points())}
    train(model := PPO(), callback, Evaluation(every_steps=128, episodes=1), trainer=options, **SMALL)
    assert model.is_finished == is_finished and logged.x["eval/return"] == ([32] if is_finished else [])


# Clipping, accumulation and precision


def update(cls=PPO, trainer=None, data=ONE_STEP, **model):
    """Return how plain gradient descent at a rate of 1 changes the weights."""
    torch.manual_seed(0)
    model = cls(**{"optimizer": "SGD", "learning_rate": 1.0, "max_grad_norm": None, "anneal": False} | model)
    model.build(Spec(toy_envs.Sign.observation_space, toy_envs.Sign.action_space))
    before = parameters_to_vector(model.parameters()).detach()
    train(model, trainer=trainer, env=toy_envs.Sign, **data)
    return (parameters_to_vector(model.parameters()) - before).detach()


class OwnClipping(PPO):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, gradient_clip_val or 0.02, gradient_clip_algorithm)


def scaled(init_scale=1024.0, **options):
    """Return the Trainer's options for float16 with loss scaling, which Lightning sets up by itself only on a GPU."""
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale, **options))]}


@pytest.mark.parametrize("precision", [dict, scaled])
def test_gradients_are_clipped_by_norm_or_by_value_as_the_trainer_or_the_hook_says(precision):
    raw = update(trainer=precision())
    assert raw.norm() > 0.1 and raw.abs().max() > 0.02
    by_value = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
    for cls, options, max_grad_norm, expected in [
        (PPO, {}, 0.05, raw * 0.05 / raw.norm()),
        (PPO, {"gradient_clip_val": 0.1}, 0.05, raw * 0.1 / raw.norm()),
        (PPO, {"gradient_clip_val": 1e6}, 0.05, raw),
        (PPO, by_value, 0.05, raw.clamp(-0.01, 0.01)),
        (OwnClipping, {}, 0.05, raw * 0.02 / raw.norm()),
        (OwnClipping, by_value, None, raw.clamp(-0.01, 0.01)),
    ]:
        found = update(cls, options | precision(), max_grad_norm=max_grad_norm)
        torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-4, msg=f"{cls.__name__} with {options}")


@pytest.mark.parametrize("max_grad_norm", [None, 0.05])
def test_accumulated_minibatches_give_the_update_of_one_big_batch(max_grad_norm):
    data, model = SMALL | {"total_steps": 64}, {"learning_rate": 0.05, "max_grad_norm": max_grad_norm, "ewma": {}}
    expected = update(data=data | {"num_minibatches": 1}, **model)
    found = update(trainer={"accumulate_grad_batches": 4}, data=data | {"num_minibatches": 4}, **model)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "trainer", "batches", "steps"),
    [({}, {}, 4, 2), ({"target_kl": 1e-12}, {}, 4, 2), ({}, {"limit_train_batches": 2}, 2, 1)],
)
def test_no_gradient_is_dropped_or_carried_into_the_next_rollout(model, trainer, batches, steps):
    taken = []
    note = LambdaCallback(on_before_optimizer_step=lambda trainer, *_: taken.append(trainer.current_epoch))
    trainer = train(PPO(**model), note, spy := Spy(), trainer=trainer | {"accumulate_grad_batches": 3}, **SMALL)
    assert [len(own) for own in spy.batches] == [batches] * 4
    assert taken == np.repeat(range(4), steps).tolist() and trainer.global_step == 4 * steps


def test_a_callback_can_schedule_the_accumulation():
    assert train(PPO(), GradientAccumulationScheduler({0: 1, 2: 2}), **SMALL).global_step == 4 + 4 + 2 + 2


def test_the_tuner_is_refused():
    with pytest.raises(BadInput, match="Tuner does not suit PPO"):
        Tuner(make_trainer()).lr_find(PPO(), datamodule=RolloutDataModule(**SMALL))


def test_float16_with_loss_scaling_gives_nearly_the_float32_update():
    dtypes = set()

    class Watched(PPO):
        def ppo_loss(self, batch):
            dtypes.add(self.policy(batch.step, None).features.dtype)
            return super().ppo_loss(batch)

    expected, found = update(), update(Watched, scaled())
    assert dtypes == {torch.float16} and 0 < (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("optimizer", ["Adam", "SGD", lambda named: [torch.optim.Adam([own]) for _, own in named]])
def test_an_overflow_skips_the_step_and_lowers_the_loss_scale(optimizer):
    options = scaled(2.0**100)
    assert not update(trainer=options, optimizer=optimizer, max_grad_norm=0.5).any()
    assert options["plugins"][0].scaler.get_scale() < 2.0**100


def test_float16_starts_each_epoch_at_a_ratio_of_one_and_resumes_with_its_loss_scale():
    data, models = ONE_STEP | {"total_steps": 128}, []
    for max_epochs, ckpt_path in [(-1, None), (2, None), (-1, "a.ckpt")]:
        torch.manual_seed(0)
        trainer = make_trainer(spy := Spy(), max_epochs=max_epochs, **scaled(4.0, growth_interval=1))
        trainer.fit(model := PPO(), datamodule=RolloutDataModule(**data), ckpt_path=ckpt_path)
        trainer.save_checkpoint("a.ckpt")
        models.append(model)
        assert all(row["ppo/approx_kl"] < 1e-8 for row in spy.rows if row)
    assert trainer.precision_plugin.scaler.get_scale() == 4 * 2**4
    assert_equal(models[0].state_dict(), models[2].state_dict())


def weights_after(options):
    folder = f"run_{len(list(Path().iterdir()))}"
    fit(f"{TINY} --data.total_steps 1 --evaluation.episodes 0 --run_dir {folder} {options}")
    return checkpoint(folder)["state_dict"]["policy.actor.layers.0.weight"]


@pytest.mark.parametrize(
    ("flag", "equivalent"),
    [
        (
            "--trainer.gradient_clip_val 0.001 --model.optimizer SGD",
            "--model.max_grad_norm 0.001 --model.optimizer SGD",
        ),
        ("--trainer.accumulate_grad_batches 2", "--data.num_minibatches 1"),
        ("--trainer.precision 16-mixed", "--trainer.precision bf16-mixed"),  # as Lightning does on a CPU
    ],
)
def test_the_trainers_flags_work_on_the_command_line(flag, equivalent):
    found, expected = weights_after(flag), weights_after(equivalent)
    without = weights_after(" ".join(flag.split()[2:]))
    assert (found - expected).norm() < 0.01 * (found - without).norm()


# validate, test, predict, and monitoring the evaluation


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return a model that has learnt `Sign`, and its checkpoint."""
    torch.manual_seed(0)
    model, path = PPO(learning_rate=0.01, network={"hidden_sizes": [8]}), tmp_path_factory.mktemp("sign") / "a.ckpt"
    train(model, env=toy_envs.Sign, **SMALL | {"passes": 4, "total_steps": 256}).save_checkpoint(path)
    return model, path


@pytest.mark.parametrize("source", ["the live model", "ckpt_path", "load_from_checkpoint"])
def test_validate_test_and_predict_play_the_trained_policy_and_leave_it_alone(trained, source):
    live, path = trained
    before = {name: value.clone() for name, value in live.state_dict().items()}
    models = {"the live model": live, "ckpt_path": PPO(network={"hidden_sizes": [8]})}
    model = models.get(source) or PPO.load_from_checkpoint(path)
    trainer, data = make_trainer(Evaluation(episodes=20)), RolloutDataModule(toy_envs.Sign)
    options = {"datamodule": data, "ckpt_path": path if source == "ckpt_path" else None}

    assert trainer.validate(model, verbose=False, **options) == [{"eval/return": 1}]
    assert trainer.test(model, verbose=False, **options) == [{"test/return": 1}]
    (episodes,) = trainer.predict(model, **options)
    assert [(episode["return"], episode["length"]) for episode in episodes] == [(1, 1)] * 20
    assert_equal(model.state_dict(), before)


def test_validate_repeats_the_runs_evaluation_and_a_fit_goes_on_after_it_unchanged():
    found = []
    for validates in (False, True):
        torch.manual_seed(0)
        trainer, model = make_trainer(Evaluation(every_steps=1, episodes=3), max_epochs=2), PPO()
        trainer.fit(model, datamodule=(data := RolloutDataModule(**SMALL)))
        if validates:
            expected = [{"eval/return": pytest.approx(model.epoch_log.row["eval/return"])}]
            assert trainer.validate(model, datamodule=data, verbose=False) == expected
        trainer.fit_loop.max_epochs = -1
        trainer.fit(model, datamodule=data)
        assert (trainer.callback_metrics["env_steps"], trainer.global_step) == (128, 16)
        found.append(model.state_dict())
    assert_equal(*found)


def test_an_untrained_model_can_be_validated_and_then_fitted():
    trainer, model, data = make_trainer(), PPO(), RolloutDataModule(toy_envs.Counter, **SMALL)
    assert trainer.validate(model, datamodule=data, verbose=False) == [{"eval/return": 6}]
    trainer.fit(model, datamodule=data)
    assert trainer.callback_metrics["env_steps"] == 128


def test_the_entry_points_need_the_datamodule():
    with pytest.raises(BadInput, match="RolloutDataModule"):
        make_trainer().fit(PPO(), train_dataloaders=[0])


def paying(values):
    """Return a callback that makes `Paying` pay the epoch's value."""
    return LambdaCallback(on_train_epoch_start=lambda own, _: setattr(Paying, "pays", values[own.current_epoch]))


@pytest.mark.parametrize("target_kl", [None, 1e-12])
def test_model_checkpoint_keeps_the_epoch_with_the_best_evaluation(target_kl):
    saver = ModelCheckpoint("saved", monitor="eval/return", mode="max")
    options = {"enable_checkpointing": True}
    train(PPO(target_kl=target_kl), paying([1.0, 5.0, 2.0, 3.0]), saver, trainer=options, env=Paying, **SMALL)
    assert saver.best_model_score == 5 and torch.load(saver.best_model_path, weights_only=True)["epoch"] == 1
    assert load_agent(saver.best_model_path).act([0.0]) in (0, 1)


def test_early_stopping_waits_for_the_commands_evaluations_also_after_a_resume():
    stopper = "{class_path: pytorch_lightning.callbacks.EarlyStopping, init_args: {monitor: eval/return, patience: 2}}"
    options = f"{TINY} --data.env tests.toy_envs.Counter --evaluation.every_steps 64 --trainer.callbacks+ '{stopper}'"
    fit(f"{options} --run_dir run --trainer.max_epochs 2")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert [row.get("eval/return") for row in rows("run")] == [None, 6] * 3


def test_early_stopping_can_monitor_the_evaluation():
    stopper = EarlyStopping("eval/return", mode="max", patience=2)
    trainer = train(model := PPO(), paying([1, 5, 2, 3, 9, 9]), stopper, env=Paying, **SMALL | {"total_steps": 192})
    assert (trainer.current_epoch, stopper.best_score, model.is_finished) == (4, 5, True)


def test_check_val_every_n_epoch_spaces_the_evaluations_and_patience_counts_them():
    stopper, logged = EarlyStopping("eval/return", mode="max", patience=2), Points()
    options = {"check_val_every_n_epoch": 2, "logger": logged}
    train(
        None,
        paying([0, 1, 0, 5, 9, 2, 9, 3, 9, 9]),
        stopper,
        trainer=options,
        env=Paying,
        **SMALL | {"total_steps": 320},
    )
    assert logged.y["eval/return"] == [1, 5, 2, 3] and logged.x["eval/return"] == [64, 128, 192, 256]


def test_nothing_is_evaluated_under_a_plain_trainer_unless_something_asks():
    assert "eval/return" not in train(**ONE_STEP).callback_metrics


def test_a_subclasss_own_validation_step_runs_after_each_epoch_and_is_logged_at_its_env_steps():
    class Validating(PPO):
        def validation_step(self, batch, batch_idx):
            self.log("mine", float(self.current_epoch), batch_size=1)

    train(Validating(), trainer={"logger": (logged := Points())}, **SMALL)
    assert (logged.x["mine"], logged.y["mine"], logged.steps) == (STEPS, [0, 1, 2, 3], STEPS)


def test_the_default_trainer_works_with_its_logger_progress_bar_summary_and_checkpoints():
    on = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), True)
    trainer = train(trainer=on, **SMALL)
    assert_equal(
        PPO.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).state_dict(), trainer.model.state_dict()
    )
    assert train(trainer={"fast_dev_run": True}, **SMALL).global_step == 1


# model.agent()


def test_an_agent_from_a_live_model_is_a_copy_that_acts_as_one_from_its_checkpoint(trained):
    model, path = trained
    agent, loaded = model.agent(), load_agent(path)
    assert [agent.act([x]) for x in (-1.0, 1.0)] == [0, 1] and agent.value([1.0]) == loaded.value([1.0])
    assert all(weight.requires_grad for weight in model.parameters())
    with pytest.raises(BadInput, match="no policy yet"):
        PPO().agent()


def test_an_agent_taken_during_a_fit_keeps_that_epochs_policy_and_changes_nothing():
    taken, found = [], []

    def take(trainer, model):
        taken.append((agent := model.agent(), agent.value(np.ones(4))))

    for callbacks in ([], [LambdaCallback(on_train_epoch_end=take)]):
        torch.manual_seed(0)
        found.append(train(PPO(network={"memory": "gru"}), *callbacks, **SMALL).lightning_module.state_dict())
    assert_equal(*found)
    assert len({value for _, value in taken}) == 4 and all(agent.value(np.ones(4)) == value for agent, value in taken)
