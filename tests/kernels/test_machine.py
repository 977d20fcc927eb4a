"""Limits read from made-up cgroup trees."""

import os

import pytest

from bnserve_kernels import machine

CPUS = len(os.sched_getaffinity(0))
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V1, V2 = "3:cpu,cpuacct:/a/b\n2:memory:/a/b\n1:pids:/", "0::/a/b"


@pytest.mark.parametrize(
    ("membership", "files", "cpus", "memory"),
    [
        (None, {}, CPUS, MEMORY),
        (V2, {"a/b/cpu.max": "max 100000", "a/b/memory.max": "max"}, CPUS, MEMORY),
        (V2, {"a/b/cpu.max": "50000 100000", "a/b/memory.max": "1000"}, 1, 1000),
        (V2, {"a/b/cpu.max": "150000 100000"}, min(CPUS, 2), MEMORY),
        (V2, {"a/cpu.max": "1 1", "a/memory.max": "700", "a/b/memory.max": "1000"}, 1, 700),
        (V2, {"cpu.max": "1 1", "memory.max": "500"}, 1, 500),
        (V1, {"cpu/a/b/cpu.cfs_quota_us": "-1", "cpu/a/b/cpu.cfs_period_us": "9"}, CPUS, MEMORY),
        (V1, {"cpu/cpu.cfs_quota_us": "9", "cpu/cpu.cfs_period_us": "9"}, 1, MEMORY),
        (V1, {"memory/a/memory.limit_in_bytes": "4096"}, CPUS, 4096),
        (V1, {"memory/a/b/memory.limit_in_bytes": str(2**63 - 4096)}, CPUS, MEMORY),
    ],
)
def test_the_tightest_limit_on_the_way_to_the_root_holds(membership, files, cpus, memory, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (machine.cpu_count(tmp_path), machine.memory_limit(tmp_path)) == (cpus, memory)
