"""Device memory: a pool of blocks, inside a budget.

Every kernel runs on one stream, so a block may be handed out again as soon as its owner drops it.
"""

import contextlib
import threading
from collections.abc import Callable

from bnserve_kernels.cuda.target import Driver
from bnserve_kernels.errors import ResourceExhausted

_SMALLEST = 512


class Block:
    """Memory that returns to its shelf when it is dropped."""

    __slots__ = ("address", "idle")
    address: int
    idle: list[int]

    def __del__(self) -> None:
        self.idle.append(self.address)


class Shelf:
    """The blocks of one size. Taking and returning one are single list operations, with no lock."""

    def __init__(self, size: int, allocate: Callable[[int], int]) -> None:
        self.size, self._allocate = size, allocate
        self.idle: list[int] = []

    def take(self) -> Block:
        try:
            address = self.idle.pop()
        except IndexError:
            address = self._allocate(self.size)
        block = Block()
        block.address, block.idle = address, self.idle
        return block


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._shelves: dict[int, Shelf] = {}
        self._held = 0
        self._budget = driver.machine.memory_bytes

    def shelf(self, size: int) -> Shelf:
        """Where to get at least `size` bytes. There are eight sizes to each doubling."""
        step = max(1 << size.bit_length() >> 4, _SMALLEST)
        size = max(size + step - 1 & -step, _SMALLEST)
        return self._shelves.get(size) or self._shelves.setdefault(
            size, Shelf(size, self._allocate)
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
            hoarding = self._idle_bytes() > self._driver.machine.memory_bytes // 8
            if hoarding or self._held + size > self._budget:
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
        return sum(shelf.size * len(shelf.idle) for shelf in list(self._shelves.values()))

    def _release_idle(self) -> None:
        for shelf in list(self._shelves.values()):
            with contextlib.suppress(IndexError):
                while True:
                    self._driver.free(shelf.idle.pop())
                    self._held -= shelf.size
