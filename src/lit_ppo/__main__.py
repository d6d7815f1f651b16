import os
import signal
import sys

from lit_ppo.cli import main

if __name__ == "__main__":
    if sys.argv[1:2] == ["fit"] and os.name == "posix" and {"TORCHELASTIC_RUN_ID", "SLURM_STEP_ID"} & os.environ.keys():
        # A rank that died during its imports could not tell the others. `Shutdown.listening` lets these through.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
    sys.exit(main())
