"""Accepting a `reset` that takes no `options`, or no `seed`. Every wrapper passes both on, even when they are None."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import arguments_of


def complete_reset(env: Any) -> None:
    """Let this env's or wrapper's own `reset` be called with both arguments."""
    arguments = arguments_of(getattr(env, "reset", None))
    is_known = hasattr(getattr(env, "reset", None), "__code__")  # a compiled method does not show its arguments
    if is_known and "**" not in arguments and (lacking := {"seed", "options"} - arguments):
        env.reset = partial(_reset_without, lacking, type(env).__name__, env.reset)


def _reset_without(lacking: set[str], name: str, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Leave out what `reset` lacks. It can do without the seed, since `Adapter` also seeds the env's generator."""
    if "options" in lacking and kwargs.get("options"):
        raise BadInput(
            f"data.env: {name}.reset takes no options, so it cannot be given {', '.join(map(str, kwargs['options']))}. "
            "Define it as reset(self, *, seed=None, options=None)."
        )
    return reset(*args, **{key: value for key, value in kwargs.items() if key not in lacking})
