"""What a large replay costs: its upkeep beside its gradient steps, and saving as a share of a run. Use an idle machine.

python benchmarks/replay.py
"""

import tempfile
import time
from collections import Counter

import torch
from pytorch_lightning import Callback, Trainer

from lit_ppo import PPO, PrioritizedReplay, RolloutDataModule
from lit_ppo.cli import main
from lit_ppo.features.imitation.sil_buffer import SILBuffer
from lit_ppo.support.trees import map_tensors
from lit_ppo.types import ReplayBatch

SIZES = (50_000, 1_000_000)


def time_shares() -> None:
    """In a run on CartPole whose replay is full from the first epoch on."""
    seconds: Counter[str] = Counter()

    def timed(owner: type, method: str, part: str) -> None:
        original = getattr(owner, method)

        def wrapper(self, *args):
            start = time.perf_counter()
            result = original(self, *args)
            if part != "steps" or isinstance(args[0], ReplayBatch):
                seconds[part] += time.perf_counter() - start
            return result

        setattr(owner, method, wrapper)

    class Fill(Callback):
        def on_train_epoch_start(self, trainer, module) -> None:
            if trainer.current_epoch == 1:
                replay = trainer.datamodule.collector.plugins["replay"].replay
                while len(replay) < replay.capacity:
                    replay.add(map_tensors(torch.clone, replay.steps))
                replay.update_priorities(torch.arange(len(replay)), torch.rand(len(replay)))
                seconds.clear()

    timed(PPO, "gradient_step", "steps")  # which include the new priorities
    timed(PrioritizedReplay, "sample", "draws")
    timed(SILBuffer, "_batch", "draws")
    timed(SILBuffer, "_prioritize", "priorities")
    timed(SILBuffer, "add", "inserts")
    for size in SIZES:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = Trainer(accelerator="cpu", max_epochs=-1, callbacks=[Fill()], **quiet)
        trainer.fit(PPO(), datamodule=RolloutDataModule(passes=1, replay={"capacity": size}))
        steps = seconds.pop("steps") - seconds["priorities"]
        shares = ", ".join(f"{part} {spent / steps:.0%}" for part, spent in seconds.items())
        print(f"{size:,} steps: {seconds.total() / steps:.0%} of the time of the replay's gradient steps ({shares})")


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
    time_saves()
    time_shares()
