"""GPU memory: a pool of blocks inside a budget, and copies to and from the host.

Every kernel runs on one stream, so a block may be handed out again as soon as its owner drops it.
"""

import contextlib
import ctypes
import queue
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bnserve_kernels.arrays import Array
from bnserve_kernels.cuda.target.driver import Driver
from bnserve_kernels.errors import ResourceExhausted

_SMALLEST = 512
CHUNK_BYTES = 2**20
DIRECT_BYTES = 2**16
"""Up to here the driver's own staging is quicker, and waits for no kernel."""
CONCURRENT_COPIES = 8


class FreeList:
    """The idle blocks of one size. Taking or returning one is a list operation, with no lock."""

    def __init__(self, size: int, allocate: Callable[[int], int]) -> None:
        self.size, self._allocate = size, allocate
        self.idle: list[int] = []

    def take(self) -> int:
        """Return a block's address, which its owner later appends to `idle`."""
        try:
            return self.idle.pop()
        except IndexError:
            return self._allocate(self.size)


class MemoryPool:
    """Allocates GPU memory within a budget, and keeps dropped blocks for reuse."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._free_lists: dict[int, FreeList] = {}
        self._held = 0
        self._budget = driver.machine.memory_bytes

    def free_list(self, size: int) -> FreeList:
        """Return the list of blocks of at least `size` bytes. Each doubling has eight sizes."""
        step = max(1 << size.bit_length() >> 4, _SMALLEST)
        size = max(size + step - 1 & -step, _SMALLEST)
        return self._free_lists.get(size) or self._free_lists.setdefault(
            size, FreeList(size, self._allocate)
        )

    def used(self) -> int:
        with self._lock:
            return self._held - self._idle_bytes()

    def set_budget(self, size: int) -> None:
        with self._lock:
            self._budget = size
            self._release_idle()

    def _allocate(self, size: int) -> int:
        with self._lock:
            too_much_idle = self._idle_bytes() > self._driver.machine.memory_bytes // 8
            if too_much_idle or self._held + size > self._budget:
                self._release_idle()
            if self._held + size > self._budget:
                raise ResourceExhausted(
                    f"the call needs {size} more bytes of GPU memory, and {self._held} of the "
                    f"budget of {self._budget} are in use",
                    "DEVICE_MEMORY",
                )
            try:
                address = self._driver.allocate(size)
            except ResourceExhausted:
                self._release_idle()
                address = self._driver.allocate(size)
            self._held += size
            return address

    def _idle_bytes(self) -> int:
        return sum(
            free_list.size * len(free_list.idle) for free_list in list(self._free_lists.values())
        )

    def _release_idle(self) -> None:
        for free_list in list(self._free_lists.values()):
            with contextlib.suppress(IndexError):
                while True:
                    self._driver.free(free_list.idle.pop())
                    self._held -= free_list.size


class _Stage(NamedTuple):
    pinned: int
    stream: int


class Transfers:
    """Copies dense arrays between host and GPU. The host's is free again when a method returns.

    A large one goes in chunks through two pinned buffers, so that the host fills or drains one
    while the other crosses the bus. They have streams of their own, and overlap other calls'
    kernels.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._pairs: queue.LifoQueue[list[_Stage]] = queue.LifoQueue()
        for _ in range(CONCURRENT_COPIES):
            self._pairs.put([])  # Filled on first use.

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
        """Yield each chunk's (stage, start, length), ordered between earlier and later kernels."""
        pair = self._pairs.get()
        try:
            while len(pair) < 2:
                pinned = self._driver.allocate_pinned(CHUNK_BYTES)
                pair.append(_Stage(pinned, self._driver.new_stream()))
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
