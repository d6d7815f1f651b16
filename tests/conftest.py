import os
import sys
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.helpers")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test gets an empty working directory, a seed, and a W&B that has no account and reports nothing."""
    saved = dict(os.environ)
    for name in saved:
        if name.startswith(("WANDB_", "SLURM_")) and name != "WANDB_SERVICE":
            del os.environ[name]
    os.environ.update(
        WANDB_ERROR_REPORTING="false",
        NETRC=str(tmp_path / "no-netrc"),
        OMP_NUM_THREADS="1",
        XDG_CACHE_HOME=str(tmp_path_factory.getbasetemp() / "cache"),
        PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), saved.get("PYTHONPATH")])),
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a run adds its working directory
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(saved)
    for path in tmp_path.glob("*.py"):  # or the next test's file of that name would not be imported
        sys.modules.pop(path.stem, None)


@pytest.fixture
def config_of(capsys):
    """Give a function from the options of `fit` to the config that they print."""
    from tests.helpers import fit

    def printed(arguments):
        with pytest.raises(SystemExit) as stop:
            fit(f"{arguments} --print_config")
        assert stop.value.code == 0
        return yaml.safe_load(capsys.readouterr().out)

    return printed
