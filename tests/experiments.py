"""Envs and processes for the tests of `sweep` and `tune`."""

import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import psutil

from tests.forks import Process
from tests.toy_envs import Counter


class Paid(Counter):
    """An episode of one step, which pays `pay` whatever the policy does, and `luck` more in a run on seed 0."""

    def __init__(self, pay=0.0, luck=0.0, cost=0.0, breaks=False):
        super().__init__(length=1)
        self.pay, self.luck, self.cost, self.breaks = pay, luck, cost, breaks
        self.is_lucky = "--seed_everything=0" in sys.orig_argv

    def reward(self, action):
        if self.breaks and self.total > 20 and not Path("mended").exists():
            raise RuntimeError("the cable came loose")
        Path(f"gpus-{os.getpid()}").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
        return self.pay + self.luck * self.is_lucky

    def info(self):
        return {"cost": self.cost}


class Fatal(gym.Wrapper):
    """Pendulum. FATAL, as "signal target step...", counts the steps of all processes, and sends a signal at those."""

    def __init__(self):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=10))

    def step(self, action):
        if plan := os.environ.get("FATAL"):
            name, target, *steps = plan.split()
            with Path("steps").open("ab") as file:
                file.write(b".")
                if str(file.tell()) in steps:
                    file.flush()
                    pid = {"group": 0, "parent": os.getppid(), "run": os.getpid()}[target]
                    os.kill(pid, getattr(signal, name))
                    if (name, target) == ("SIGKILL", "parent"):
                        signal.pause()  # a run that outlived its parent would hang the test
        return self.env.step(action)


class Command(Process):
    def __init__(self, arguments, **variables):
        super().__init__(arguments, variables)

    def wait(self):
        """Return the exit code, once the whole group has ended."""
        code, _ = self.result()
        others = [own for own in psutil.process_iter() if _session_of(own) == self.process.pid]
        alive = psutil.wait_procs(others, 10)[1]
        assert [own for own in alive if own.status() != psutil.STATUS_ZOMBIE] == []
        return code


def _session_of(process):
    try:
        return None if process.status() == psutil.STATUS_ZOMBIE else os.getsid(process.pid)
    except (psutil.Error, ProcessLookupError):
        return None
