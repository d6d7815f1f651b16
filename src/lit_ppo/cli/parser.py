"""The keys of `fit`. Lightning's parser gives them their defaults and their help, and builds the objects they name."""

import json
import os
import re
import sys
from argparse import ArgumentError
from contextlib import nullcontext, redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml
from jsonargparse import Namespace, set_dumper
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningArgumentParser

from lit_ppo.cli.classes import RunClasses, argument_types, constructors
from lit_ppo.cli.spelling import Hint
from lit_ppo.cli.stacking import COMMAND_LINE, ConfigLayer, Settings, keys_of
from lit_ppo.cli.subclasses import Subclasses
from lit_ppo.datamodule import RolloutDataModule
from lit_ppo.module import PPO
from lit_ppo.runs.callbacks.checkpoint import CheckpointConfig
from lit_ppo.runs.callbacks.evaluation import Evaluation
from lit_ppo.runs.callbacks.tracking import WandbConfig
from lit_ppo.runs.storage.hub_folder import is_exported
from lit_ppo.runs.storage.provenance import comparable
from lit_ppo.runs.storage.trust import check_trusted, not_trusted
from lit_ppo.runs.storage.yaml_files import to_yaml
from lit_ppo.support.errors import BadInput, count, file_path, one_line

T = TypeVar("T")


class Key(NamedTuple):
    hint: Hint
    default: object
    meaning: str


SECTIONS: dict[str, type] = {"evaluation": Evaluation, "checkpoint": CheckpointConfig, "wandb": WandbConfig}
RUN_KEYS = {
    "seed_everything": Key(int, 0, "The seed for all of the run's randomness."),
    "run_dir": Key(str | None, None, "The run's folder. By default it is `runs/<preset or env>/<time>`."),
    "ckpt_path": Key(str | None, None, "Resume from this checkpoint, with its config."),
    "init_from": Key(str | None, None, "Start a new run from this checkpoint's weights and statistics."),
    "init_parts": Key(list[str], [], "Take only the weights under these prefixes from `init_from`."),
}
PATHS = ("run_dir", "ckpt_path", "init_from")
TRAINER_DEFAULTS = {
    "trainer.max_epochs": -1,  # data.total_steps ends the run
    "trainer.devices": 1,  # each device multiplies the batch, so more must be asked for
    "trainer.log_every_n_steps": 0,  # metrics are logged once an epoch
    "trainer.enable_model_summary": False,
}
DESCRIPTION = "Train a policy, or resume a run. --trust lets an --init_from file or a Hub folder's config run any code."
PLAIN = re.compile(r"[\w\[\], -]*|\d*\.\d+")  # a word, a number or a list of them, which names no class and no file


def key_types(classes: RunClasses) -> dict[str, Hint]:
    types = {name: key.hint for name, key in RUN_KEYS.items()}
    for section, cls in {"data": classes.datamodule, "model": classes.model, "trainer": Trainer, **SECTIONS}.items():
        types |= keys_of(section, cls)
    # Lightning also takes objects for these, but a config gives only text.
    return types | {"trainer.accelerator": str, "trainer.default_root_dir": str | None}


def stack_settings(layers: list[ConfigLayer], types: dict[str, Hint]) -> Settings:
    """Merge the layers. WANDB_MODE overrides files, since a saved config always has a mode, but not options."""
    settings = Settings(types, layers)
    mode = os.environ.get("WANDB_MODE") or ("online" if os.environ.get("WANDB_SWEEP_ID") else None)
    if mode and settings.sources.get("wandb.mode") != COMMAND_LINE:
        mode = {"dryrun": "offline", "run": "online"}.get(mode, mode)
        settings.add(ConfigLayer({"wandb.mode": mode}, "WANDB_MODE"))
    for key in PATHS:
        file_path(key, settings.values.get(key) or "")
    for key, value in settings.values.items():
        if key.startswith("trainer.") and type(value) is int and abs(value) >= 2**63:
            raise BadInput(f"{key} is too large for torch: {value}.")
    return settings


def check_shared_configs(layers: list[ConfigLayer], types: dict[str, Hint]) -> None:
    """A config in a Hub folder came from someone else. Hold it to what `test` would let that folder import."""
    for layer in layers:
        path = Path(layer.source)
        if not (path.is_file() and is_exported(path.parent)):
            continue
        shared = Settings(types, [layer])
        final = stack_settings(layers, types).values
        # A mapping is merged into, so later layers may leave some of it.
        whole = [key for key, value in shared.values.items() if dict not in (type(value), type(final.get(key)))]
        replaced = [key for key in whole if final.get(key) != shared.values[key]]
        used = shared.tree(without=replaced)
        check_trusted(path.parent, used)
        for key, text in shared.raw:  # jsonargparse imports what these name
            if not PLAIN.fullmatch(text):
                raise not_trusted(path, key, text)
        if used.get("ckpt_path"):  # a resume runs whatever the checkpoint's config does
            raise not_trusted(path, "ckpt_path", f"./{used['ckpt_path']}")
        if any(key.endswith(".trust") and value for key, value in comparable(used).items()):
            raise not_trusted(path, "teacher", "a checkpoint to be trusted")


class Built(NamedTuple):
    """The objects that a config describes."""

    model: PPO
    data: RolloutDataModule
    evaluation: Evaluation
    checkpoint: CheckpointConfig
    wandb: WandbConfig
    trainer_options: dict[str, Any]


class Config:
    """The settings with all their defaults. `--help` and `--print_config` print here, and exit.

    Attributes:
        tree: The whole config as plain data. `build` removes the keys that a subclass sets itself.
    """

    def __init__(self, settings: Settings, flags: list[str], classes: RunClasses) -> None:
        set_dumper("yaml", to_yaml)  # so that a dump takes, and spells, the values that a run's config.yaml does
        self._classes = classes
        self._printing = [flag for flag in flags if flag.startswith("--print_config")]
        self._parser = _make_parser(classes)
        self._values = _parse(self._parser, settings, [flag for flag in flags if flag not in self._printing])
        if isinstance(loggers := self._values.trainer.logger, list):  # a resume may name its overlay again
            self._values.trainer.logger = list({repr(logger): logger for logger in loggers}.values())
        count("seed_everything", self._values.seed_everything, 0, 2**32 - 1)
        self.tree = self._as_tree(self._values)
        if self._printing and classes.are_plain:  # which keys a subclass uses is known only once it is built
            _parse(self._parser, settings, self._printing)

    def defaults(self) -> dict[str, Any]:
        return self._as_tree(self._parser.get_defaults())

    def build(self, subclasses: Subclasses) -> Built:
        built = self._instantiate(self._values)
        with redirect_stdout(sys.stderr) if self._printing else nullcontext():  # a notice is not part of the config
            for section, cls in self._classes.by_section.items():
                arguments = _arguments(cls, vars(built.get(section, Namespace())))
                built[section] = subclasses.construct(section, cls, arguments, self.tree[section])
        if self.tree["data"].get("num_minibatches") == "auto":  # a run's config holds the value that it used
            self.tree["data"]["num_minibatches"] = built.data.num_minibatches
        if self._printing:
            print(to_yaml(self.tree), end="")
            sys.exit(0)
        return Built(built.model, built.data, built.evaluation, built.checkpoint, built.wandb, vars(built.trainer))

    def _instantiate(self, values: Namespace) -> Namespace:
        """Note what a constructor raises, since jsonargparse buries it under a list of the types that it tried."""
        failures: list[BadInput] = []

        def make(cls: type[T], *args: Any, **kwargs: Any) -> T:
            try:
                return cls(*args, **kwargs)
            except Exception as error:
                problem = BadInput(f"{cls.__name__} cannot be made ({one_line(error)})")
                failures.append(error if isinstance(error, BadInput) else problem)
                raise

        try:
            return self._parser.instantiate(values, instantiators=[(make, object, True)])
        except Exception as error:
            raise failures[0] if failures else error from None

    def _as_tree(self, values: Namespace) -> dict[str, Any]:
        try:
            tree = json.loads(self._parser.dump(values, format="json", skip_unset=False))
        except (ValueError, TypeError) as error:
            classes = " or ".join(re.findall(r"class_path='(.+?)'", repr(values))) or "A class in the config"
            problem = "has a default argument that YAML cannot hold. Give that argument a value"
            raise BadInput(f"{classes} {problem}.") from error
        for section, cls in self._classes.by_section.items():
            tree[section] = _arguments(cls, tree.get(section, {}))
        for section in ("data", "evaluation"):
            for key in tree[section].keys() & {"env_kwargs", "tasks"}:  # JSON would make the key 1 the text "1"
                tree[section][key] = deepcopy(values[section][key])
        del tree["ckpt_path"]
        return tree


def _make_parser(classes: RunClasses) -> LightningArgumentParser:
    parser = LightningArgumentParser(prog="python -m lit_ppo fit", description=DESCRIPTION, exit_on_error=False)
    parser.add_argument("--config", action="config", help="A YAML file, or the name of a preset.")
    for name, key in RUN_KEYS.items():
        parser.add_argument(f"--{name}", type=key.hint, default=key.default, help=key.meaning)
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults(TRAINER_DEFAULTS)
    for section, cls in classes.by_section.items():
        # jsonargparse reads the source to see where `**kwargs` go, and often loses them. So each parent adds its own.
        _, *parents = constructors(cls).items()
        optional = {
            parent: {name for name, parameter in parameters.items() if parameter.default is not parameter.empty}
            for parent, parameters in parents
        }
        options: dict[str, Any] = {"instantiate": False, "fail_untyped": False, "sub_configs": True}
        parser.add_class_arguments(cls, section, skip=set().union(*optional.values()), **options)
        for parent, kept in optional.items():
            others = argument_types(cls).keys() - kept
            parser.add_class_arguments(parent, section, as_group=False, skip=others, **options)
    for section, cls in SECTIONS.items():
        parser.add_class_arguments(cls, section)
    return parser


def _parse(parser: LightningArgumentParser, settings: Settings, flags: list[str]) -> Namespace:
    # Every scalar is quoted or tagged, so that the parser cannot read it as another type.
    config = yaml.safe_dump(settings.tree(without=["ckpt_path"]), default_style='"', sort_keys=False)
    options = [f"--{key}={text}" for key, text in settings.raw]
    try:
        return parser.parse_args([f"--config={config}", *options, *flags])
    except ArgumentError as error:
        # Its message names the key, and then takes a page to list the allowed types. One of its causes is brief.
        cause: BaseException = error
        while str(cause).count("\n") > 1 and cause.__cause__:
            cause = cause.__cause__
        heading = [] if cause is error else str(error).splitlines()[:1]
        raise BadInput("\n  ".join([*heading, " ".join(str(cause).split())])) from error


def _arguments(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    """Keep the values of the arguments that the class and its parents name."""
    names = argument_types(cls)
    return {name: value for name, value in values.items() if name in names}
