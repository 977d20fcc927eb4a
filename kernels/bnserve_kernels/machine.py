"""The share of the machine that this process may use: CPUs, memory and kernel threads."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from numbers import Integral
from pathlib import Path

from bnserve_kernels.errors import invalid

MAX_THREADS = 256
_ROOT = Path("/")
_threads = 0


def cpu_count(root: Path = _ROOT) -> int:
    """Count the CPUs in the affinity mask, or those in the cgroup's quota if they are fewer."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for group in _cgroups(root, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        ):
            case [quota, period] if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limit or 1 for limit in limits)


def memory_limit(root: Path = _ROOT) -> int:
    """Return the bytes of physical memory, or the cgroup's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups(root, "memory"):
        limits += _numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes")
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and all above it, in versions 1 and 2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(name.lstrip("/"))
                yield from (mount / level for level in (group, *group.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """Read the numbers in `files`. Return none where a file is absent or says "max"."""
    try:
        return [int(word) for file in files for word in (group / file).read_text().split()]
    except (OSError, ValueError):
        return []


def set_threads(threads: int) -> None:
    """Let each CPU call use up to `threads` threads, the caller's own included.

    Results are the same bits on any number.
    """
    global _threads
    _threads = _checked("threads", threads)


def get_threads() -> int:
    """Return what `set_threads` set, or else `BNSERVE_THREADS`, or else `cpu_count`."""
    global _threads
    if not _threads:
        text = os.environ.get("BNSERVE_THREADS") or str(min(cpu_count(), MAX_THREADS))
        _threads = _checked("BNSERVE_THREADS", int(text) if text.isdecimal() else text)
    return _threads


def _checked(name: str, threads: object) -> int:
    if not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise invalid(name, f"a whole number from 1 to {MAX_THREADS}", repr(threads))
    return int(threads)
