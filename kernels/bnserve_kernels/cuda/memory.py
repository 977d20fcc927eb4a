"""Device memory: a pool of blocks, inside a budget.

Every kernel runs on one stream, so a block may be handed out again as soon as its owner drops it.
"""

import contextlib
import threading

from bnserve_kernels.cuda.target import Driver
from bnserve_kernels.errors import ResourceExhausted

_SMALLEST = 512


class Block:
    """Memory that returns to its pool when it is dropped."""

    __slots__ = ("_idle", "address")

    def __init__(self, address: int, idle: list[int]) -> None:
        self.address, self._idle = address, idle

    def __del__(self) -> None:
        self._idle.append(self.address)


class Pool:
    """Taking and returning an idle block are single list operations, and need no lock."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._idle: dict[int, list[int]] = {}
        self._held = 0
        self.budget = driver.machine.memory_bytes

    def take(self, size: int) -> Block:
        # Eight sizes to each doubling.
        step = 1 << size.bit_length() >> 4 if size > 8 * _SMALLEST else _SMALLEST
        size = (size + step - 1) & -step or _SMALLEST
        try:
            idle = self._idle[size]
            return Block(idle.pop(), idle)
        except LookupError:
            return self._grow(size)

    def used(self) -> int:
        with self._lock:
            return self._held - self._idle_bytes()

    def set_budget(self, size: int) -> None:
        with self._lock:
            self.budget = size
            self._release_idle()

    def _grow(self, size: int) -> Block:
        with self._lock:
            hoarding = self._idle_bytes() > self._driver.machine.memory_bytes // 8
            if hoarding or self._held + size > self.budget:
                self._release_idle()
            if self._held + size > self.budget:
                raise ResourceExhausted(
                    f"the call needs {size} more bytes of GPU memory, and {self._held} of the "
                    f"budget of {self.budget} are in use",
                    "DEVICE_MEMORY",
                )
            try:
                address = self._driver.allocate(size)
            except ResourceExhausted:
                self._release_idle()
                address = self._driver.allocate(size)
            self._held += size
            return Block(address, self._idle.setdefault(size, []))

    def _idle_bytes(self) -> int:
        return sum(size * len(idle) for size, idle in self._idle.items())

    def _release_idle(self) -> None:
        for size, idle in self._idle.items():
            with contextlib.suppress(IndexError):
                while True:
                    self._driver.free(idle.pop())
                    self._held -= size
