"""Gives each test its `candidate`s: the plug-ins of the seams that its `seams` mark names, or else of all.

pytest tests/contracts --plugin my_file.MyClass
pytest tests/contracts --plugin '{class_path: my_file.MyClass, init_args: {size: 3}}' --plugin-env my_envs.Maze
"""

import sys
from functools import cache
from pathlib import Path

import pytest

from lit_ppo import BadInput
from lit_ppo.runs.storage.yaml_files import parse_yaml
from tests.contracts.candidates import Candidate, built_in, candidates_for, from_examples


def pytest_addoption(parser):
    parser.addoption(
        "--plugin",
        action="append",
        dest="own_plugins",
        metavar="CLASS",
        help="check only this plug-in: my_file.MyClass, or {class_path: ..., init_args: {...}}. It may be repeated.",
    )
    parser.addoption("--plugin-env", metavar="ENV", help="check it on this data.env, if it needs certain spaces")


def pytest_configure(config):
    config.addinivalue_line("markers", "seams(*names): the seams whose plug-ins a contract test checks")
    if config.getoption("own_plugins", None):
        sys.path.insert(0, str(config.invocation_params.dir))
        try:
            _candidates(config)
        except BadInput as error:
            raise pytest.UsageError(str(error)) from error
    elif config.getoption("plugin_env", None):
        raise pytest.UsageError("--plugin-env needs --plugin.")


def pytest_generate_tests(metafunc):
    if "candidate" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("seams")
        chosen = [own for own in _candidates(metafunc.config) if marker is None or own.seam in marker.args]
        metafunc.parametrize("candidate", chosen, ids=[own.name for own in chosen])


def pytest_collection_modifyitems(config, items):
    """With --plugin, leave out the suites of the other seams, and the tests of the suites themselves."""
    if config.getoption("own_plugins", None):
        others = [item for item in items if item.path.parent == Path(__file__).parent and not _has_candidate(item)]
        items[:] = [item for item in items if item not in others]
        config.hook.pytest_deselected(items=others)


@pytest.fixture(autouse=True)
def in_the_users_folder(isolated, pytestconfig, monkeypatch):
    """A user's plug-in or env may open files by relative paths."""
    if pytestconfig.getoption("own_plugins", None):
        monkeypatch.chdir(pytestconfig.invocation_params.dir)


@cache
def _candidates(config):
    if not (given := config.getoption("own_plugins", None)):
        return [*built_in(), *from_examples()]
    env = config.getoption("plugin_env")
    return [own for text in given for own in candidates_for(parse_yaml(text, "--plugin"), env)]


def _has_candidate(item):
    return hasattr(item, "callspec") and isinstance(item.callspec.params.get("candidate"), Candidate)
