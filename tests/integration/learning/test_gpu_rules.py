"""What a GPU requires and a CPU does not. `tests/second_device.py` has the rules."""

import os

import pytest
import torch
from gymnasium.spaces import Box
from pytorch_lightning.plugins import MixedPrecision

from lit_ppo import PPO
from lit_ppo.features.attention import Attention
from lit_ppo.features.heads import GSDEHead
from lit_ppo.support import distributed
from tests.forks import on_ranks
from tests.helpers import assert_equal, train

SMALL = {"num_envs": 2, "rollout_steps": 8, "passes": 1, "num_minibatches": 2, "total_steps": 48}


def attend_and_draw_noise():
    from tests.second_device import DEVICE

    for heads, head_size, window, length in [(4, 32, 64, 1), (1, 4, 1, 5), (3, 8, 7, 2), (2, 5, 3, 2)]:
        memory = Attention(3, 8, 2, window, heads, head_size)
        inputs = torch.randn(length, 2, 3), torch.rand(length, 2) < 0.3, torch.stack([memory.initial_state()] * 2)
        expected = memory(*inputs)[0].detach()
        torch.testing.assert_close(memory.to(DEVICE)(*(part.to(DEVICE) for part in inputs))[0].cpu(), expected)

    head = GSDEHead(Box(-1, 1, (2,)), 3, sample_every=1000).to(DEVICE)
    assert head.noise((1000, 4), torch.Generator()).to(DEVICE).stride(0) == 0  # the repeats take no memory


def test_attention_can_use_the_efficient_kernel_and_gsde_moves_its_noise_once():
    on_ranks(1, attend_and_draw_noise)


def gather_a_replay():
    from tests.second_device import send_as_nccl

    torch.distributed.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=3)
    distributed.PIECE_BYTES = 1000
    send_as_nccl(free_bytes=1000)
    replays = [{"steps": torch.arange(5000 * rank), "rank": rank} for rank in range(3)]
    gathered = distributed.gather_on_first(replays[distributed.rank()])
    if distributed.rank() == 0:
        assert_equal(gathered, replays)
    torch.distributed.barrier()


def test_a_replay_that_is_larger_than_the_gpus_free_memory_reaches_rank_0():
    on_ranks(3, gather_a_replay)


@pytest.mark.parametrize("optimizer", ["Adam", lambda named: [torch.optim.SGD([own], 0.1) for _, own in named]])
def test_a_step_never_waits_to_read_the_loss_scale(optimizer, monkeypatch):
    scaler = torch.amp.GradScaler("cpu", 4.0)
    monkeypatch.setattr(scaler, "get_scale", None)
    train(PPO(optimizer=optimizer), trainer={"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}, **SMALL)
