"""What users' callbacks and subclasses keep in a checkpoint."""

import pickle
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback

from lit_ppo import PPO, BadInput, BatchSource, RolloutDataModule, load_agent
from lit_ppo.runs.loading import load_policy
from tests.forks import on_ranks
from tests.helpers import ROOT, TINY, cli, fit, make_trainer, rows

DATA = {"num_envs": 1, "rollout_steps": 8, "passes": 1, "num_minibatches": 1, "total_steps": 16}
HERE = "tests.system.test_saved_state"


@dataclass(frozen=True)
class Stage:
    level: int
    scores: np.ndarray


def state():
    return {
        "numbers": [np.float64(1.5), np.float32(2), np.int64(3), np.bool_(True), 1j, b""],
        "arrays": (np.arange(6, dtype=np.int16).reshape(2, 3), np.array(["a", "bc"]), np.array([1.0], ">f4")),
        "window": deque([np.float32(0.5)], maxlen=3),
        "counts": [defaultdict(list, a=[1]), Counter(a=2), {np.int64(1): "key"}, {1}],
        "path": Path("some/where"),
        "stage": Stage(2, np.ones(2)),
    }


class KeepingCallback(Callback):
    def state_dict(self):
        return state()

    def load_state_dict(self, saved):
        self.loaded = saved


class KeepingHooks(Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["mine"] = state()

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.loaded = checkpoint["mine"]


class KeepingData(RolloutDataModule):
    def state_dict(self):
        return super().state_dict() | {"mine": state()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.loaded = saved["mine"]


class KeepingOptimizer(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"mine": state()}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.loaded = saved["mine"]


class KeepingModel(PPO):
    def get_extra_state(self):
        return state()

    def set_extra_state(self, saved):
        self.loaded = saved


class KeepingEncoder(torch.nn.Linear):
    """Its state decides the actions, so everything that loads a policy needs it."""

    def __init__(self, space):
        super().__init__(4, 4)
        self.stage = Stage(0, np.zeros(1))

    def forward(self, obs):
        self.stage = Stage(1, np.ones(3)) if torch.is_grad_enabled() else self.stage
        return super().forward(obs)

    def get_extra_state(self):
        return self.stage

    def set_extra_state(self, stage):
        self.stage = stage


def test_the_state_of_every_hook_resumes_with_its_values_and_types():
    for epochs, start in ((1, None), (2, "a.ckpt")):
        model, data = KeepingModel(optimizer=KeepingOptimizer), KeepingData(**DATA)
        trainer = make_trainer(*(callbacks := [KeepingCallback(), KeepingHooks()]), max_epochs=epochs)
        trainer.fit(model, datamodule=data, ckpt_path=start, weights_only=True)
        trainer.save_checkpoint("a.ckpt")
    for owner in (model, data, *callbacks, trainer.optimizers[0], KeepingModel.load_from_checkpoint("a.ckpt")):
        assert repr(owner.loaded) == repr(state())
    assert torch.load("a.ckpt", weights_only=True)["data"]["history"]["env_steps"] == 16


class HoldsFunctions(Callback):
    def __init__(self):
        self.state = {"rule": lambda: 1, "visits": defaultdict(lambda: 10), "epochs": np.int64(0)}

    def on_train_epoch_start(self, trainer, module):
        self.state["visits"]["epoch"] += self.state["rule"]()
        self.state["epochs"] += 1
        Path("seen").write_text(f"{self.state['visits']['epoch']} {self.state['epochs']}")

    def state_dict(self):
        return self.state

    def load_state_dict(self, saved):
        self.state = saved


class HoldsAGenerator(Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["lines"] = (line for line in "ab")


def test_functions_stay_in_place_and_the_rest_is_restored():
    options = f"{TINY} --trainer.callbacks+ {HERE}.HoldsFunctions --checkpoint.every_seconds 0 --run_dir run"
    fit(f"{options} --trainer.max_epochs 2")
    cli("test --ckpt_path run/checkpoints/last.ckpt --episodes 1")
    fit(f"{options} --trainer.max_epochs 3")
    assert Path("seen").read_text() == "13 3"


def test_the_first_save_names_what_could_not_be_resumed(capsys):
    fit(f"{TINY} --trainer.callbacks+ {HERE}.HoldsAGenerator", code=2)
    assert "checkpoint['lines'] could not be resumed" in capsys.readouterr().err


class KeepingSource(BatchSource):
    def get_extra_state(self):
        return state() | {"rule": self.rule}

    def set_extra_state(self, saved):
        assert saved.pop("rule") is self.rule
        Path(f"loaded-{torch.distributed.get_rank()}").write_text(repr(saved))

    def setup(self):
        self.rule = lambda: 1

    def batches(self, *_):
        return []


def test_a_plug_ins_extra_state_resumes_on_each_rank():
    options = f"{TINY} --data.batch_sources.mine {HERE}.KeepingSource --trainer.devices 2 --run_dir run"
    on_ranks(2, fit, f"{options} --trainer.max_epochs 1")
    on_ranks(2, fit, f"{options} --trainer.max_epochs 2")
    assert [Path(f"loaded-{rank}").read_text() for rank in (0, 1)] == [repr(state())] * 2


def test_an_encoders_extra_state_reaches_an_agent_a_resume_and_a_warm_start():
    options = f"{TINY} --model.network.encoder {HERE}.KeepingEncoder --evaluation.episodes 0 --trainer.max_epochs 1"
    fit(f"{options} --run_dir run")
    fit(f"{options} --run_dir run --trainer.max_epochs 2")
    fit(f"{options} --init_from run/checkpoints/last.ckpt")
    parts = load_policy(Path("run/checkpoints/last.ckpt"), trust=True)[0].modules()
    assert {repr(part.stage) for part in parts if isinstance(part, KeepingEncoder)} == {repr(Stage(1, np.ones(3)))}


def test_a_datamodule_that_leaves_out_the_runs_state_is_named_at_the_save():
    class Forgets(RolloutDataModule):
        def state_dict(self):
            return {"level": 1, "ranks": None}

    trainer = make_trainer(max_epochs=1)
    trainer.fit(PPO(), datamodule=Forgets(**DATA))
    with pytest.raises(BadInput, match=r"Forgets\.state_dict"):
        trainer.save_checkpoint("a.ckpt")


class Reads(Callback):
    def load_state_dict(self, saved):
        Path("loaded").write_bytes(pickle.dumps(saved))


def test_a_format_1_checkpoint_that_holds_numpy_values_opens_and_resumes():
    saved = torch.load(ROOT / "tests/fixtures/format1_plain.ckpt")
    saved["callbacks"]["Reads"] = {"best": np.float64(1.5), "window": np.arange(3, dtype=np.int8)}
    torch.save(saved, "old.ckpt")
    assert load_agent("old.ckpt").act([0.0] * 4) in (0, 1)
    fit(f"--ckpt_path old.ckpt --run_dir run --trainer.max_epochs -1 --trainer.callbacks+ {HERE}.Reads")
    assert repr(pickle.loads(Path("loaded").read_bytes())) == repr(saved["callbacks"]["Reads"]) and rows("run")
    with pytest.raises(pickle.UnpicklingError):  # the process allows no more than it did
        torch.load("old.ckpt", weights_only=True)
