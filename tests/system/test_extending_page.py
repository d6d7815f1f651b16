"""Every block of code in docs/extending.md runs as it is printed, in a folder that holds the examples."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, TINY, fit, rows, run

PAGE = (ROOT / "docs/extending.md").read_text()


def blocks(language):
    """Return each block, named after its section."""
    return [
        pytest.param(block, id=section.splitlines()[0])
        for section in re.split(r"^#+ (?=[A-Z])", PAGE, flags=re.MULTILINE)
        for block in re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
    ]


@pytest.fixture(autouse=True)
def copied(isolated):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)


def test_no_block_is_left_out():
    assert 2 * sum(len(blocks(language)) for language in ("python", "yaml", "sh")) == PAGE.count("```")


@pytest.mark.parametrize("code", blocks("python"))
def test_a_script_runs_and_its_own_assertion_holds(code):
    assert code.splitlines()[-1].startswith("assert ")
    Path("script.py").write_text(code)
    runpy.run_path("script.py", run_name="__main__")


@pytest.mark.parametrize("config", blocks("yaml"))
def test_a_config_trains_and_logs_the_plugins_that_it_names(config):
    Path("mine.yaml").write_text(config)
    fit(f"--config mine.yaml {TINY} --data.total_steps 64 --run_dir run")
    columns = {"smooth:": "loss/smooth", "curiosity.weight:": "schedule/signals.curiosity.weight"}
    (expected,) = (column for key, column in columns.items() if key in config)
    assert rows("run")[-1][expected] > 0


@pytest.mark.parametrize("command", blocks("sh"))
def test_the_contract_suites_run_on_a_readers_class(command):
    Path("my_file.py").write_text("from own_estimator import VTrace\n\nclass MyClass(VTrace): ...\n")
    words = [str(ROOT / word) if word.startswith("tests/") else word for word in shlex.split(command)]
    assert re.search(r"MyClass.* PASSED", run([sys.executable, "-m", *words, "-v", "-p", "no:cacheprovider"]))
