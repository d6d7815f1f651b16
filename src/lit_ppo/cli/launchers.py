"""Who starts the ranks (torchrun, srun or the command itself), and how each gets a connection to rank 0."""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil
import torch.distributed as dist
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy

from lit_ppo.envs.workers import STOP_SIGNALS
from lit_ppo.support.errors import BadInput, TrainingError, one_line
from lit_ppo.support.stop_signals import blocked

Plugin = TypeVar("Plugin")

CONNECTION = "LIT_PPO_CONNECTION"  # the environment variable that passes a child rank its socket's descriptor
PORT_KEY = "lit_ppo/port"
MEETING_SECONDS = 300  # imports from a shared filesystem can be much slower on one node than on another
NO_SRUN_SECONDS = 10
FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the ids from here on are of salloc's own shell and the like


def with_environment(plugins: Sequence[Plugin], num_nodes: int) -> Sequence[Plugin | ClusterEnvironment]:
    """Say who starts the ranks, where Lightning would guess wrong."""
    if _has_environment(plugins):
        return plugins
    if _starts_its_own_ranks(num_nodes):  # Lightning would wait for srun
        return [*plugins, LightningEnvironment()]
    if _is_srun_task() and not SLURMEnvironment.detect():  # under salloc, Lightning would have each task train alone
        return [*plugins, SLURMEnvironment()]
    return plugins


def check_processes(trainer: Trainer, plugins: Sequence[object]) -> None:
    """Refuse a world size other than torchrun's or srun's: each process would train alone, or wait for ever."""
    if not isinstance(trainer.strategy, DDPStrategy | SingleDeviceStrategy):
        raise BadInput(f"trainer.strategy {type(trainer.strategy).__name__} is not supported: use auto or ddp.")
    if _has_environment(plugins) or _starts_its_own_ranks(trainer.num_nodes) or (environment := _detect()) is None:
        return
    is_slurm = isinstance(environment, SLURMEnvironment)
    nodes = int(os.environ.get("SLURM_NNODES", trainer.num_nodes)) if is_slurm else trainer.num_nodes
    if (started := environment.world_size()) != trainer.num_nodes * trainer.num_devices or nodes != trainer.num_nodes:
        raise BadInput(
            f"{'SLURM' if is_slurm else 'torchrun'} has {started} process(es) for this run, but "
            f"trainer.num_nodes x trainer.devices is {trainer.num_nodes} x {trainer.num_devices}. "
            "Set them to the nodes and the processes per node."
        )


def environment_of(trainer: Trainer) -> ClusterEnvironment | None:
    """Return the environment of a run with several ranks."""
    strategy = trainer.strategy
    return strategy.cluster_environment if isinstance(strategy, DDPStrategy) and trainer.world_size > 1 else None


def environment_of_launcher() -> ClusterEnvironment | None:
    """Return the environment of torchrun or srun, if one of them has started several ranks that can meet."""
    can_meet = not _is_batch_script() and {"MASTER_PORT", "SLURM_STEP_ID"} & os.environ.keys()
    environment = _detect() if can_meet else None
    return environment if environment and environment.world_size() > 1 else None


def start(environment: ClusterEnvironment, devices: int) -> Iterator[tuple[int, Connection, psutil.Popen]]:
    """Start this node's other ranks. Lightning's launcher would kill this rank, even in mid-save, if one ended."""
    # With LOCAL_RANK set, Lightning starts none itself.
    os.environ.update(_address(environment), WORLD_SIZE=str(environment.world_size()), LOCAL_RANK="0")
    for local_rank in range(1, devices):
        ours, theirs = socket.socketpair()
        variables = os.environ | {"LOCAL_RANK": str(local_rank), CONNECTION: str(theirs.fileno())}
        with theirs, blocked(STOP_SIGNALS):  # a signal must not end the rank during its imports
            process = psutil.Popen([sys.executable, *sys.orig_argv[1:]], env=variables, pass_fds=[theirs.fileno()])
        yield environment.global_rank() + local_rank, Connection(ours.detach()), process


def kill(children: list[psutil.Popen]) -> None:
    """Kill the ranks that `start` started, and their workers."""
    for child in children:
        with suppress(psutil.Error):  # it may be exiting by itself
            for worker in child.children(recursive=True):
                worker.kill()
        with suppress(psutil.Error):
            child.kill()
        child.wait()


def inherited() -> dict[int, Connection]:
    """Return the connection to the rank that started this one, if one did."""
    if (descriptor := os.environ.pop(CONNECTION, None)) is None:
        return {}
    os.set_inheritable(int(descriptor), False)
    return {0: Connection(int(descriptor))}


def meet(environment: ClusterEnvironment, seconds: float | None = None) -> tuple[dict[int, Connection], dist.Store]:
    """Connect rank 0 with each other rank. The caller must keep the store, since DDP's store shares its server."""
    rank = environment.global_rank()
    size = environment.world_size()
    address = environment.main_address
    lacks_srun = isinstance(environment, SLURMEnvironment) and _is_batch_script()
    seconds = seconds or (NO_SRUN_SECONDS if lacks_srun else MEETING_SECONDS)
    os.environ.update(_address(environment))
    try:
        store, *_ = next(dist.rendezvous("env://", rank, size, timeout=timedelta(seconds=seconds)))
        if rank == 0:
            return _accept(store, size - 1, seconds), store
        connection = _wrap(socket.create_connection((address, int(store.get(PORT_KEY))), seconds))
        connection.send_bytes(str(rank).encode())
        return {0: connection}, store
    except (dist.DistError, OSError, EOFError) as error:
        if lacks_srun:
            raise BadInput(
                "trainer.num_nodes is above 1, but no srun started the ranks. Put srun before python."
            ) from None
        raise TrainingError(
            f"The {size} ranks did not meet at {address}:{environment.main_port} ({one_line(error)}). "
            "Check whether a rank failed at start-up, or MASTER_PORT is in use."
        ) from None


def _detect() -> ClusterEnvironment | None:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    return SLURMEnvironment() if SLURMEnvironment.detect() or _is_srun_task() else None


def _is_srun_task() -> bool:
    """Return whether srun started this process as one of several tasks, whatever the job is called."""
    step = os.environ.get("SLURM_STEP_ID", "")
    is_step = step.isdecimal() and int(step) < FIRST_SPECIAL_STEP
    has_others = int(os.environ.get("SLURM_NTASKS", 1)) > 1
    is_typed_in_a_shell = "SLURM_PTY_PORT" in os.environ and os.isatty(0)  # that of `srun --pty bash`
    return is_step and has_others and not is_typed_in_a_shell and not TorchElasticEnvironment.detect()


def _accept(store: dist.Store, count: int, seconds: float) -> dict[int, Connection]:
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    with socket.create_server(("", 0), family=family, backlog=count, dualstack_ipv6=is_dual) as server:
        server.settimeout(seconds)
        store.set(PORT_KEY, str(server.getsockname()[1]))
        try:
            connections = [_wrap(server.accept()[0]) for _ in range(count)]
        finally:
            store.delete_key(PORT_KEY)  # torchrun keeps its store when it restarts the ranks
    return {int(connection.recv_bytes(16)): connection for connection in connections}


def _wrap(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    return Connection(connected.detach())


def _address(environment: ClusterEnvironment) -> dict[str, str]:
    return {"MASTER_ADDR": environment.main_address, "MASTER_PORT": str(environment.main_port)}


def _has_environment(plugins: Sequence[object]) -> bool:
    """Return whether the user has said who starts the processes."""
    return any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)


def _starts_its_own_ranks(num_nodes: int) -> bool:
    return _is_batch_script() and num_nodes == 1


def _is_batch_script() -> bool:
    """Return whether SLURM's variables are those of a batch script. Only srun adds the step's id."""
    return "SLURM_NTASKS" in os.environ and "SLURM_STEP_ID" not in os.environ and not TorchElasticEnvironment.detect()
