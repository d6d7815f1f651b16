"""Watch a run's resident memory over 1M steps, and fail if it keeps growing.

python benchmarks/memory.py [options for fit]
"""

import subprocess
import sys
import tempfile

import psutil

OPTIONS = "--config=cartpole --data.total_steps=1e6 --checkpoint.every_seconds=1"
ALLOWED_GROWTH = 0.02


def main() -> None:
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lit_ppo", "fit", *OPTIONS.split(), *sys.argv[1:], f"--run_dir={folder}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            for line in process.stdout:
                if " eval " in line:  # so from the first evaluation on, when everything has been loaded
                    memory = psutil.Process(process.pid).memory_info()
                    # Less the pages of mapped files, which the system takes and gives back as it likes.
                    samples.append((memory.rss - getattr(memory, "shared", 0)) / 2**20)
                    print(f"{line.split('/')[0]} steps: {samples[-1]:.1f} MiB", flush=True)
    if process.returncode:
        sys.exit(process.returncode)
    growth = max(samples) / samples[0] - 1
    print(f"The peak is {growth:.1%} above the first sample.")
    sys.exit(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
