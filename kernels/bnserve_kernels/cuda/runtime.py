"""The process's one GPU: its driver, memory, copies and loaded kernels."""

import contextlib
import functools
import itertools
import secrets
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bnserve_kernels.cuda.arguments import Variant
from bnserve_kernels.cuda.kernels.entries import entry
from bnserve_kernels.cuda.memory import MemoryPool, Transfers
from bnserve_kernels.cuda.target import Driver
from bnserve_kernels.cuda.tiling import variants


class Runtime:
    def __init__(self) -> None:
        self.driver = driver = Driver()
        self.machine = driver.machine
        self.pool = MemoryPool(driver)
        self.transfers = Transfers(driver)
        # Far from any number that a tensor, whose memory is used again, is likely to have held.
        self.launch_ids = itertools.count(2**62 + secrets.randbits(61))
        self.kernel = functools.cache(self._load)

    def warm(self) -> None:
        # Numba compiles one kernel at a time, but the others can be assembled meanwhile.
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(self.kernel, (None, *variants(self.machine))))

    @contextlib.contextmanager
    def ordered_with(self, streams: set[int]) -> Iterator[None]:
        """Launch after what is queued on callers' `streams`, and before what they queue next."""
        others = streams - {0}
        for stream in others:
            self.driver.order(stream, 0)
        yield
        for stream in others:
            self.driver.order(0, stream)

    def _load(self, variant: Variant | None) -> Any:
        return self.driver.load(entry(variant, self.machine.threads))


@functools.cache
def runtime() -> Runtime:
    """Return the process's runtime. `open_device` makes the first call, under its lock."""
    return Runtime()
