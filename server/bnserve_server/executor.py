"""Where kernels run."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TypeVar

from bnserve_kernels import cuda, device, machine, set_threads
from bnserve_kernels.device import DeviceName
from bnserve_kernels.errors import ResourceExhausted
from bnserve_server.config import Config
from bnserve_server.kept_inputs import KeptInputs
from bnserve_server.observability import records
from bnserve_server.observability.logs import log

T = TypeVar("T")

INLINE_KERNEL_BYTES = 4 << 20
"""Up to this size a kernel takes about as long as the trip to another thread and back."""


class KernelExecutor:
    """Runs small CPU kernels on the event loop, and the rest on threads."""

    def __init__(self, kept: KeptInputs, config: Config) -> None:
        self.device: DeviceName = "cuda" if config.device == "cuda" else "cpu"
        self._config, self._kept = config, kept
        self._threads = ThreadPoolExecutor(max(2, machine.cpu_count()), "bnserve-kernel")

    def warm(self) -> None:
        """Compile or load the kernels, and check the GPU if it is to be used."""
        config = self._config
        if config.threads:
            set_threads(config.threads)
        device.load("cpu").warm()
        if config.device == "cuda":
            device.load("cuda").warm()
            cuda.self_check()
            cuda.set_memory_budget(config.device_budget or cuda.memory_total() // 2)
        elif config.device == "auto":
            why = "tensors arrive in host memory, and the trip to a GPU costs more than the kernel"
            log(logging.INFO, "device chosen", device="cpu", why=why)

    async def run(self, device: DeviceName, nbytes: int, kernel: Callable[[], T]) -> T:
        """Run `kernel`, which touches about `nbytes`."""
        if device == "cpu" and nbytes <= INLINE_KERNEL_BYTES:
            with records.phase(records.KERNEL):
                return kernel()
        try:
            return await self._run_on_thread(kernel)
        except ResourceExhausted:
            # The GPU is full, and kept inputs are all that can be given up.
            self._kept.evict_all()
            return await self._run_on_thread(kernel)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    async def _run_on_thread(self, kernel: Callable[[], T]) -> T:
        def timed() -> tuple[float, T, float]:
            return perf_counter(), kernel(), perf_counter()

        loop, queued = asyncio.get_running_loop(), perf_counter()
        began, result, ended = await loop.run_in_executor(self._threads, timed)
        records.add_phase(records.QUEUE, queued, began)
        records.add_phase(records.KERNEL, began, ended)
        return result
