import sys
import tomllib

import pytest

from lit_ppo.support.errors import BadInput
from lit_ppo.support.imports import EXTRA_OF_PACKAGE, resolve
from tests.helpers import ROOT


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / tmp_path.name).mkdir()
    for name, text in {"__init__": "", "maze": "SIZE = 7", "broken": "import a_missing_package"}.items():
        (folder / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return folder.name


def test_a_module_is_found_although_its_package_does_not_import_it(package):
    assert resolve("data.env", f"{package}.maze").SIZE == 7


@pytest.mark.parametrize(
    ("name", "cause"), [("broken", "a_missing_package"), ("broken.Env", "a_missing_package"), ("mace", "'mace'")]
)
def test_a_failed_import_names_its_cause(package, name, cause):
    with pytest.raises(BadInput, match=f"data.env: cannot import .*{cause}"):
        resolve("data.env", f"{package}.{name}")


@pytest.mark.parametrize(("name", "extra"), EXTRA_OF_PACKAGE.items())
def test_a_missing_optional_package_is_named_with_its_extra(name, extra, monkeypatch):
    assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(BadInput, match=f"data.wrappers: cannot import .*{name}.* needs the {extra} extra"):
        resolve("data.wrappers", f"{name}.Wrapper")
