"""The memory that a stream shares with a client on the same host."""

import contextlib
from collections.abc import Callable

import numpy as np

from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import Error, ResourceExhausted, invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire.errors import SHARED_MEMORY_FULL
from bnserve_protos.wire.shared_memory import Segment
from bnserve_server.services import Services

_LARGEST = 16 << 30
"""The most address space for one stream, as thousands must be able to map theirs."""


class SharedMemory:
    """One stream's segment, which counts against the budget up to the highest byte in use."""

    def __init__(self, services: Services, end: Callable[[Error], None]) -> None:
        self._services, self._end = services, end
        self._segment: Segment | None = None
        self._top = 0
        self._is_evicted = False

    def open(self) -> list[int]:
        """Make the memory and return its descriptor, or nothing if it cannot be had."""
        with contextlib.suppress(OSError):
            self._segment = Segment(min(self._services.budget.total, _LARGEST))
        return [self._segment.fd] if self._segment else []

    def view(self, name: str, place: pb.Attachment) -> Array:
        segment, start, nbytes = self._segment, place.shared_offset, place.size
        size, end = len(segment.memory) if segment else 0, start + nbytes
        if segment is None or end > size:
            expected = f"a place within the stream's {size} bytes of shared memory"
            raise invalid(name, expected, f"bytes {start} to {end}")
        if end > self._top or self._is_evicted:
            self._count(max(self._top, end))
        elif self._top:
            self._services.budget.touch(self)
        return np.frombuffer(segment.memory, np.uint8, nbytes, start)

    def shrink(self, top: int) -> None:
        """Count only the first `top` bytes, as far as the client has really freed the rest."""
        if self._segment:
            self._count(min(self._top, max(top, self._segment.resident_bytes())))

    def close(self) -> None:
        self._services.budget.drop(self)
        if self._segment:
            self._segment.close()
            self._segment = None

    def _count(self, top: int) -> None:
        self._top = top
        if top:
            self._services.budget.hold(self, top, self._evict)
        else:
            self._services.budget.drop(self)
        if self._is_evicted:
            raise _full()

    def _evict(self) -> None:
        self._services.metrics.evictions["shared_memory",] += 1
        self._is_evicted = True
        self._end(_full())


def _full() -> ResourceExhausted:
    message = "the server's memory budget has no room for this stream's shared memory"
    return ResourceExhausted(message, SHARED_MEMORY_FULL)
