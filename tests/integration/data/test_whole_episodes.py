import pytest
import torch
from gymnasium.vector import AutoresetMode

from lit_ppo import PPO, RolloutDataModule
from lit_ppo.rollout import plan as sizes
from lit_ppo.support.errors import TrainingError
from tests import toy_envs
from tests.helpers import Spy, make_trainer, train

WHOLE = {"whole_episodes": True, "num_envs": 3, "rollout_steps": 8, "passes": 1, "num_minibatches": 2}
NUMBERED = WHOLE | {"env": toy_envs.Numbered, "total_steps": 24 * 20}


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    monkeypatch.setattr(toy_envs.Numbered, "taken", set())
    return toy_envs.Numbered.taken


def numbers(obs):
    return [tuple(row) for row in obs["obs"].reshape(-1, 3).tolist()]


def used_by_epoch(spy):
    return [
        [row for batch in epoch for row in numbers({"obs": batch.step.obs["obs"][batch.step.active]})]
        for epoch in spy.batches
    ]


def waiting(trainer):
    """The steps of unfinished episodes, and those in the queue."""
    queue = trainer.datamodule.state_dict()["ranks"][0]["queue"]["buffers"]["_extra_state"]
    return numbers(queue["held"]["steps"]["step"][0]), numbers(queue["ready"][""][0][0])


@pytest.mark.parametrize(
    ("memory", "data"),
    [
        (None, {}),
        ("lstm", {"chunk_length": 5}),
        *((None, {"env": lambda mode=mode: toy_envs.vector(mode, 3, toy_envs.Numbered)}) for mode in AutoresetMode),
    ],
)
def test_no_step_is_lost_or_used_twice_and_only_finished_episodes_are_used(memory, data, taken):
    trainer = train(PPO(network={"memory": memory}), spy := Spy(), **NUMBERED | data)
    epochs, (held, ready) = used_by_epoch(spy), waiting(trainer)
    used = [row for epoch in epochs for row in epoch]
    assert [len(epoch) for epoch in epochs] == [24] * 20
    assert [row["env_steps"] for row in spy.rows] == list(range(24, 481, 24))
    assert sorted(used + held + ready) == sorted(taken)
    assert all((number, length, length - 1) in taken for number, length, _ in used + ready)
    assert not any((number, length, length - 1) in taken for number, length, _ in held)


def test_nor_across_a_resume(taken):
    paused = train(None, before := Spy(), trainer={"max_epochs": 7}, **NUMBERED)
    assert all(waiting(paused))  # or the resume would have nothing to lose
    paused.save_checkpoint("a.ckpt")
    resumed = make_trainer(after := Spy())
    resumed.fit(PPO(), datamodule=RolloutDataModule(**NUMBERED), ckpt_path="a.ckpt")
    used = [row for epoch in used_by_epoch(before) + used_by_epoch(after) for row in epoch]
    held, ready = waiting(resumed)
    assert len(used) == 480 and sorted(used + held + ready) == sorted(taken)


def test_an_inexact_resume_keeps_the_finished_episodes():
    paused = train(trainer={"max_epochs": 7}, **NUMBERED)
    paused.save_checkpoint("a.ckpt")
    data = RolloutDataModule(**NUMBERED | {"num_envs": 2})
    make_trainer(after := Spy()).fit(PPO(), datamodule=data, ckpt_path="a.ckpt")
    used, (held, ready) = {row for epoch in used_by_epoch(after) for row in epoch}, waiting(paused)
    assert ready and set(ready) <= used and not set(held) & used


@pytest.mark.parametrize("was_on", [False, True])
def test_switching_it_on_a_resume_starts_new_episodes_and_keeps_the_replay(was_on, caplog, monkeypatch):
    """The replay, the reward scaler and RND each keep a total for every stream, and whole episodes are one stream."""

    def fit(spy, is_on, epochs, path=None):
        data = {"replay": {"admit": "all", "min_size": 1, "updates": 1}, "normalize_rewards": True}
        data = RolloutDataModule(**NUMBERED | data | {"whole_episodes": is_on})
        trainer = make_trainer(spy, max_epochs=epochs)
        trainer.fit(PPO(signals={"rnd": "rnd"}), datamodule=data, ckpt_path=path)
        return trainer

    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.handle(record))
    fit(before := Spy(), was_on, 3).save_checkpoint("a.ckpt")
    fit(after := Spy(), not was_on, 5, "a.ckpt")
    assert "new episodes start: data.whole_episodes has changed" in caplog.text
    assert [row["env_steps"] for row in after.rows[-2:]] == [96, 120]
    assert after.rows[-2]["sil/stored_steps"] > before.rows[-1]["sil/stored_steps"] > 24


def test_targets_span_the_whole_episode_and_values_come_in_bounded_batches():
    model, valued = PPO(learning_rate=0, normalize_values=False, network={"hidden_sizes": []}), []
    data = RolloutDataModule(gamma=0.9, gae_lambda=1, value_batch_size=5, **NUMBERED)
    data.open_envs()
    model.build(data.spec)
    torch.nn.init.zeros_(model.policy.value_head.weight)
    torch.nn.init.constant_(model.policy.value_head.bias, 3)
    model.policy.value_head.register_forward_hook(
        lambda module, inputs, output: None if output.requires_grad else valued.append(len(output))
    )
    make_trainer(spy := Spy()).fit(model, datamodule=data)
    for batch in (batch for epoch in spy.batches for batch in epoch):
        number, length, t = batch.step.obs["obs"].unbind(-1)
        left, truncated = length - t, number % 2
        torch.testing.assert_close(batch.target, (1 - 0.9**left) / (1 - 0.9) + truncated * 0.9**left * 3)
    assert max(valued) == 5


def test_a_step_that_waited_keeps_the_log_prob_of_the_policy_that_took_it():
    class Leaning(PPO):
        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            self.policy.heads["action"].output.weight.data.zero_()
            self.policy.heads["action"].output.bias.data = torch.tensor([0, 0.1 * self.current_epoch])

        def on_train_epoch_end(self):
            super().on_train_epoch_end()
            taken_in.update(dict.fromkeys(toy_envs.Numbered.taken - taken_in.keys(), self.current_epoch))

    taken_in, waited = {}, 0
    train(Leaning(learning_rate=0), spy := Spy(), **NUMBERED)
    for epoch, batches in enumerate(spy.batches):
        for batch in batches:
            then = torch.tensor([taken_in[row] for row in numbers(batch.step.obs)])
            policy = torch.distributions.Bernoulli(logits=0.1 * then)
            torch.testing.assert_close(batch.log_prob[0], policy.log_prob(batch.action["action"][0].float()))
            waited += (then < epoch).sum()
    assert waited > 100


def test_explained_variance_compares_values_and_targets_in_the_same_units():
    """The critic is kept perfect, while the value normaliser moves and steps wait in the queue."""

    class Growing(toy_envs.Counter):
        def observe(self):
            return self.total

        def reward(self, action):
            return float(self.total)

    class Perfect(Spy):
        def on_train_epoch_start(self, trainer, module):
            super().on_train_epoch_start(trainer, module)
            head, normalizer = module.policy.value_head, module.policy.value_normalizer
            head.weight.data[:], head.bias.data[:] = 1 / normalizer.std, -normalizer.mean / normalizer.std

    model = PPO(learning_rate=0, normalize_observations=False, network={"hidden_sizes": []})
    train(model, spy := Perfect(), env=Growing, env_kwargs={"length": 5}, gamma=0, total_steps=96, **WHOLE)
    assert [row["ppo/explained_variance"] for row in spy.rows[1:]] == pytest.approx([1] * 3)  # the first sets the unit


def test_an_episode_that_never_ends_is_an_error_at_the_limit(monkeypatch):
    monkeypatch.setattr(sizes, "LONGEST_EPISODE", 200)
    with pytest.raises(TrainingError, match=r"env 0 has not ended after 200 steps.*data.whole_episodes"):
        train(env=toy_envs.Counter, env_kwargs={"length": 10**9}, **WHOLE)
