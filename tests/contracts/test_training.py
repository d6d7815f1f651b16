"""What holds for the plug-ins of every seam in a real fit: their weights train, and their state resumes."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from gymnasium.spaces import flatten
from pytorch_lightning import Callback

from lit_ppo import BadInput, load_agent
from tests.contracts.harness import assert_close, find, first_epoch_with_batches, make
from tests.helpers import make_trainer

PAUSE = 2  # epochs before the checkpoint
UNSAVED = (
    "Some state is not saved. Keep it in buffers, or in attributes that hold plain data such as tensors, numbers and "
    "lists, or define get_extra_state and set_extra_state."
)


class Watch(Callback):
    """Keeps the rows and the weights that got a gradient, and saves a checkpoint on the way."""

    def __init__(self, path=None):
        self.path, self.rows, self.trained = path, [], set()

    def on_after_backward(self, trainer, model):
        self.trained |= {weight for weight in model.parameters() if weight.grad is not None}

    def on_train_epoch_end(self, trainer, model):
        self.rows.append({name: value for name, value in model.epoch_log.row.items() if not name.startswith("time/")})
        if self.path and trainer.current_epoch + 1 == PAUSE:
            try:
                trainer.save_checkpoint(self.path)
            except BadInput as error:
                raise AssertionError(f"{error} {UNSAVED}") from error


class Run:
    def __init__(self, candidate):
        self.epochs = PAUSE + 2 * (first_epoch_with_batches(candidate) if candidate.seam == "BatchSource" else 1)
        self.folder = TemporaryDirectory()
        self.paused, self.last = (Path(self.folder.name, name) for name in ("paused.ckpt", "last.ckpt"))
        (self.model, self.data), self.watch = make(candidate, self.epochs), Watch(self.paused)
        trainer = make_trainer(self.watch, max_epochs=2 * self.epochs)  # a source may miscount its steps
        trainer.fit(self.model, datamodule=self.data)
        trainer.save_checkpoint(self.last)


run_of = cache(Run)


def test_every_weight_of_the_plug_in_gets_a_gradient(candidate):
    run = run_of(candidate)
    plugin = find(candidate, run.model, run.data)
    weights = (plugin if isinstance(plugin, torch.nn.Module) else run.model).named_parameters()
    idle = [name for name, weight in weights if weight.requires_grad and weight not in run.watch.trained]
    assert not idle, f"No gradient reached {', '.join(idle)} in a run. Freeze what is not to be trained."


def test_a_resumed_run_equals_an_unbroken_one(candidate):
    run = run_of(candidate)
    (model, data), watch = make(candidate, run.epochs), Watch()
    make_trainer(watch, max_epochs=2 * run.epochs).fit(model, datamodule=data, ckpt_path=run.paused, weights_only=True)
    assert len(watch.rows) == len(run.watch.rows) - PAUSE, f"A resumed run has another number of epochs. {UNSAVED}"
    for resumed, unbroken in zip(watch.rows, run.watch.rows[PAUSE:], strict=True):
        differing = [name for name in unbroken if resumed.get(name) != unbroken[name]]
        assert not differing, f"After a resume, {', '.join(differing[:4])} differed. {UNSAVED}"
    assert_close(model.state_dict(), run.model.state_dict(), f"A resume ends with other weights. {UNSAVED}", 0)


@pytest.mark.seams("ActionHead", "Memory", "Body")
def test_a_loaded_agent_acts_as_the_trained_one(candidate):
    run = run_of(candidate)
    spec, agents = run.data.spec, (run.model.agent(), load_agent(run.last, trust=True))
    spec.observation.seed(0)
    for observation in (spec.observation.sample() for _ in range(4)):
        info = {"action_mask": [True] * run.model.policy.masks.size} if run.model.policy.masks.size else None
        actions = (torch.tensor(flatten(spec.action, agent.act(observation, info))) for agent in agents)
        problem = "load_agent acts differently. It loads only state_dict, so keep what acting needs in buffers."
        assert_close(*actions, problem, tolerance=0)
