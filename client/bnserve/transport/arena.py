"""The client's allocator over one stream's shared memory."""

import bisect
import itertools
import mmap
import threading
import time
from collections import deque

import numpy as np

from bnserve_kernels.arrays import Array
from bnserve_protos.wire import buffers
from bnserve_protos.wire.shared_memory import Attached

Block = tuple[int, int]
"""The start and the end of some pages."""

_LEAST_RESULT_BYTES = 256 << 10
"""A smaller result is quicker to copy out than to keep track of."""
_MOST_RESULTS = 32
"""How many results a process may leave in shared memory, where each can pin a whole mapping."""
_RESULTS_SHARE = 8
"""Results stay only in the first eighth of the memory, whose size is the server's budget."""

_results: set[range] = set()
"""The addresses of the results that are in shared memory."""


class Arena:
    """Allocates first fit, to keep offsets low: the server counts memory up to the highest."""

    def __init__(self, shared: Attached) -> None:
        self._shared, self._start = shared, shared.address
        self.bytes = np.frombuffer(shared.memory, np.uint8)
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

    def hand_over(self, block: Block, nbytes: int) -> Array | None:
        """Make `block` a result for the caller to keep, or return None if it must be copied out."""
        is_low = block[1] <= len(self.bytes) // _RESULTS_SHARE
        if nbytes < _LEAST_RESULT_BYTES or len(_results) >= _MOST_RESULTS or not is_low:
            return None
        _results.add(addresses := range(self._start + block[0], self._start + block[1]))
        memory = self.bytes.data[block[0] : block[0] + nbytes]
        return buffers.lease(memory, self._take_back, block, addresses)

    def offset_of(self, array: Array) -> int | None:
        """Return where a dense array starts, if it lies here and the server may use it in place.

        A result is an ordinary array, which a call that has timed out must no longer touch.
        """
        if array.base is None:
            return None
        address = array.ctypes.data
        if not 0 <= address - self._start < len(self.bytes):
            return None
        return None if any(address in one for one in _results.copy()) else address - self._start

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
            self._shared.discard(top, self._touched)
            self._touched = top
            return top

    def close(self) -> None:
        """Leave what is in use to its holders, and free the rest. Call it once nothing can be sent.

        No page is reused afterwards, as the server may still be reading its last calls.
        """
        with self._lock:
            if self._is_open:
                self._is_open = False
                self._collect()
                edges = [0, *itertools.chain(*self._blocks), self._touched]
                for start, end in zip(edges[::2], edges[1::2], strict=True):
                    self._shared.discard(start, end)
                self._shared.detach(self._blocks)

    def _take_back(self, block: Block, addresses: range) -> None:
        _results.discard(addresses)
        self.free(block)

    def _collect(self) -> None:
        while self._freed:
            self._blocks.remove(self._freed.popleft())
