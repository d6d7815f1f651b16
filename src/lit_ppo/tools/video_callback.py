"""A video at each evaluation, from the seed of its first episode."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback

from lit_ppo.runtime.callbacks.evaluation import Evaluation
from lit_ppo.runtime.lifecycle import lifecycle_of
from lit_ppo.support.distributed import fail_together
from lit_ppo.tools import video


class Videos(Callback):
    """Records an episode in each epoch that has an evaluation. W&B takes it from the folder, with that row."""

    def __init__(self, evaluation: Evaluation, folder: Path) -> None:
        self.evaluation, self.folder, self._recorded_at = evaluation, folder, 0
        video.prepare()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        with lifecycle_of(trainer).saving_first(trainer, "video"):
            self._record(trainer, pl_module)

    def _record(self, trainer: Any, pl_module: Any) -> None:
        data, rules = trainer.datamodule, (self.evaluation.deterministic, self.evaluation.max_steps)
        if pl_module.epoch_log.row.get("eval/return") is None or self._recorded_at == data.history.env_steps:
            return
        if self.evaluation.has_borrowed:  # no env can be made to render
            return
        self._recorded_at = steps = data.history.env_steps
        with fail_together():
            data.evaluation_envs.close()  # a simulator may limit how many envs exist at a time
            if trainer.is_global_zero:
                path, maker = self.folder / f"{steps}.mp4", self.evaluation.maker(data.env_maker)
                player = self.evaluation.player(pl_module.policy)
                video.record(pl_module.policy, maker, path, data.val_dataloader()[0], *rules, player)

    on_train_end = _record  # a run that a callback stops is evaluated only after the epoch's end
