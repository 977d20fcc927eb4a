"""The load that every contender puts on its server. It needs NumPy alone, of any version.

A contender reads one JSON order a line, checks its result, runs it, and answers on one line.
"""

import functools
import json
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

MEAN, VARIANCE, EPSILON = 0.25, 4.0, 1e-5
"""The running statistics of every channel, for inference."""

Step = Callable[[], Any]
"""One call from ordinary arrays to ordinary arrays: y, or (y, dx) for a training step."""
MakeStep = Callable[[int, np.ndarray, np.ndarray | None], Step]
"""From a client's number, x, and dy for a training step."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def take_orders(make_step: MakeStep) -> None:
    print(json.dumps("ready"), flush=True)
    last = None
    for line in sys.stdin:
        print(json.dumps(_run(make_step, line != last, **json.loads(line))), flush=True)
        last = line


@functools.lru_cache(1)
def _tensors(*shape: int) -> np.ndarray:
    sample = np.random.default_rng(0).normal(1, 2, (2, 1, *shape[1:])).astype(np.float32)
    return np.repeat(sample, shape[0], axis=1)


def _run(
    make_step: MakeStep,
    is_new: bool,
    shape: list[int],
    training: bool,
    clients: int,
    seconds: float,
) -> Any:
    """Take one turn at a cell, after a warm-up. The first turn also checks each client's result."""
    x, dy = _tensors(*shape)
    steps = [make_step(number, x, dy if training else None) for number in range(clients)]
    start = threading.Barrier(clients)

    def work(step: Step) -> tuple[list[float], float]:
        try:
            if is_new:
                _check(step(), x, dy if training else None)
            step()
        finally:
            start.wait()
        latencies: list[float] = []
        began = now = time.perf_counter()
        while now < began + seconds or len(latencies) < 2:
            step()
            latencies.append(time.perf_counter() - now)
            now = time.perf_counter()
        return latencies, now - began

    with ThreadPoolExecutor(clients) as threads:
        runs = list(threads.map(work, steps))
    latencies = [latency for run, _ in runs for latency in run]
    return {"latencies": latencies, "seconds": max(elapsed for _, elapsed in runs)}


def _check(result: Any, x: np.ndarray, dy: np.ndarray | None) -> None:
    """Every sample of a batch is the same, so its first gives the statistics of the whole."""
    first, reduced = x[0].astype(np.float64), (1, 2)
    if dy is None:
        pairs = [(result, (first - MEAN) / np.sqrt(VARIANCE + EPSILON))]
    else:
        inv_std = 1 / np.sqrt(first.var(reduced, keepdims=True) + EPSILON)
        y, g = (first - first.mean(reduced, keepdims=True)) * inv_std, dy[0].astype(np.float64)
        dx = inv_std * (
            g - g.mean(reduced, keepdims=True) - y * (g * y).mean(reduced, keepdims=True)
        )
        pairs = list(zip(result, (y, dx), strict=True))
    for actual, expected in pairs:
        assert actual.shape == x.shape
        np.testing.assert_allclose(actual[[0, -1]], np.stack([expected] * 2), atol=2e-3)
