"""Mending a new env's own methods, where no wrapper around it could.

A `reset` may take no `options`, or no `seed`, but every wrapper passes both on, even when they are None.

Older versions of Genesis call `torch.set_default_device`, and rely on it at every step. Everywhere else, a tensor that
names no device is meant for the CPU, where the random generators and the envs' arrays are. So while such an env is
open, its default applies only inside its methods. Closing the last one leaves the process as the simulator had set it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lit_ppo.envs.infos import ResetResult
from lit_ppo.envs.layers import AnyEnv
from lit_ppo.envs.spaces.masks import METHOD
from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import arguments_of

_defaults: list[torch.device] = []  # one for each such env that is open


def replace_method(env: AnyEnv, name: str, method: Callable[..., object]) -> None:
    setattr(env, name, method)


def complete_reset(env: AnyEnv) -> None:
    """Let this env's or wrapper's own `reset` be called with both arguments."""
    arguments = arguments_of(getattr(env, "reset", None))
    is_known = hasattr(getattr(env, "reset", None), "__code__")  # a compiled method does not show its arguments
    if is_known and "**" not in arguments and (lacking := {"seed", "options"} - arguments):
        replace_method(env, "reset", partial(_reset_without, lacking, type(env).__name__, env.reset))


def _reset_without(
    lacking: set[str], name: str, reset: Callable[..., ResetResult], /, *args: Any, **kwargs: Any
) -> ResetResult:
    """Leave out what `reset` lacks. It can do without the seed, since `Adapter` also seeds the env's generator."""
    if "options" in lacking and kwargs.get("options"):
        raise BadInput(
            f"data.env: {name}.reset takes no options, so it cannot be given {', '.join(map(str, kwargs['options']))}. "
            "Define it as reset(self, *, seed=None, options=None)."
        )
    return reset(*args, **{key: value for key, value in kwargs.items() if key not in lacking})


@contextmanager
def simulators_default_device() -> Iterator[None]:
    """Run an env's code with the default device that the open envs have set, if any."""
    if not _defaults or torch.get_default_device().type != "cpu":
        yield
        return
    torch.set_default_device(_defaults[-1])
    try:
        yield
    finally:
        torch.set_default_device(None)


def confine_default_device(env: AnyEnv) -> None:
    """If a default device has been set, apply it only to the calls of this new env, until that is closed."""
    device = _defaults[-1] if _defaults else torch.get_default_device()
    if device.type == "cpu":
        return
    torch.set_default_device(None)
    _defaults.append(device)
    for name in ("reset", "step", "render", METHOD):
        if callable(method := getattr(env, name, None)):
            replace_method(env, name, simulators_default_device()(method))
    close: Callable[[], None] = simulators_default_device()(env.close)

    def close_and_release() -> None:
        delattr(env, "close")  # a second call must not release again
        try:
            close()
        finally:
            _defaults.pop()
            if not _defaults:
                torch.set_default_device(device)

    replace_method(env, "close", close_and_release)
