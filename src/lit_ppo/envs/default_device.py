"""Keeping a simulator's `torch.set_default_device` to the simulator's own code.

Older versions of Genesis call it, and rely on it at every step. Everywhere else, a tensor that names no device is meant
for the CPU, where the random generators and the envs' arrays are. So while such an env is open, its default applies
only inside its methods. Closing the last one leaves the process as the simulator had set it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lit_ppo.envs.spaces.masks import METHOD

METHODS = ("reset", "step", "render", METHOD)

_defaults: list[torch.device] = []  # one for each such env that is open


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


def confine_default_device(env: Any) -> None:
    """If a default device has been set, apply it only to the calls of this new env, until that is closed."""
    device = _defaults[-1] if _defaults else torch.get_default_device()
    if device.type == "cpu":
        return
    torch.set_default_device(None)
    _defaults.append(device)
    for name in METHODS:
        if callable(method := getattr(env, name, None)):
            setattr(env, name, simulators_default_device()(method))
    close: Callable[[], None] = simulators_default_device()(env.close)

    def close_and_release() -> None:
        del env.close  # a second call must not release again
        try:
            close()
        finally:
            _defaults.pop()
            if not _defaults:
                torch.set_default_device(device)

    env.close = close_and_release
