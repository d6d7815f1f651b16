"""Released files name lit_ppo's classes by the paths that those had then."""

import csv
import shutil
from pathlib import Path

import pytest
import torch

from lit_ppo import PPO, RolloutDataModule, Segment, load_agent
from lit_ppo.runs.storage.trust import untrusted
from lit_ppo.support.imports import resolve, with_current_paths
from tests.fixtures.make import SIZES
from tests.helpers import ROOT, checkpoint, cli, fit, make_trainer, rows

# Every class of the first two releases that a config could name, by the key that took it.
RELEASED = {
    "model.network.head": "extensions.beta_head.BetaHead extensions.gsde_head.GSDEHead networks.heads.GaussianHead "
    "extensions.squashed_head.SquashedHead networks.heads.CategoricalHead networks.heads.MultiCategoricalHead",
    "model.network.memory": "networks.memory.GRU networks.memory.LSTM extensions.attention.Attention",
    "model.network.encoder": "extensions.board.Board networks.encoders.Flat networks.encoders.OneHot",
    "model.estimator": "algorithms.returns.GAE",
    "model.signals.mine": "extensions.count.CountBonus extensions.rnd.RND extensions.cost_limit.CostLimit",
    "model.extra_losses.mine": "extensions.distill.Distill extensions.magnet.Magnet extensions.symmetry.Symmetry "
    "core.protocols.LossTerm",
    "model.schedules.mine": "algorithms.schedules.Linear extensions.adaptive_kl.AdaptiveKL core.protocols.Schedule",
    "data.rollout_source": "extensions.stagger.Staggered rollout.whole_episodes.WholeEpisodes "
    "multiagent.turns.self_play.SelfPlay multiagent.turns.source.Turns core.protocols.RolloutSource",
    "data.batch_sources.mine": "replay.demonstrations.Demonstrations replay.ranked.RankedBuffer "
    "replay.sil_buffer.SILBuffer core.protocols.BatchSource",
    "data.wrappers": "envs.wrappers.KeepIndices envs.wrappers.PayForPosition envs.wrappers.DelayReward",
    "trainer.callbacks": "callbacks.evaluation.Evaluation callbacks.progress.Progress callbacks.shutdown.TimeLimit "
    "runtime.callbacks.evaluation.Evaluation runtime.callbacks.progress.Progress runtime.callbacks.shutdown.TimeLimit "
    "tools.experiments.pruning.Pruning",
    "trainer.plugins": "callbacks.checkpoint.AtomicIO runtime.callbacks.checkpoint.AtomicIO",
}
HEAD = "lit_ppo.extensions.beta_head.BetaHead"
RUN = f"sweep/model.network.head={HEAD}/1"
LAST = f"{RUN}/checkpoints/last.ckpt"


@pytest.mark.parametrize(("key", "path"), [(key, path) for key in RELEASED for path in RELEASED[key].split()])
def test_each_released_class_is_found_and_needs_no_trust(key, path):
    now = with_current_paths(f"lit_ppo.{path}")
    cls = resolve(key, now)
    assert f"{cls.__module__}.{cls.__name__}" == now and path.endswith(f".{cls.__name__}")
    assert key.startswith("trainer.") or not list(untrusted({key: now}))


@pytest.mark.parametrize("path", ["lit_ppo.extensions.mine.RND", f"my.{HEAD}", "lit_ppo.Evaluation", RUN])
def test_no_other_path_changes(path):
    assert with_current_paths({"a": [path]}) == {"a": [path]}


@pytest.mark.parametrize(
    ("key", "path"),
    [
        ("data.env", "extensions.distill.Distill"),
        ("data.wrappers", "extensions.symmetry.Symmetry"),
        ("model.network.encoder", "extensions.distill.Distill"),
        ("data.env", "extensions.board.Board"),
        ("model.optimizer", "multiagent.turns.self_play.SelfPlay"),
        ("model.signals.mine", "module.PPO"),
    ],
)
def test_a_class_of_ours_under_another_key_needs_trust(key, path):
    now = with_current_paths(f"lit_ppo.{path}")
    assert list(untrusted({key: now})) == [(key, now)]


@pytest.fixture
def released():
    shutil.unpack_archive(ROOT / "tests/fixtures/format2_paths.zip")


@pytest.mark.parametrize(
    "how", [f"--ckpt_path {LAST}", f"--config {RUN}/config.yaml", f"--config mine.yaml {SIZES} --run_dir {RUN}"]
)
def test_a_run_goes_on_unchanged(released, how):
    names = "--seed_everything 1 --wandb.group sweep"
    fit(f"{how} {names} --trainer.max_epochs -1")
    assert [row["env_steps"] for row in rows(RUN)] == [16, 32, 48, 64]
    assert checkpoint(RUN)["run"]["changes"] == [] and not Path(RUN, "superseded").exists()
    assert "extensions" not in str(checkpoint(RUN)["run"]["config"]["model"])


@pytest.mark.parametrize("path", [LAST, "hub"])
def test_a_policy_is_scored_and_starts_a_new_run_without_trust(released, path):
    load_agent(path).act([1.0, 0.0, 0.0])
    cli(f"test --ckpt_path {path} --episodes 1", trusts_the_tests=False)
    fit(f"--config hub/config.yaml --init_from {path} --run_dir new --wandb.mode disabled --trainer.max_epochs 1")


def test_a_policy_is_exported_without_trust(released):
    cli(f"export --ckpt_path {LAST} --format hub --episodes 1 --output new", trusts_the_tests=False)
    assert "extensions.beta_head" not in Path("new/config.json").read_text()


@pytest.mark.parametrize("head", [HEAD, with_current_paths(HEAD)])
def test_old_and_new_runs_are_one_group(released, head):
    options = f"--config mine.yaml {SIZES} --trainer.max_epochs -1"
    if head == HEAD:
        cli(f"sweep {options} --grid model.network.head={head} --seeds 1-2 --output sweep")
    else:
        fit(f"--ckpt_path {LAST} --trainer.max_epochs -1")
        shutil.unpack_archive(ROOT / "tests/fixtures/format2_paths.zip", "old")
        shutil.copy(f"old/{RUN}/config.yaml", RUN)
        fit(f"--config overlays/classic {options} --model.network.head {head} --seed_everything 2 --run_dir sweep/new")
        cli("report sweep --output sweep")
    assert {row["runs"] for row in csv.DictReader(Path("sweep/curves.csv").read_text().splitlines())} == {"2"}


def test_a_search_goes_on(released):
    options = f"--config mine.yaml {SIZES} --model.network.head {HEAD} --trainer.max_epochs -1"
    cli(f"tune {options} --finalists 1 --fresh_seeds 1 --output search --trials 2")
    assert Path("search/trials.csv").read_text().count(",complete,") == 2


def test_classes_that_a_script_passed_load_and_resume_with_their_state(released):
    model = PPO.load_from_checkpoint("script.ckpt")
    data = RolloutDataModule.load_from_checkpoint("script.ckpt")
    make_trainer().fit(model, datamodule=data, ckpt_path="script.ckpt")
    (keeper,) = (part for part in model.modules() if type(part).__name__ == "Keeper")
    old, new = keeper.segments
    assert type(old) is Segment and old.reward.shape == new.reward.shape and not torch.equal(old.reward, new.reward)
