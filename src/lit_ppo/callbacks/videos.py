"""A video at each evaluation, from the seed of its first episode."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from lit_ppo import video
from lit_ppo.callbacks import data_of
from lit_ppo.callbacks.evaluation import Evaluation
from lit_ppo.callbacks.tracking import WandbTracker
from lit_ppo.distributed import fail_together
from lit_ppo.seeding import Stream, derive_seed


class Videos(Callback):
    """Must come after `evaluation` among the callbacks."""

    def __init__(self, evaluation: Evaluation, folder: Path) -> None:
        self.evaluation, self.folder = evaluation, folder
        video.prepare()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        data, rules = data_of(trainer), (self.evaluation.deterministic, self.evaluation.max_steps)
        if data.extra_metrics.get("eval/return") is None:
            return
        with fail_together():
            if trainer.is_global_zero:
                path = self.folder / f"{data.history.env_steps}.mp4"
                video.record(pl_module.policy, data.env_maker, path, derive_seed(data.seed, Stream.EVALUATION), *rules)
                if isinstance(trainer.logger, WandbTracker):
                    trainer.logger.log_episode(path, data.history.env_steps)
