import shutil

import pytest
import torch
from pytorch_lightning import Callback
from torch._dynamo.utils import counters

from lit_ppo import PPO
from tests import toy_envs
from tests.forks import on_ranks
from tests.helpers import GPU, TINY, assert_equal, assert_same_run, checkpoint, fit, rows, train
from tests.system.cli.test_resume import ATTENTION, SCENES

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
    assert graphs() == before + 2 and "eagerly" not in "".join(capsys.readouterr())  # PPO's, and the replay's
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
    assert graphs() == before + 2 and "eagerly" not in "".join(capsys.readouterr())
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
    assert graphs() == before + 2 and Hooked.calls == 2 * 16


class Branching(PPO):
    def ppo_loss(self, batch):
        return super().ppo_loss(batch) * (2 if batch.advantage.sum() > 0 else 1)


@pytest.mark.parametrize(
    ("model_class", "model", "data", "reason"),
    [
        (Branching, {}, {}, "branching"),
        (PPO, {"network": {"memory": "gru"}}, {"rollout_steps": 65, "chunk_length": 65}, "data.chunk_length"),
        (PPO, {"network": {"hidden_sizes": [3]}}, {}, "C++ compiler"),
    ],
)
def test_where_it_cannot_apply_it_says_why_once_and_runs_eagerly(model_class, model, data, reason, caplog):
    found = []
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        for compile in (True, False):
            torch.manual_seed(0)
            found.append(train(model_class(compile=compile, **model), **SMALL | data).lightning_module.state_dict())
    (warning,) = [message for message in caplog.messages if "eagerly" in message]
    assert reason in warning and "\n" not in warning
    assert_equal(*found)


def test_several_ranks_say_so_and_run_eagerly():
    said = on_ranks(2, fit, f"{TINY} --config overlays/ddp --model.compile true --run_dir run")
    assert said.count("run eagerly: DDP") == 1 and rows("run")[-1]["env_steps"] == 320
