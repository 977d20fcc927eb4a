"""Large buffers that come back for reuse, since fresh ones fault in page by page."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from bnserve_kernels.arrays import Array

IDLE_SECONDS = 10.0
"""How long unused memory is held in the hope of another call."""
_POOLED_BYTES = 256 << 10


def lease(memory: memoryview, on_return: Callable[..., object], *arguments: Any) -> Array:
    """Wrap `memory` in an array, and call `on_return`, on any thread, once its views are gone."""
    array = np.frombuffer(memory, np.uint8)
    weakref.finalize(array, on_return, *arguments).atexit = False
    return array


def keep_chunks_on_the_heap() -> None:
    """Make glibc reuse the memory of chunks, which it otherwise maps and unmaps one by one.

    Freeing one large block raises its thresholds for mapping and for trimming to suit that size.
    """
    np.empty(16 << 20, np.uint8)


class BufferPool:
    """A thread-safe pool of large buffers, which return to it when they are dropped."""

    def __init__(self, max_idle_bytes: int) -> None:
        self._max_idle_bytes = max_idle_bytes
        # Appended to by finalizers, which may run anywhere and so must take no lock.
        self._idle: deque[tuple[Array, float]] = deque()
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Array:
        if nbytes < _POOLED_BYTES:
            return np.empty(nbytes, np.uint8)
        with self._lock:
            # The newest is the likeliest to be in the cache.
            for index in reversed(range(len(self._idle))):
                if len(buffer := self._idle[index][0]) == nbytes:
                    del self._idle[index]
                    break
            else:
                self._trim(self._max_idle_bytes)
                buffer = np.empty(nbytes, np.uint8)
        return lease(buffer.data, self._give_back, buffer)

    def trim(self, max_bytes: int | None = None) -> None:
        """Free the buffers that have lain idle too long, and the oldest beyond `max_bytes`."""
        if self._idle:
            with self._lock:
                self._trim(self._max_idle_bytes if max_bytes is None else max_bytes)

    def _trim(self, max_bytes: int) -> None:
        idle = self._idle
        excess = sum(len(idle[index][0]) for index in range(len(idle))) - max_bytes
        stale = time.monotonic() - IDLE_SECONDS
        while idle and (excess > 0 or idle[0][1] < stale):
            excess -= len(idle.popleft()[0])

    def _give_back(self, buffer: Array) -> None:
        if len(buffer) <= self._max_idle_bytes:
            self._idle.append((buffer, time.monotonic()))
