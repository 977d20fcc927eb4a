"""The client's allocator over one stream's shared memory."""

import bisect
import contextlib
import mmap
import threading
import time
from collections import deque

import numpy as np

from bnserve_kernels.arrays import Array
from bnserve_protos.wire import buffers

Block = tuple[int, int]
"""The start and the end of some pages."""


class Arena:
    """Allocates first fit, to keep offsets low: the server counts memory up to the highest."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.bytes = np.frombuffer(memory, np.uint8)
        self._start = self.bytes.ctypes.data
        self._blocks: list[Block] = []
        # Appended to by finalizers, which may run anywhere and so must take no lock.
        self._freed: deque[Block] = deque()
        self._lock = threading.Lock()
        self._is_open = True
        self._touched = self._recent = 0
        self._next_trim = time.monotonic() + buffers.IDLE_SECONDS

    def reserve(self, nbytes: int) -> Block | None:
        """Take room for `nbytes` until `free`. Returns None if there is none."""
        size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            self._collect()
            start = 0
            for taken, end in self._blocks:
                if taken - start >= size:
                    break
                start = end
            if not self._is_open or not 0 < size <= len(self.bytes) - start:
                return None
            block = start, start + size
            bisect.insort(self._blocks, block)
            if start + size > self._recent:
                self._recent = start + size
                self._touched = max(self._touched, self._recent)
        return block

    def free(self, block: Block) -> None:
        self._freed.append(block)

    def allocate(self, nbytes: int) -> Array | None:
        """Return bytes that are free again once every view of them is gone, if there is room."""
        if (block := self.reserve(nbytes)) is None:
            return None
        return buffers.lease(self.bytes.data[block[0] : block[0] + nbytes], self.free, block)

    def offset_of(self, array: Array) -> int | None:
        """Return where a dense array starts, if it lies here."""
        if array.base is None:
            return None
        offset = array.ctypes.data - self._start
        return offset if 0 <= offset < len(self.bytes) else None

    @property
    def is_due_a_trim(self) -> bool:
        return bool(self._touched) and time.monotonic() > self._next_trim

    def trim(self) -> int | None:
        """Now and then, free the pages above all recent use, and return the new top."""
        if not self.is_due_a_trim:
            return None
        with self._lock:
            self._next_trim = time.monotonic() + buffers.IDLE_SECONDS
            self._collect()
            top, self._recent = self._recent, self._blocks[-1][1] if self._blocks else 0
            if not self._is_open or top == self._touched:
                return None
            # Where this is refused, as under gVisor, the pages stay and the server counts them.
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_REMOVE, top, self._touched - top)
            self._touched = top
            return top

    def close(self) -> None:
        """Never reuse or free a page again: the server may still be reading its last calls."""
        with self._lock:
            self._is_open = False

    def _collect(self) -> None:
        while self._freed:
            self._blocks.remove(self._freed.popleft())
