"""Copies between host and device.

A large one goes in chunks through two pinned buffers, so that the host fills or drains one while
the other crosses the bus. They have streams of their own, and overlap other calls' kernels.
"""

import contextlib
import ctypes
import queue
from collections.abc import Iterator
from typing import NamedTuple

from bnserve_kernels.arrays import Array
from bnserve_kernels.cuda.target import Driver

CHUNK_BYTES = 2**20
DIRECT_BYTES = 2**16
"""Up to here the driver's own staging is quicker, and waits for no kernel."""
CONCURRENT_COPIES = 8


class _Stage(NamedTuple):
    pinned: int
    stream: int


class Transfers:
    """Host arrays are dense, and are the caller's again as soon as a method returns."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._pairs: queue.LifoQueue[list[_Stage]] = queue.LifoQueue()
        pinned = driver.allocate_pinned(2 * CONCURRENT_COPIES * CHUNK_BYTES)
        for first in range(0, 2 * CONCURRENT_COPIES, 2):
            starts = (pinned + index * CHUNK_BYTES for index in (first, first + 1))
            self._pairs.put([_Stage(start, driver.new_stream()) for start in starts])

    def upload(self, target: int, source: Array) -> None:
        driver, host, size = self._driver, source.ctypes.data, source.nbytes
        if size <= DIRECT_BYTES:
            # A private copy: were the caller's memory pinned, the driver would read it later.
            private = (ctypes.c_char * size).from_buffer_copy(ctypes.string_at(host, size))
            driver.to_device(target, ctypes.addressof(private), size, 0)
            return
        with self._chunks(size) as chunks:
            for stage, start, length in chunks:
                driver.synchronize(stage.stream)
                ctypes.memmove(stage.pinned, host + start, length)
                driver.to_device(target + start, stage.pinned, length, stage.stream)

    def download(self, target: Array, source: int) -> None:
        driver, host, size = self._driver, target.ctypes.data, target.nbytes
        if size <= DIRECT_BYTES:
            driver.to_host(host, source, size, 0)
            driver.synchronize(0)
            return
        with self._chunks(size) as chunks:
            for stage, start, length in chunks[:2]:
                driver.to_host(stage.pinned, source + start, length, stage.stream)
            for index, (stage, start, length) in enumerate(chunks):
                driver.synchronize(stage.stream)
                ctypes.memmove(host + start, stage.pinned, length)
                for _, later, length in chunks[index + 2 : index + 3]:
                    driver.to_host(stage.pinned, source + later, length, stage.stream)

    @contextlib.contextmanager
    def _chunks(self, size: int) -> Iterator[list[tuple[_Stage, int, int]]]:
        """(stage, start, length) of each chunk. They follow earlier kernels, and precede later."""
        pair = self._pairs.get()
        try:
            for stage in pair:
                self._driver.order(0, stage.stream)
            starts = enumerate(range(0, size, CHUNK_BYTES))
            yield [(pair[index % 2], at, min(CHUNK_BYTES, size - at)) for index, at in starts]
        finally:
            try:
                for stage in pair:
                    self._driver.synchronize(stage.stream)
            finally:
                self._pairs.put(pair)
