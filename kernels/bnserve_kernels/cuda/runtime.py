"""A GPU in this process: its driver, memory, copies and loaded kernels."""

import contextlib
import functools
import itertools
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bnserve_kernels.cuda.arguments import Variant
from bnserve_kernels.cuda.kernels.entries import entry
from bnserve_kernels.cuda.memory import MemoryPool, Transfers
from bnserve_kernels.cuda.target.driver import Driver
from bnserve_kernels.cuda.tiling import variants
from bnserve_kernels.errors import Error, FailedPrecondition

_opening = threading.Lock()


class Runtime:
    def __init__(self, gpu: int) -> None:
        self.gpu = gpu
        self.driver = driver = Driver(gpu)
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


def runtime(gpu: int) -> Runtime:
    """Return the runtime of a visible GPU, or raise `FailedPrecondition` if it cannot be used."""
    with _opening:
        return _open(gpu)


@functools.cache
def _open(gpu: int) -> Runtime:
    try:
        return Runtime(gpu)
    except (Error, RuntimeError, OSError) as error:
        message = f"no usable NVIDIA GPU: {str(error).splitlines()[0]}"
        raise FailedPrecondition(message, "NO_GPU") from error
