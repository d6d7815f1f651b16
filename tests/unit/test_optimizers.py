from functools import partial

import pytest
import torch

from lit_ppo.algorithms.optim import make_optimizers
from lit_ppo.support.errors import BadInput


def make(choice):
    model = torch.nn.Linear(1, 1)
    return make_optimizers(choice, model, [model], lr=0.1)


def test_adam_gets_ppos_epsilon_unless_told_otherwise():
    assert make("torch.optim.Adam").defaults["eps"] == 1e-5
    assert make({"class_path": "AdamW", "init_args": {"eps": 0.1}}).defaults["eps"] == 0.1


@pytest.mark.parametrize(
    "choice",
    [{"class_path": "torch.optim.SGD", "init_args": {"momentum": 0.5}}, partial(torch.optim.SGD, momentum=0.5)],
)
def test_any_optimiser_with_its_arguments(choice):
    optimizer = make(choice)
    assert (type(optimizer), optimizer.defaults["momentum"]) == (torch.optim.SGD, 0.5)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("torch.optim.Adum", "cannot import"),
        ("os.getcwd", "not a torch optimiser"),
        ({"init_args": {"lr": 1}}, "model.learning_rate"),
        ({"init_args": {"momentum": 1}}, "momentum"),
    ],
)
def test_refusals(choice, message):
    with pytest.raises(BadInput, match=message):
        make(choice)
