"""The model and the datamodule that `fit` would train with, for a command that only looks at them."""

from contextlib import ExitStack
from typing import Any

from pytorch_lightning import Trainer

from lit_ppo.cli import devices
from lit_ppo.cli.parser import ConfiguredCLI, key_types, stack_settings
from lit_ppo.cli.settings import read_arguments
from lit_ppo.cli.terminal import set_up_terminal
from lit_ppo.data.datamodule import RolloutDataModule
from lit_ppo.errors import BadInput
from lit_ppo.imports import find_modules_in_working_directory
from lit_ppo.module import PPO


class _Idle(ConfiguredCLI):
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        return Trainer(accelerator="cpu", devices=1, barebones=True)

    def fit(self, **kwargs: Any) -> None:
        """Builds the policy and trains nothing."""
        with ExitStack() as on_failure:
            on_failure.callback(self.datamodule.close_envs)
            self.datamodule.open_envs()
            with devices.choosing_threads(self.model):
                self.model.build(self.datamodule.spec)
            self.datamodule.plan_minibatches(self.model.policy, ranks=1)
            self.model.configure_optimizers()  # only to refuse a bad one
            on_failure.pop_all()


def instantiate(arguments: list[str], model_class: type[PPO]) -> tuple[PPO, RolloutDataModule]:
    """The envs are left open."""
    set_up_terminal()
    find_modules_in_working_directory()
    layers, flags = read_arguments(arguments, types := key_types(model_class))
    settings = stack_settings(layers, types)
    try:
        idle: Any = _Idle(settings, flags, model_class)
    except BadInput as error:
        raise settings.blame(error) from error
    return idle.model, idle.datamodule
