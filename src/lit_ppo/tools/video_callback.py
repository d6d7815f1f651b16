"""A video at each evaluation, from the seed of its first episode."""

from pytorch_lightning import Callback, LightningModule, Trainer

from lit_ppo.runs.building import make_referee
from lit_ppo.runs.callbacks.evaluation import Evaluation
from lit_ppo.runs.internals import data_of, model_of
from lit_ppo.runs.lifecycle import lifecycle_of
from lit_ppo.runs.storage.run_folder import RunFolder
from lit_ppo.support.distributed import fail_together
from lit_ppo.tools import video


class Videos(Callback):
    """Records an episode in each epoch that has an evaluation. W&B takes it from the folder, with that row."""

    def __init__(self, evaluation: Evaluation, folder: RunFolder) -> None:
        self.evaluation = evaluation
        self.folder = folder
        self._recorded_at = 0
        video.prepare()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        with lifecycle_of(trainer).saving_first("video"):
            self._record(trainer, pl_module)

    def _record(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, data = model_of(trainer), data_of(trainer)
        is_due = model.epoch_log.row.get("eval/return") is not None and self._recorded_at != data.history.env_steps
        if not is_due or self.evaluation.has_borrowed:  # if it has, no env can be made to render
            return
        self._recorded_at = steps = data.history.env_steps
        with fail_together():
            data.evaluation_envs.close()  # a simulator may limit how many envs exist at a time
            if trainer.is_global_zero:
                maker = self.evaluation.maker(data.env_maker)
                recorded = video.record(make_referee(model.policy), maker, data.val_dataloader()[0])
                self.folder.write_video(steps, recorded.content)

    on_train_end = _record  # a run that a callback stops is evaluated only after the epoch's end
