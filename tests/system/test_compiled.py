import shlex
import shutil

import pytest
import torch
from pytorch_lightning import Callback
from torch._dynamo.utils import counters

from lit_ppo import PPO, Estimator
from lit_ppo.cli import main
from lit_ppo.networks.actor_critic import ActorCritic
from lit_ppo.networks.heads import GaussianHead
from lit_ppo.runs import compiling
from tests import toy_envs
from tests.forks import on_ranks
from tests.helpers import GPU, TINY, Spy, assert_equal, assert_same_run, checkpoint, fit, rows, train
from tests.system.cli.test_resume import ATTENTION, SCENES, STAIRS
from tests.toy_tensor_envs import Stairs

pytestmark = pytest.mark.skipif(not any(map(shutil.which, ("g++", "clang++"))), reason="needs a C++ compiler")

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 2, "num_minibatches": 2, "total_steps": 64}
# The replay holds less than a batch after the first epoch, so both kinds of step meet in one run.
MUCH = (
    f"{TINY} --data.env tests.toy_envs.Picky --config overlays/gru --model.network.memory_size 4 --data.chunk_length 2 "
    "--data.replay '{min_size: 1, batch_size: 40, updates: 2, admit: all}' --config overlays/ewma --model.sil.coef 1 "
    "--model.lagrangian.cost_limit 7 --model.anneal_clip true --model.clip_range 0.01 --model.entropy_coef 0.01 "
    "--model.network.shared true --data.total_steps 192"
)


def graphs():
    return counters["stats"]["unique_graphs"]


def assert_close_runs(a, b):
    assert rows(a) == [pytest.approx(row, rel=1e-3, abs=1e-5) for row in rows(b)]
    first, second = checkpoint(a), checkpoint(b)
    torch.testing.assert_close(first["state_dict"], second["state_dict"], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(
        *(each["optimizer_states"][0]["state"] for each in (first, second)), atol=1e-5, rtol=1e-3
    )
    assert first["global_step"] == second["global_step"]


@pytest.mark.parametrize("accelerator", ["cpu", GPU])
def test_it_agrees_with_eager_compiles_once_resumes_exactly_and_shares_checkpoints(accelerator, capsys):
    options, before = f"{MUCH} --trainer.accelerator {accelerator}", graphs()
    fit(f"{options} --run_dir eager")
    fit(f"{options} --run_dir compiled --model.compile true")
    assert graphs() == before + 4  # acting, the advantages, PPO's loss and the replay's
    assert "eagerly" not in "".join(capsys.readouterr())
    assert max(row["ppo/clip_fraction"] for row in rows("compiled")) > 0.1
    assert_close_runs("compiled", "eager")

    fit(f"{options} --run_dir resumed --model.compile true --trainer.max_epochs 3")
    shutil.copytree("resumed", "to_eager")
    fit("--ckpt_path resumed/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert_same_run("resumed", "compiled")

    fit("--ckpt_path to_eager/checkpoints/last.ckpt --trainer.max_epochs 5 --model.compile false")
    fit("--ckpt_path to_eager/checkpoints/last.ckpt --trainer.max_epochs -1 --model.compile true")
    assert_close_runs("to_eager", "eager")


def test_attention_over_sets_and_graphs_compiles_with_its_replay_of_chunks(capsys):
    replay = "--data.replay '{min_size: 1, batch_size: 8, updates: 1, admit: all}'"
    options = f"{TINY} {ATTENTION} {SCENES} {replay} --model.network.shared true --data.chunk_length 4"
    options, before = f"{options} --data.total_steps 64 --evaluation.episodes 0", graphs()
    fit(f"{options} --run_dir eager")
    fit(f"{options} --run_dir compiled --model.compile true")
    assert graphs() == before + 4 and "eagerly" not in "".join(capsys.readouterr())
    assert rows("compiled") == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in rows("eager")]


def test_a_setting_that_a_callback_changes_takes_effect_with_any_optimiser_and_hook():
    class Switch(Callback):
        def on_train_epoch_start(self, trainer, module):
            module.value_coef = 0.5 if trainer.current_epoch < 2 else 50.0

    class Hooked(PPO):
        calls = 0

        def on_after_backward(self):
            Hooked.calls += 1

    def weights(compile):
        torch.manual_seed(0)
        model = Hooked(compile=compile, optimizer="SGD", network={"hidden_sizes": []})
        return train(model, Switch(), env=toy_envs.Aim, **SMALL).lightning_module.state_dict()

    before = graphs()
    torch.testing.assert_close(weights(True), weights(False), atol=1e-6, rtol=1e-5)
    assert graphs() == before + 4 and Hooked.calls == 2 * 16


class Branching(PPO):
    def ppo_loss(self, batch):
        return super().ppo_loss(batch) * (2 if batch.advantage.sum() > 0 else 1)


class BranchingHead(GaussianHead):
    def sample(self, distribution, noise):
        return super().sample(distribution, noise if noise.sum() > 0 else -noise)


class BranchingEnv(Stairs):
    def observe(self, state):
        return state if state["stair"].any() else dict(state)


class Loops(Estimator):
    def forward(self, reward, value, discount, log_ratio):
        return reward, reward


@pytest.fixture
def traced(monkeypatch):
    """Trace as usual, but run the graphs without building C++, which takes ten times as long."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda call, options, **rest: compile(call, backend="aot_eager", **rest))


def trained(model_class, compile, model=None, *callbacks, **data):
    torch.manual_seed(0)
    return train(model_class(compile=compile, **model or {}), *callbacks, **SMALL | data).lightning_module.state_dict()


@pytest.mark.parametrize(
    ("model_class", "model", "data", "words", "left"),
    [
        (Branching, {}, {}, ["PPO updates", "ppo_loss", "test_compiled.py", "branching"], 2),
        (PPO, {"network": {"head": BranchingHead}}, {"env": toy_envs.Aim}, ["acting", "sample", "branching"], 2),
        (PPO, {}, {"env": BranchingEnv}, ["env's steps", "observe", "branching"], 3),
        (PPO, {"network": {"memory": "gru"}}, {"rollout_steps": 65, "chunk_length": 65}, ["data.chunk_length"], 2),
        (PPO, {"estimator": Loops}, {"rollout_steps": 129}, ["advantages", "model.estimator"], 2),
    ],
)
def test_a_part_that_cannot_be_compiled_is_named_once_and_the_others_still_are(
    model_class, model, data, words, left, caplog, traced
):
    before = graphs()
    found = [trained(model_class, compile, model, **data) for compile in (True, False)]
    (warning,) = [message for message in caplog.messages if "eagerly" in message]
    assert all(word in warning for word in words) and "\n" not in warning
    assert graphs() == before + left
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)


def test_without_a_compiler_it_says_so_and_runs_eagerly(caplog):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        found = [
            trained(PPO, compile, {"network": {"hidden_sizes": [3]}}, rollout_steps=6) for compile in (True, False)
        ]
    assert sum("eagerly" in message and "C++ compiler" in message for message in caplog.messages) == 3
    assert_equal(*found)


def test_a_tensor_env_agrees_with_eager_and_resumes_exactly_on_two_ranks():
    options = f"{TINY} {STAIRS} --config overlays/ddp --model.network.head beta --model.anneal_clip true"
    on_ranks(2, fit, f"{options} --run_dir eager")
    said = on_ranks(2, fit, f"{options} --run_dir compiled --model.compile true")
    assert said.count("Compiling") == 3 and "eagerly" not in said
    assert_close_runs("compiled", "eager")
    on_ranks(2, fit, f"{options} --run_dir resumed --model.compile true --trainer.max_epochs 2")
    on_ranks(2, fit, "--ckpt_path resumed/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert_same_run("resumed", "compiled")


@pytest.mark.parametrize(
    "options",
    [
        f"{STAIRS} --model.network.head gsde --config overlays/lstm --data.chunk_length 2 --model.signals.rnd rnd",
        f"{STAIRS} {ATTENTION} --model.network.head squashed --model.signals.count count",
        f"{STAIRS} --model.schedules.entropy_coef.end 0.1 --data.rollout_source staggered",
        "--data.env tests.toy_teams.Mixed --data.multi_agent.method mappo",
    ],
)
def test_the_built_in_plugins_are_traced_and_nothing_is_traced_after_the_first_epoch(options, capsys, traced):
    counts = []

    class Counting(PPO):
        def on_train_epoch_end(self):
            counts.append(graphs())

    before = graphs()
    assert main(shlex.split(f"fit {TINY} {options} --model.compile true --run_dir compiled"), Counting) == 0
    assert len(counts) == 10 and set(counts) == {counts[0]} and counts[0] >= before + 3
    assert "eagerly" not in "".join(capsys.readouterr())
    fit(f"{TINY} {options} --run_dir eager")
    assert rows("compiled") == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in rows("eager")]


@pytest.mark.parametrize("env", [Stairs, "CartPole-v1"])
def test_an_edit_to_acting_or_to_the_loss_takes_effect_when_a_callback_switches_it_on(env, traced, monkeypatch, caplog):
    act, ppo_loss = ActorCritic.act, PPO.ppo_loss

    def always_first(self, step, memory, noise=None):
        _, memory, extras = act(self, step, memory, noise)
        extras["sample"] = {name: part * (1 - self.is_edited) for name, part in extras["sample"].items()}
        return self.to_env(extras["sample"]), memory, extras

    class Edit(Spy):
        def on_train_epoch_start(self, trainer, module):
            super().on_train_epoch_start(trainer, module)
            module.policy.is_edited = trainer.current_epoch >= 2

    def constant(self, batch):
        return 0 * ppo_loss(self, batch) + 7 if self.policy.is_edited else ppo_loss(self, batch)

    monkeypatch.setattr(ActorCritic, "act", always_first)
    monkeypatch.setattr(PPO, "ppo_loss", constant)
    trained(PPO, True, {}, spy := Edit(), env=env)
    acted = [any(part.any() for batch in epoch for part in batch.action.values()) for epoch in spy.batches]
    assert acted == [True, True, False, False] and "eagerly" not in caplog.text
    assert [row["loss/total"] == 7 for row in spy.rows] == [False, False, True, True]


def test_copying_the_outputs_as_for_cuda_graphs_changes_nothing(traced, monkeypatch):
    plain = trained(PPO, True, env=Stairs)
    monkeypatch.setattr(compiling, "uses_cuda_graphs", lambda model: True)
    assert_equal(trained(PPO, True, env=Stairs), plain)


@pytest.mark.parametrize("accelerator", ["cpu", GPU])
def test_a_second_run_with_another_seed_and_rate_builds_nothing(accelerator):
    options = f"{TINY} --data.env examples.tensor_env.Pendulum --model.compile true --trainer.accelerator {accelerator}"
    fit(f"{options} --run_dir first")
    fit(f"{options} --run_dir eager --model.compile false")
    assert_close_runs("first", "eager")
    before = counters["inductor"]["fxgraph_cache_miss"], counters["aot_autograd"]["autograd_cache_hit"]
    fit(f"{options} --run_dir second --seed_everything 77 --model.learning_rate 0.005")
    assert counters["inductor"]["fxgraph_cache_miss"] == before[0]
    assert counters["aot_autograd"]["autograd_cache_hit"] == before[1] + 3
