import torch
from torch import nn

from tests.forks import on_ranks
from tests.helpers import TINY, assert_same_run, fit


class Running(nn.Module):
    """An extra loss with a buffer that follows its own rank's data."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, batch, output, policy):
        self.scale.lerp_(batch.advantage.abs().max(), 0.5)
        return output.value.square() * self.scale.item()


def test_a_buffer_of_the_users_resumes_exactly_on_two_ranks():
    options = f"{TINY} --config overlays/ddp --model.extra_losses.mine.class_path {__name__}.Running"
    on_ranks(2, fit, f"{options} --run_dir whole")
    on_ranks(2, fit, f"{options} --run_dir parts --trainer.max_epochs 2")
    on_ranks(2, fit, "--ckpt_path parts/checkpoints/last.ckpt --trainer.max_epochs -1")
    assert_same_run("whole", "parts")
