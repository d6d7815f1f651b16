import sys

from tests.helpers import TINY, run

SCRIPT = f"""
import shlex, sys
from importlib.util import find_spec

sys.modules["lit_ppo.features.agents"] = sys.modules["lit_ppo.features.games"] = None  # importing them now fails

from lit_ppo import load_agent
from lit_ppo.cli import main

path = "run/checkpoints/best.ckpt"
assert main(shlex.split("fit {TINY} --run_dir run")) == 0
assert main(["test", "--ckpt_path", path, "--episodes", "2"]) == 0
assert not find_spec("onnxruntime") or main(["export", "--ckpt_path", path]) == 0
assert load_agent(path).act([0.0] * 4) in (0, 1)
"""


def test_one_agent_is_trained_scored_exported_and_loaded_without_the_code_for_several():
    run([sys.executable, "-c", SCRIPT])
