"""The `fit` command's options, and how they reach LightningCLI."""

import json
import os
import re
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import yaml
from jsonargparse import set_dumper
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from lit_ppo.cli.settings import COMMAND_LINE, Settings, keys_of
from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.module import PPO
from lit_ppo.runs.callbacks.checkpoint import CheckpointConfig
from lit_ppo.runs.callbacks.evaluation import Evaluation
from lit_ppo.runs.callbacks.tracking import WandbConfig
from lit_ppo.runs.storage.yaml_files import to_yaml
from lit_ppo.support.errors import BadInput, count, file_path

SECTIONS = {"evaluation": Evaluation, "checkpoint": CheckpointConfig, "wandb": WandbConfig}
PATHS = {
    "run_dir": "The run's folder. By default it is runs/<preset or env>/<time>.",
    "ckpt_path": "Resume from this checkpoint, with its config.",
    "init_from": "Start a new run from this checkpoint's weights and statistics.",
}
TRAINER_DEFAULTS = {
    "max_epochs": -1,  # data.total_steps ends the run
    "devices": 1,  # each device multiplies the batch, so more must be asked for
    "log_every_n_steps": 0,  # metrics are logged once an epoch
    "enable_model_summary": False,
}
DESCRIPTION = "Train a policy, or resume a run. --trust lets an --init_from file or a Hub folder's config run any code."
CANNOT_SAVE = "has a default argument that YAML cannot hold. Give that argument a value in init_args"


def key_types(model_class: type = PPO, datamodule_class: type = RolloutDataModule) -> dict[str, Any]:
    types: dict[str, Any] = {"seed_everything": int} | dict.fromkeys(PATHS, str | None)
    classes: dict[str, type] = {"data": datamodule_class, "model": model_class, "trainer": Trainer, **SECTIONS}
    for section, cls in classes.items():
        types |= keys_of(section, cls)
    # Lightning also takes objects for these, but a config gives only text.
    return types | {"trainer.accelerator": str, "trainer.default_root_dir": str | None}


def stack_settings(layers: list[tuple[dict[str, Any], str]], types: dict[str, Any]) -> Settings:
    """Merge the layers. WANDB_MODE overrides files, since a saved config always has a mode, but not options."""
    settings = Settings(types)
    for tree, source in layers:
        settings.add(tree, source)
    mode = os.environ.get("WANDB_MODE") or ("online" if os.environ.get("WANDB_SWEEP_ID") else None)
    if mode and settings.sources.get("wandb.mode") != COMMAND_LINE:
        settings.add({"wandb.mode": {"dryrun": "offline", "run": "online"}.get(mode, mode)}, "WANDB_MODE")
    for key in PATHS:
        file_path(key, settings.values.get(key) or "")
    for key, value in settings.values.items():
        if key.startswith("trainer.") and type(value) is int and abs(value) >= 2**63:
            raise BadInput(f"{key} is too large for torch: {value}.")
    return settings


class ConfiguredCLI(LightningCLI):
    """LightningCLI, fed from `Settings`, with `fit` as its one subcommand."""

    def __init__(self, settings: Settings, flags: list[str], model_class: Any, datamodule_class: Any) -> None:
        self.settings = settings
        set_dumper("yaml", to_yaml)  # so that --print_config spells values as a run's config.yaml does
        # Every scalar is quoted or tagged, so that Lightning's parser cannot read it as another type.
        config = yaml.safe_dump(settings.tree(), default_style='"', sort_keys=False)
        options = {"exit_on_error": False, "prog": "python -m lit_ppo"}
        super().__init__(
            model_class,
            datamodule_class,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_kwargs={**options, "fit": {"description": DESCRIPTION, "dump_header": None}},
            args=["fit", f"--config={config}", *settings.raw, *flags],
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {"fit": {"model", "train_dataloaders", "val_dataloaders", "datamodule", "ckpt_path", "weights_only"}}

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--seed_everything", type=int, default=0, help="The seed for all of the run's randomness.")
        for key, meaning in PATHS.items():
            parser.add_argument(f"--{key}", type=str | None, help=meaning)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for section, cls in SECTIONS.items():
            parser.add_class_arguments(cls, section)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            with _short_errors(CANNOT_SAVE):  # for --print_config
                self.config = parser.parse_args(args)
        except ArgumentError as error:
            raise BadInput(_condense(str(error))) from error
        count("seed_everything", self.config.fit.seed_everything, 0, 2**32 - 1)

    def instantiate_classes(self) -> None:
        with _short_errors("cannot be made"):
            super().instantiate_classes()

    def full_config(self, defaults: bool = False) -> dict[str, Any]:
        """Return every key with its value, or with its default, as plain data."""
        parser = self._parser("fit")
        config = parser.get_defaults() if defaults else self.config.fit
        with _short_errors(CANNOT_SAVE):
            tree = json.loads(parser.dump(config, format="json", skip_unset=False))
        for section in ("data", "evaluation"):
            if "env_kwargs" in tree[section]:  # JSON would make the key 1 the text "1"
                tree[section]["env_kwargs"] = deepcopy(config[section].env_kwargs)
        del tree["ckpt_path"]
        return tree


@contextmanager
def _short_errors(problem: str) -> Iterator[None]:
    """Unwrap jsonargparse's ValueError for a key with several types, which buries the cause and has no traceback."""
    try:
        yield
    except ValueError as error:
        if isinstance(error.__cause__, BadInput):
            raise error.__cause__ from None
        if not str(error).startswith("Does not validate"):
            raise
        message, _, given = str(error).partition("\nGiven value")
        classes = " or ".join(re.findall(r"class_path='(.+?)'", given)) or "A value in the config"
        reasons = [own for own in message.split("\n  - ")[1:] if not own.startswith(("Expected a", "Not a valid"))]
        raise BadInput(_condense("\n".join([f"{classes} {problem}:", *reasons]))) from error


def _condense(message: str) -> str:
    """Keep the first line and three reasons of jsonargparse's message, which says why each allowed type failed."""
    lines = [" ".join(line.split()) for line in message.splitlines()]
    filler = re.compile(r"$|Subtypes|Given|Errors|Does not|- Expected a <class 'NoneType")
    reasons = [line.removeprefix("- ")[:200] for line in lines[1:] if not filler.match(line)]
    return "\n  ".join([lines[0], *reasons[:3]])
