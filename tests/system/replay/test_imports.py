import subprocess
import sys


def test_the_replay_needs_no_lightning():
    code = "import sys; from lit_ppo import PrioritizedReplay; sys.exit('pytorch_lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
