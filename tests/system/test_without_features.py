"""The core needs nothing from `features/`."""

import os
import shutil
import sys
from pathlib import Path

import lit_ppo
from tests.helpers import TINY, rows, run

PACKAGE = Path(lit_ppo.__file__).parent


def test_cartpole_trains_resumes_and_is_scored_with_every_feature_deleted():
    """Features are imported only by name, so if none is needed, no one of them is."""
    shutil.copytree(PACKAGE, "copy/lit_ppo", ignore=shutil.ignore_patterns("features", "__pycache__"))
    env = os.environ | {"PYTHONPATH": str(Path("copy").absolute())}
    assert "copy/lit_ppo" in run([sys.executable, "-c", "import lit_ppo; print(lit_ppo.__file__)"], env=env)
    run(f"{TINY} --run_dir run --trainer.max_epochs 2", env=env)
    run(f"{TINY} --run_dir run", env=env)
    assert [row["env_steps"] for row in rows("run")] == [*range(32, 321, 32)]
    words = [sys.executable, "-m", "lit_ppo", "test", "--ckpt_path", "run/checkpoints/last.ckpt", "--episodes", "2"]
    assert "return" in run(words, env=env)
