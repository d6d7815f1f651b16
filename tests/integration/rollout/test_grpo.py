import shutil
import statistics

import gymnasium as gym
import pytest
import torch
from pytorch_lightning import Callback

from examples.grpo import Groups
from lit_ppo import PPO, load_agent
from tests.forks import on_ranks
from tests.helpers import ROOT, TINY, Spy, assert_equal, assert_same_run, cli, fit, rows, train

OPTIONS = f"--config grpo.yaml {TINY} --data.num_envs 8 --data.num_minibatches 3 --data.total_steps 1500"
LAST = "--ckpt_path run/checkpoints/last.ckpt"


@pytest.fixture(autouse=True)
def copied(isolated):
    for name in ("grpo.py", "grpo.yaml"):
        shutil.copy(ROOT / "examples" / name, name)


class Noted(Groups):
    segments = []  # noqa: RUF012

    def collect(self, actor, steps):
        Noted.segments += super().collect(actor, steps)
        return Noted.segments[-1:]


def test_the_steps_that_are_trained_on_have_their_groups_advantages():
    Noted.segments.clear()
    sizes = {"num_envs": 8, "passes": 1, "num_minibatches": 1, "total_steps": 500}
    torch.manual_seed(0)
    train(PPO(network={"value_head": "none"}), spy := Spy(), rollout_source=Noted, normalize_advantages=False, **sizes)
    assert len({len(segment.reward) for segment in Noted.segments}) > 1
    starts = torch.stack([segment.step.obs["obs"][0] for segment in Noted.segments]).view(-1, 4, 4)
    assert (starts == starts[:, :1]).all() and len(starts[:, 0].unique(dim=0)) == len(starts)
    for segment, (batch,) in zip(Noted.segments, spy.batches, strict=True):
        returns, expected = segment.step.active.sum(0).tolist(), []  # CartPole pays 1 a step
        for env, length in enumerate(returns):
            group = returns[env // 4 * 4 :][:4]
            advantage = (length - statistics.mean(group)) / (statistics.pstdev(group) or 1)
            expected += [(*obs, advantage) for obs in segment.step.obs["obs"][:length, env].tolist()]
        found = torch.cat([batch.step.obs["obs"], batch.advantage[..., None]], -1)[batch.step.active]
        torch.testing.assert_close(torch.tensor(sorted(found.tolist())), torch.tensor(sorted(expected)))


@pytest.mark.parametrize("more", ["", "--data.vectorization async --data.num_workers 2 --model.network.memory gru"])
def test_it_resumes_exactly_and_its_policy_can_be_used(more, capsys):
    fit(f"{OPTIONS} {more} --run_dir whole")
    fit(f"{OPTIONS} {more} --run_dir run --trainer.max_epochs 3")
    fit(f"{LAST} --trainer.max_epochs -1")
    assert "not exact" not in "".join(capsys.readouterr())
    assert_same_run("whole", "run")
    assert rows("run")[-2]["env_steps"] < 1500 <= rows("run")[-1]["env_steps"]
    cli(f"test {LAST} --episodes 2")
    cli(f"export {LAST} --output policy.onnx")
    assert load_agent("run/checkpoints/last.ckpt").act(gym.make("CartPole-v1").reset(seed=0)[0]) in (0, 1)


class SavesEachRank(Callback):
    def __init__(self):
        self.sizes = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.sizes.append(batch.advantage.numel())

    def on_train_end(self, trainer, module):
        torch.save((self.sizes, module.policy.state_dict()), f"rank{trainer.global_rank}")


def test_two_ranks_whose_rollouts_differ_in_length_keep_the_same_weights():
    options = f"{OPTIONS} --config overlays/ddp --trainer.devices 2 --trainer.callbacks [{__name__}.SavesEachRank]"
    on_ranks(2, fit, f"{options} --data.total_steps 3000 --run_dir run")
    (sizes, weights), (other_sizes, other_weights) = (torch.load(f"rank{rank}") for rank in range(2))
    assert len(sizes) == len(other_sizes) and sizes != other_sizes
    assert_equal(weights, other_weights)
