"""What the `fit` command adds around training: evaluation, saving, stopping, progress and tracking."""

from pytorch_lightning import Trainer

from lit_ppo.data.datamodule import RolloutDataModule


def data_of(trainer: Trainer) -> RolloutDataModule:
    return trainer.datamodule  # type: ignore[attr-defined]
