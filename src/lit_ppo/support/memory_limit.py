"""How much memory this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def memory_limit() -> tuple[int, str]:
    """Return the bytes of the tightest limit, and its name for a message."""
    return min([(psutil.virtual_memory().total, "this machine's memory"), *_cgroup_limits(), *_process_limits()])


def _process_limits() -> Iterator[tuple[int, str]]:
    """Yield the limit on the address space, which some schedulers set in place of a cgroup's."""
    if hasattr(psutil, "RLIMIT_AS") and (limit := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        yield limit, "the memory that ulimit -v allows"


def _cgroup_limits() -> Iterator[tuple[int, str]]:
    """Yield the limits of this process's cgroup and of those above it: SLURM sets the job's, and not the task's."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # version 2 names no controllers
            innermost = Path(name.lstrip("/"))
            for group in (innermost, *innermost.parents):
                file = CGROUP_ROOT / controllers / group / ("memory.limit_in_bytes" if controllers else "memory.max")
                if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():  # or it is "max"
                    yield int(limit), f"the memory that this job's cgroup allows ({file})"
