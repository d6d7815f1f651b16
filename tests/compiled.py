"""Helpers for compiled runs."""

import shutil
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import pytest
import torch
from torch._dynamo.aot_compile import AOTCompiledFunction

from tests.helpers import checkpoint, fit, rows

needs_a_compiler = pytest.mark.skipif(not any(map(shutil.which, ("g++", "clang++"))), reason="needs a C++ compiler")
COMPILE = torch.compile


def without_cpp(call, options=None, backend="aot_eager", **settings):
    """Trace as usual, but run the graphs without building C++, which takes several times as long."""
    guards = {key: value for key, value in (options or {}).items() if key == "guard_filter_fn"}
    return COMPILE(call, backend=backend, options=guards or None, **settings)


@contextmanager
def tracing_only():
    """Such graphs cannot be loaded again, and so are not cached."""
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as folder:
        patch.setattr(torch, "compile", without_cpp)
        patch.setattr(AOTCompiledFunction, "save_compiled_function", lambda *_: None)
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", folder)
        yield


def fit_without_cpp(arguments):
    with tracing_only():
        fit(arguments)


def assert_close_runs(a, b):
    assert rows(a) == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in rows(b)]
    first, second = checkpoint(a), checkpoint(b)
    torch.testing.assert_close(first["state_dict"], second["state_dict"], atol=1e-4, rtol=1e-3)
    states = (each["optimizer_states"][0]["state"] for each in (first, second))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)
    assert first["global_step"] == second["global_step"]
