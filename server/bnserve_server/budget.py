"""One memory budget over everything whose size a client decides.

Memory is either reserved by a call in flight, or held: kept inputs, cached sessions, shared memory
and the inputs of waiting ranks. What is held is given up, least recently used first, whenever a
call needs the room. Everything here runs on the event loop.
"""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable

from bnserve_kernels.errors import ResourceExhausted
from bnserve_protos.wire.buffers import BufferPool
from bnserve_protos.wire.frames import CHUNK_BYTES

GRPC_WINDOW = 4 << 20
"""gRPC's own window, which it widens only to suit a network's bandwidth-delay product."""

_AMPLE_BYTES = 1 << 30
_SMALL_BYTES = 1 << 20
_LEAST_WAITERS = 8
_IDLE_BYTES = 384 << 20
"""The memory left to the process itself, which takes about 260 MiB with its kernels compiled."""


def default_total(memory: int) -> int:
    """Return half of what an idle server leaves of `memory`. gRPC's buffers need the rest."""
    return max((memory - _IDLE_BYTES) // 2, 32 << 20)


class Budget:
    """Counts the memory that calls reserve and that caches hold, and evicts to fit."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.reserved = 0
        self.held = 0
        self.buffers = BufferPool(min(total // 4, 1 << 30))
        self.window = GRPC_WINDOW if total >= _AMPLE_BYTES else max(total // 1024, 64 << 10)
        """What gRPC may queue for one stream. It is outside the budget, so it shrinks with it."""
        self._backlog = 0
        """What the calls that wait for room have queued outside the budget."""
        self._holdings: OrderedDict[Hashable, tuple[int, Callable[[], None]]] = OrderedDict()
        self._waiters: list[asyncio.Future[None]] = []

    def try_reserve(self, nbytes: int) -> bool:
        if self.reserved + nbytes > self._limit_for(nbytes):
            return False
        self.reserved += nbytes
        self._evict_to_fit(nbytes, reusable=nbytes)
        return True

    async def reserve(self, nbytes: int, timeout: float, window: int = 0) -> None:
        """Reserve `nbytes`, waiting up to `timeout` seconds unless too many calls wait already.

        `window` is what the call's channel may queue meanwhile.
        """
        backlog = 2 * (CHUNK_BYTES + window)  # Its first frame and the window, each about twice.
        may_wait = self._backlog + backlog <= max(self.total // 4, _LEAST_WAITERS * backlog)
        if nbytes <= self._limit_for(nbytes) and may_wait:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    return await self._wait_for(nbytes, backlog)
        raise ResourceExhausted(
            f"the call needs {nbytes} bytes, and the server's memory budget of {self.total} "
            f"(--memory-budget) has room for {max(self._limit_for(nbytes) - self.reserved, 0)}",
            "MEMORY_BUDGET",
        )

    def release(self, nbytes: int) -> None:
        self.reserved -= nbytes
        while self._waiters:
            if not (waiter := self._waiters.pop(0)).done():
                waiter.set_result(None)

    def hold(self, key: Hashable, nbytes: int, evict: Callable[[], None]) -> None:
        """Count `nbytes` under `key` until `drop`, or until `evict` is called, perhaps at once."""
        self.drop(key)
        if self.reserved + nbytes > self.total:
            evict()
            return
        self._holdings[key] = nbytes, evict
        self.held += nbytes
        self._evict_to_fit(nbytes, reusable=0)

    def holds(self, key: Hashable) -> bool:
        return key in self._holdings

    def touch(self, key: Hashable) -> None:
        self._holdings.move_to_end(key)

    def drop(self, key: Hashable) -> int:
        """Stop counting `key`, and return its bytes."""
        nbytes = self._holdings.pop(key, (0,))[0]
        self.held -= nbytes
        return nbytes

    def pin(self, key: Hashable) -> int:
        """Turn what is held under `key` into a reservation, and return its bytes."""
        nbytes = self.drop(key)
        self.reserved += nbytes
        return nbytes

    async def _wait_for(self, nbytes: int, backlog: int) -> None:
        self._backlog += backlog
        try:
            while not self.try_reserve(nbytes):
                self._waiters.append(asyncio.get_running_loop().create_future())
                await self._waiters[-1]
        finally:
            self._backlog -= backlog

    def _limit_for(self, nbytes: int) -> int:
        """Return the limit for a call. Large ones leave some over, so that small ones get in."""
        return self.total if nbytes <= _SMALL_BYTES else self.total - self.total // 16

    def _evict_to_fit(self, added: int, reusable: int) -> None:
        while self.reserved + self.held > self.total and self._holdings:
            _, (nbytes, evict) = self._holdings.popitem(last=False)
            self.held -= nbytes
            evict()
        if added > _SMALL_BYTES:
            # Idle buffers count too, but for those that this very call is about to use.
            self.buffers.trim(self.total - self.reserved - self.held + reusable)
