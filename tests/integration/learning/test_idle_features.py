"""A feature that is on and cannot act stops the run. One that can act only rarely does not."""

from functools import partial

import pytest
from pytorch_lightning.callbacks import LambdaCallback

from lit_ppo import PPO, BadInput, RewardSignal
from tests.helpers import TINY, Spy, checkpoint, fit, refusal, train
from tests.slipping_envs import Agents, Task
from tests.toy_envs import Constant, Counter
from tests.toy_games import Scripted

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "num_minibatches": 1, "total_steps": 64}
LIMIT = {"lagrangian": {"cost_limit": 1}}


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ("--model.sil.coef 0.5", "model.sil.coef"),
        ("--model.schedules.sil.coef linear", "model.schedules.sil.coef"),
        ("--data.rollout_source staggered", "data.rollout_source"),
        ("--data.replay.min_size 1000", "data.replay"),
        ("--model.target_kl 0.01 --data.passes 1", "model.target_kl"),
        ("--model.anneal_clip true --model.schedules.clip_range linear", "model.anneal_clip"),
        ("--model.network.memory_size 128", "model.network.memory_size"),
        ("--model.network.critic.memory_layers 2", "model.network.critic"),
        ("--model.network.body residual --model.network.layer_norm false", "model.network.layer_norm"),
        ("--model.network.action_scale 1", "model.network.action_scale"),
        ("--model.network.log_std_init -1", "model.network.log_std_init"),
        (
            "--data.env Pendulum-v1 --model.network.head beta --model.network.log_std_init -1",
            "model.network.log_std_init",
        ),
        ("--data.start_method spawn", "data.start_method"),
        ("--data.multi_agent.method happo", "data.multi_agent.method"),
        ("--data.env tests.toy_teams.Crew --data.multi_agent.fixed_order true", "data.multi_agent.fixed_order"),
        ("--evaluation.opponent self", "evaluation.opponent"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused_before_the_run(options, key, capsys):
    assert f"{key} does nothing" in refusal(capsys, f"{TINY} {options}")


def test_a_preset_or_an_earlier_run_may_tune_a_feature_that_is_off():
    fit(f"--config doorkey_8x8 {TINY} --data.env CartPole-v1 --data.total_steps 32 --run_dir run")
    assert checkpoint("run")["run"]["config"]["model"]["sil"]["coef"] == 1
    fit("--config run/config.yaml --run_dir again")


def test_a_plain_trainer_refuses_it_too():
    with pytest.raises(BadInput, match=r"model\.sil\.clip does nothing without data\.replay"):
        train(PPO(sil={"clip": 2}), **SMALL)


def test_a_stored_run_with_such_a_key_goes_on_but_cannot_gain_another(monkeypatch, capsys):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("lit_ppo.runs.idle_features._idle_network", lambda _: ())
        fit(f"{TINY} --model.network.memory_size 8 --run_dir run --trainer.max_epochs 1")
    resume = "--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs 2"
    assert "model.sil.coef does nothing" in refusal(capsys, f"{resume} --model.sil.coef 1")
    fit(resume)


def test_a_limit_whose_multiplier_must_stay_0_is_refused():
    with pytest.raises(BadInput, match=r"model\.lagrangian cannot act"):
        PPO(lagrangian={"learning_rate": 0, "damping": 0})


class Curious(RewardSignal):
    info_keys = ("distance",)

    def reward(self, segment):
        return segment.infos["distance"]


class Game(Scripted):
    def info(self, agent):
        return {"Cost": 1.0}


def giving(key):
    return partial(Task, info=lambda: {key: 1.0})


@pytest.mark.parametrize(
    ("model", "data", "asker", "given"),
    [
        (LIMIT, {"env": giving("costs")}, "model.lagrangian", "costs"),
        (LIMIT, {"env": giving("cots"), "vectorization": "async"}, "model.lagrangian", "cots"),
        (LIMIT, {"env": lambda: Agents(giving("costs")())}, "model.lagrangian", "costs"),
        (LIMIT, {"env": Game}, "model.lagrangian", "Cost"),
        ({"signals": {"mine": Curious}}, {"env": giving("distanse")}, "Curious", "distanse"),
        ({}, {"env": giving("energy"), "info_keys": ["enrgy"]}, "data.info_keys", "energy"),
    ],
)
def test_a_misspelt_info_key_stops_the_run_after_its_first_episodes(model, data, asker, given):
    with pytest.raises(BadInput, match=rf"{asker} needs info.* gives info\['{given}'\]"):
        train(PPO(**model), spy := Spy(), **SMALL, **data)
    assert len(spy.batches) == 1


def test_a_run_whose_env_never_gave_a_cost_fails_at_its_end_and_keeps_its_training(capsys):
    fit(f"{TINY} --data.total_steps 96 --model.lagrangian.cost_limit 1 --run_dir run", 2)
    assert "model.lagrangian needs info['cost'], but data.env gave none" in capsys.readouterr().err
    assert checkpoint("run")["data"]["history"]["env_steps"] == 96


def test_so_does_one_that_a_callback_ends():
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    with pytest.raises(BadInput, match=r"model\.lagrangian needs .* gave none"):
        train(PPO(**LIMIT), stop, **SMALL)


def test_a_loss_term_with_no_gradient_is_refused_unless_it_is_0():
    with pytest.raises(BadInput, match=r"model\.extra_losses\.mine has no gradient"):
        train(PPO(extra_losses={"mine": lambda batch, output, policy: batch.log_prob.square()}), **SMALL)
    assert train(PPO(extra_losses={"mine": lambda batch, output, policy: 0 * batch.log_prob}), **SMALL).global_step


class Once(Counter):
    """Gives a cost at one step of its life, in mid-episode, and other entries at all of them."""

    def __init__(self, at):
        super().__init__()
        self.at = at

    def info(self):
        return {"goal_1": 1.0, "control_cost": 1.0} | ({"cost": 1.0} if self.total == self.at else {})


@pytest.mark.parametrize("at", [1, 31])
def test_a_rare_cost_or_key_trains(at):
    trainer = train(PPO(**LIMIT), env=partial(Once, at), info_keys=["goal_2"], **SMALL)
    assert trainer.model.is_finished


def test_a_cost_from_before_a_resume_counts():
    options = f"{TINY} --data.env {__name__}.Once --data.env_kwargs.at 1 --model.lagrangian.cost_limit 1 --run_dir run"
    fit(f"{options} --trainer.max_epochs 1")
    fit("--ckpt_path run/checkpoints/last.ckpt --trainer.max_epochs -1 --data.num_envs 3 --data.env_kwargs.at 0")


def test_a_replay_that_no_reward_has_entered_yet_trains():
    assert train(env=partial(Constant, pays=0.0), replay={}, **SMALL).model.is_finished


@pytest.mark.parametrize(("model", "data"), [(LIMIT, {}), ({}, {"replay": {}})])
def test_a_feature_that_needs_episodes_stops_a_task_that_has_none(model, data):
    class Endless(Counter):
        def info(self):
            return {"cost": 1.0}

    sizes = SMALL | {"num_envs": 1, "rollout_steps": 1000, "total_steps": 1000}
    with pytest.raises(BadInput, match=r"only on finished episodes.* gymnasium\.wrappers\.TimeLimit"):
        train(PPO(**model), env=partial(Endless, length=10**9), **sizes, **data)


def test_a_data_setting_that_a_callback_changes_stops_the_run():
    change = LambdaCallback(on_train_epoch_start=lambda trainer, _: setattr(trainer.datamodule, "gamma", 0.5))
    with pytest.raises(BadInput, match=r"data\.gamma was changed during the fit"):
        train(None, change, **SMALL)
