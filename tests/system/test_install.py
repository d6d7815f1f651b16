import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, rows, run


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_trains_a_preset_by_name(source):
    project = Path("project").absolute()
    for name in ("src", "configs"):
        shutil.copytree(ROOT / name, project / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run([sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", project])  # by way of the sdist
        (package,) = Path("dist").glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run([*git, *words])
        package = f"git+{project.as_uri()}"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    run([sys.executable, "-m", "pip", "install", *offline, "--target", "site", package])
    shutil.rmtree(project)

    os.environ["PYTHONPATH"] = str(Path("site").absolute())
    assert "site/lit_ppo" in run([sys.executable, "-c", "import lit_ppo; print(lit_ppo.__file__)"])
    assert Path("site/lit_ppo/py.typed").exists() and Path("site/lit_ppo/configs/overlays/ddp.yaml").exists()
    program = [sys.executable, "-m", "lit_ppo"] if source == "wheel" else [sys.executable, "site/bin/lit-ppo"]
    run([*program, "fit", "--config", "cartpole", "--trainer.max_epochs", "1"])
    (folder,) = Path("runs/cartpole").iterdir()
    assert len(rows(folder)) == 1
