"""Timing contenders side by side on a noisy machine."""

import contextlib
import gc
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

Call = Callable[[], object]

_WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def restart_with_warm_allocator() -> None:
    """Start again with a malloc that keeps its pages, so that no contender pays for faults."""
    if not _WARM_ALLOCATOR.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **_WARM_ALLOCATOR})


def seconds_per_call(call: Call, calls: int) -> float:
    """The mean over `calls` calls in a row, with the garbage collector off."""
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls
    finally:
        gc.enable()


def race(
    contenders: Mapping[str, Call],
    *,
    rounds: int = 3,
    samples: int = 3,
    sample_seconds: float = 0.002,
    settle: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Each contender's median seconds for one call.

    The contenders take turns, so that a slow spell of the machine falls on all of them. A turn is
    `settle()`, a warm-up of one sample's length, and `samples` timed samples.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            settle()
            calls = _calls_in(call, sample_seconds)
            times[name] += [seconds_per_call(call, calls) for _ in range(samples)]
    return {name: statistics.median(values) for name, values in times.items()}


def wait_for_idle_threads(at_most: float = 0.25) -> None:
    """Return once this process's other threads have stopped spinning. It asks Linux's /proc."""
    deadline = time.perf_counter() + at_most
    while _running_threads() > 1 and time.perf_counter() < deadline:
        time.sleep(0.0005)


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, values)))


def _calls_in(call: Call, seconds: float) -> int:
    call()
    calls, deadline = 0, time.perf_counter() + seconds
    while not calls or time.perf_counter() < deadline:
        call()
        calls += 1
    return calls


def _running_threads() -> int:
    running = 0
    for stat in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            running += ") R " in stat.read_text()
    return running
