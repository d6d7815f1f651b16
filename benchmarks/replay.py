"""What a large replay costs: a draw at two sizes, and saving as a share of a run. Use an idle machine.

python benchmarks/replay.py
"""

import tempfile
import time
from statistics import median

import torch
from pytorch_lightning import Trainer

from lit_ppo import PrioritizedReplay
from lit_ppo.cli import main

SIZES, BATCH, DRAWS = (50_000, 1_000_000), 512, 200


def full_replay(size: int) -> PrioritizedReplay:
    """Of steps like CartPole's."""
    replay, flags = PrioritizedReplay(size), torch.ones(size, 2, dtype=torch.bool)
    numbers = {"obs": torch.rand(size, 4), "returns": torch.rand(size), "score": torch.rand(size)}
    replay.add(numbers | {"action": flags[:, 0].long(), "first": flags[:, 0], "action_mask": flags})
    replay.update_priorities(torch.arange(size), torch.rand(size))
    return replay


def time_draws() -> None:
    replays = [full_replay(size) for size in SIZES]
    seconds: list[list[tuple[float, float]]] = [[] for _ in SIZES]
    for _ in range(10):  # in turns, so that a slow moment hits both
        for replay, times in zip(replays, seconds, strict=True):
            for priorities in torch.rand(DRAWS, BATCH):
                start = time.perf_counter()
                slots = replay.sample(BATCH).slots
                drawn = time.perf_counter()
                replay.update_priorities(slots, priorities)
                times.append((drawn - start, time.perf_counter() - drawn))
    for size, times in zip(SIZES, seconds, strict=True):
        draw, update = (median(column) * 1e6 for column in zip(*times, strict=True))
        print(f"{size:,} steps: a draw of {BATCH} takes {draw:.0f} us, and its new priorities {update:.0f} us")


def time_saves() -> None:
    """With the default saves and evaluations, on a fast env, where saving weighs the most."""
    save, seconds = Trainer.save_checkpoint, []

    def timed(*args, **kwargs) -> None:
        start = time.perf_counter()
        save(*args, **kwargs)
        seconds.append(time.perf_counter() - start)

    Trainer.save_checkpoint = timed
    options = "--config cartpole --config overlays/sil --data.replay.capacity 1e6 --data.total_steps 1.5e6"
    options += (
        " --data.vectorization native --data.num_envs 64 --wandb.mode disabled --trainer.enable_progress_bar false"
    )
    with tempfile.TemporaryDirectory(dir=".") as folder:
        start = time.perf_counter()
        assert main(["fit", *options.split(), "--run_dir", folder]) == 0
        total = time.perf_counter() - start
    print(
        f"{len(seconds)} saves took {sum(seconds) / total:.1%} of {total:.0f} s; the longest took {max(seconds):.2f} s"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    time_draws()
    time_saves()
