from pathlib import Path
from types import SimpleNamespace

import pytest

from lit_ppo.rollout import plan as sizes
from lit_ppo.support import memory_limit
from lit_ppo.support.errors import BadInput

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def cgroups(monkeypatch):
    """Give a function that lays out the kernel's files on a machine of 64 GiB."""
    monkeypatch.setattr(memory_limit, "OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(memory_limit, "CGROUP_ROOT", Path("root"))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GIB))

    def lay_out(own, files):
        if own:
            Path("own").write_text(f"{own}\n")
        for name, limit in files.items():
            Path("root", name).parent.mkdir(parents=True, exist_ok=True)
            Path("root", name).write_text(f"{limit}\n")

    return lay_out


@pytest.mark.parametrize(
    ("own", "files", "gib", "named"),
    [
        (None, {}, 64, "this machine's memory"),
        ("0::/job", {"job/memory.max": "max"}, 64, "this machine's memory"),
        ("0::/job", {"job/memory.max": 100 * GIB}, 64, "this machine's memory"),
        ("0::/", {"memory.max": 2 * GIB}, 2, "root/memory.max"),
        (
            "0::/job/step/task",
            {"job/memory.max": 3 * GIB, "job/step/memory.max": 8 * GIB, "job/step/task/memory.max": "max"},
            3,
            "root/job/memory.max",
        ),
        (
            "5:cpu:/other\n4:memory:/job/task\n0::/",
            {"memory/job/memory.limit_in_bytes": 5 * GIB, "memory/job/task/memory.limit_in_bytes": V1_UNLIMITED},
            5,
            "root/memory/job/memory.limit_in_bytes",
        ),
        # A container is told the host's name for its cgroup, but has that cgroup mounted as the root.
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": GIB}, 1, "root/memory/memory.limit_in_bytes"),
    ],
)
def test_the_tightest_limit_applies(cgroups, own, files, gib, named):
    cgroups(own, files)
    limit, name = memory_limit.memory_limit()
    assert limit == gib * GIB and named in name


def test_a_replay_or_a_rollout_larger_than_its_share_of_the_cgroup_is_refused(cgroups):
    cgroups("0::/job", {"job/memory.max": 6 * GIB})
    sizes.check_replay_fits("data.replay.capacity", 2**21, 1024 - sizes.BYTES_PER_SLOT)
    with pytest.raises(BadInput, match=r"data.replay.capacity .* needs 4.0 GiB .*cgroup.*job/memory.max.* 2.0 GiB"):
        sizes.check_replay_fits("data.replay.capacity", 2**21, 1024 - sizes.BYTES_PER_SLOT, replays=2)
    sizes.check_rollout_fits(2**20, 3, 1024)
    with pytest.raises(BadInput, match=r"4.0 GiB a rollout.*cgroup.* 3.0 GiB"):
        sizes.check_rollout_fits(2**20, 4, 1024)
