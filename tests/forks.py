"""Commands and real DDP ranks, forked from a process that has already paid for the imports."""

import multiprocessing
import os
import shlex
import socket
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

from lightning_fabric.utilities import rank_zero_only

from lit_ppo.cli import main

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["lit_ppo.cli.fit", "tests.helpers", "tests.ranks"])


class Process:
    """A command, in a process group of its own, forked from a process that has paid for the imports."""

    def __init__(self, arguments, variables):
        self.log = Path(f"{len(list(Path().glob('*.log')))}.log")
        self.log.touch()
        self.process = SERVER.Process(target=_main, args=(arguments, os.environ | variables, self.log))
        self.process.start()
        self.pid = self.process.pid

    def result(self):
        self.process.join(300)
        assert self.process.exitcode is not None, "it hangs"
        return self.process.exitcode, self.log.read_text()


def _main(arguments, variables, log):
    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.clear()
    os.environ.update(variables)
    rank_zero_only.rank = int(variables.get("RANK", variables.get("SLURM_PROCID", 0)))  # Lightning reads it at import
    multiprocessing.set_start_method(None, force=True)
    sys.orig_argv = [sys.executable, "-m", "lit_ppo", *shlex.split(arguments)]
    sys.exit(main(shlex.split(arguments)))


def free_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return server.getsockname()[1]


def on_ranks(ranks, function, *arguments):
    """It must return on every rank. Gives all that they printed."""
    with tempfile.NamedTemporaryFile("r") as output:
        try:
            _run(ranks, output.name, function, arguments)
        finally:
            print(said := output.read())
    return said


def _run(ranks, output, function, arguments):
    shared = os.environ | {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = [
        SERVER.Process(target=_as_rank, args=(rank, shared, output, function, arguments)) for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    try:
        while (running := [p.sentinel for p in processes if p.exitcode is None]) and not any(
            p.exitcode for p in processes
        ):
            assert wait(running, timeout=300), "the ranks hang"
        assert [process.exitcode for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def _as_rank(rank, variables, output, function, arguments):
    for stream in (1, 2):  # or they would print wherever the first test that forked did
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.clear()
    os.environ.update(variables, LOCAL_RANK=str(rank))
    rank_zero_only.rank = rank  # Lightning reads it at import
    multiprocessing.set_start_method(None, force=True)
    function(*arguments)
