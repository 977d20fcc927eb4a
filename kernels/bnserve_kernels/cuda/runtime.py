"""The process's one GPU: its driver, memory, copies and loaded kernels."""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from bnserve_kernels.cuda import plan
from bnserve_kernels.cuda.arguments import COUNTER_BYTES, MOST_ROUNDS, Variant
from bnserve_kernels.cuda.kernels.entries import entry
from bnserve_kernels.cuda.memory import Pool
from bnserve_kernels.cuda.target import Driver
from bnserve_kernels.cuda.transfer import Transfers


class Runtime:
    def __init__(self) -> None:
        self.driver = driver = Driver()
        self.machine = driver.machine
        self.pool = Pool(driver)
        self.transfers = Transfers(driver)
        # Every launch leaves the counters at 0 again.
        self.counters = driver.allocate(MOST_ROUNDS * COUNTER_BYTES)
        self.transfers.upload(self.counters, np.zeros(MOST_ROUNDS * COUNTER_BYTES, np.uint8))
        self._compiling = threading.Lock()
        self.kernel = functools.cache(self._load)

    def warm(self) -> None:
        for variant in (None, *plan.variants(self.machine)):
            self.kernel(variant)

    def launch(
        self, kernel: Any, blocks: int, shared_bytes: int, arguments: bytes, streams: Iterable[int]
    ) -> None:
        """Run after what is queued on callers' `streams`, and before what they queue next."""
        for stream in streams:
            self.driver.order(stream, 0)
        self.driver.launch(kernel, blocks, shared_bytes, arguments)
        for stream in streams:
            self.driver.order(0, stream)

    def _load(self, variant: Variant | None) -> Any:
        with self._compiling:
            return self.driver.load(entry(variant, self.machine.threads))
