"""Building the plug-ins that a config names."""

import re
from collections.abc import Container, Iterable, Mapping
from inspect import signature
from typing import Any, TypeVar

from lit_ppo.seams import Plugin
from lit_ppo.support.errors import BadInput, suggestion
from lit_ppo.support.imports import Choice, class_and_arguments
from lit_ppo.support.user_state import remember_settings

P = TypeVar("P", bound=Plugin)

# The short names of the built-in plug-ins, by base class.
BUILT_IN = {
    "ActionHead": {
        "gaussian": "lit_ppo.networks.heads.GaussianHead",
        "beta": "lit_ppo.features.heads.BetaHead",
        "squashed": "lit_ppo.features.heads.SquashedHead",
        "gsde": "lit_ppo.features.heads.GSDEHead",
        "bins": "lit_ppo.features.heads.BinsHead",
    },
    "encoder": {"board": "lit_ppo.features.board.Board"},
    "optimizer": {"muon": "lit_ppo.features.muon.muon"},
    "Memory": {
        "gru": "lit_ppo.networks.memory.GRU",
        "lstm": "lit_ppo.networks.memory.LSTM",
        "attention": "lit_ppo.features.attention.Attention",
    },
    "Body": {"mlp": "lit_ppo.networks.layers.MLP", "residual": "lit_ppo.features.residual.Residual"},
    "ValueHead": {
        "scalar": "lit_ppo.networks.value_heads.ScalarValue",
        "categorical": "lit_ppo.features.categorical_value.CategoricalValue",
        "none": "lit_ppo.networks.value_heads.NoValue",
    },
    "RewardSignal": {
        "count": "lit_ppo.features.exploration.CountBonus",
        "rnd": "lit_ppo.features.exploration.RND",
        "shaping": "lit_ppo.features.shaping.Shaping",
        "gail": "lit_ppo.features.imitation.gail.GAIL",
    },
    "Estimator": {"gae": "lit_ppo.algorithms.returns.GAE"},
    "LossTerm": {
        "distill": "lit_ppo.features.distill.Distill",
        "magnet": "lit_ppo.features.magnet.Magnet",
        "symmetry": "lit_ppo.features.symmetry.Symmetry",
    },
    "Proximal": {"ewma": "lit_ppo.features.ewma.EWMA"},
    "RolloutSource": {"staggered": "lit_ppo.features.stagger.Staggered"},
    "Schedule": {
        "linear": "lit_ppo.algorithms.schedules.Linear",
        "adaptive_kl": "lit_ppo.features.adaptive_kl.AdaptiveKL",
    },
}
# A plug-in cannot have these names, since they would clash with built-in loss/<name> metrics or with submodules.
RESERVED = ("policy", "value", "cost_value", "entropy", "total", "sil")


def with_class_path(key: str, choice: Choice, seam: type[Plugin] | str) -> Choice:
    """Replace a built-in plug-in's short name with its class path."""
    built_in = BUILT_IN.get(seam if isinstance(seam, str) else seam.__name__, {})
    path = choice.get("class_path") if isinstance(choice, dict) else choice
    if isinstance(path, str) and "." not in path and ":" not in path:
        if path.lower() not in built_in:
            wanted = " or ".join([*built_in, "a class path such as my_file.MyClass"])
            raise BadInput(f"{key} must be {wanted}, not {path[:100]!r}.{suggestion(path, built_in)}")
        choice = (choice if isinstance(choice, dict) else {}) | {"class_path": built_in[path.lower()]}
    return choice


def named_for_built_in(name: str, choice: Choice, seam: type[Plugin]) -> Choice:
    """Let an entry's name choose the built-in plug-in, so that `{distill: {teacher: ...}}` is enough."""
    return {"class_path": name} | choice if isinstance(choice, dict) and name in BUILT_IN[seam.__name__] else choice


def find_plugin(key: str, choice: Choice, seam: type[P]) -> tuple[type[P], dict[str, Any]]:
    """Return the class and the arguments that the config's `key` chooses, by a short name or a class path."""
    cls, arguments = class_and_arguments(key, with_class_path(key, choice, seam))
    if not (isinstance(cls, type) and issubclass(cls, seam)):
        given = getattr(cls, "__name__", f"an instance of {type(cls).__name__}")
        raise BadInput(f"{key} must name a subclass of lit_ppo.{seam.__name__}, not {given}.")
    return cls, arguments


def build_plugin(key: str, choice: Choice, seam: type[P], *first: Any, **offered: Any) -> P:
    """Build the chosen class. It gets `first`, its `init_args`, and any of `offered` that its constructor takes."""
    cls, arguments = find_plugin(key, choice, seam)
    # A module with no constructor of its own takes no arguments, whatever its signature says.
    constructor = signature((lambda: None) if cls.__init__ is Plugin.__init__ else cls)
    arguments = {name: value for name, value in offered.items() if name in constructor.parameters} | arguments
    try:
        constructor.bind(*first, **arguments)
    except TypeError as error:
        raise BadInput(f"{key}: {cls.__name__}{constructor} cannot be built: {error}.") from error
    plugin = cls(*first, **arguments)
    remember_settings(plugin)
    return plugin


def asked_for(attribute: str, askers: Iterable[object]) -> tuple[str, ...]:
    """Collect the names that the `askers` list in `attribute`. A string, as in `columns = ("reward")`, is one name."""
    lists = [getattr(asker, attribute) for asker in askers]
    return tuple(dict.fromkeys(name for names in lists for name in ([names] if isinstance(names, str) else names)))


def named_choices(key: str, choices: Mapping[str, Choice | None], taken: Container[str] = ()) -> dict[str, Choice]:
    """Check a mapping from names to plug-ins, and leave out those that null turns off."""
    if not isinstance(choices, Mapping):
        raise BadInput(f"{key} must map names to class paths, not {choices!r}.")
    for name in choices:
        if name in ("class_path", "init_args"):
            raise BadInput(f"{key} needs a name for each entry, as in {{my_name: {{class_path: ...}}}}.")
        if name in RESERVED or not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
            raise BadInput(f"{key}.{name}: a name has letters, digits, - and _, and is none of {', '.join(RESERVED)}.")
        if name in taken and choices[name] is not None:
            raise BadInput(f"{key}.{name}: that name is in use. Choose another.")
    return {name: choice for name, choice in choices.items() if choice is not None}
