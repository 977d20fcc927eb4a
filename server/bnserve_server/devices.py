"""Choosing, once at start-up, which calls go to the GPU."""

import logging
import math
import timeit

import numpy as np

import bnserve_kernels as kernels
from bnserve_kernels import device
from bnserve_kernels.device import DeviceName
from bnserve_kernels.errors import Error
from bnserve_server.config import Config, MiB
from bnserve_server.logs import log

_TRIAL_BYTES = (64 * MiB, 16 * MiB, 4 * MiB, 1 * MiB)
_MARGIN = 0.8
"""The GPU must win by more than a noisy trial could."""


def prepare(config: Config) -> float:
    """Warm the kernels, and return the tensor size in bytes from which calls go to the GPU."""
    if config.threads:
        kernels.set_threads(config.threads)
    device.load("cpu").warm()
    if config.device == "cpu":
        return math.inf
    try:
        _prepare_cuda(config)
    except Error as error:
        if config.device == "cuda":
            raise
        log(logging.INFO, "device chosen", device="cpu", why=error)
        return math.inf
    return 0 if config.device == "cuda" else _break_even()


def _prepare_cuda(config: Config) -> None:
    from bnserve_kernels import cuda

    device.load("cuda").warm()
    cuda.self_check()
    cuda.set_memory_budget(config.device_budget or cuda.memory_total() // 2)


def _break_even() -> float:
    """Tensors arrive in host memory, so the trial includes both trips over PCIe."""
    threshold, trials = math.inf, []
    for nbytes in _TRIAL_BYTES:
        x = np.ones((nbytes // (4 * 64 * 1024), 64, 1024), np.float32)
        cpu, gpu = _seconds(x, "cpu"), _seconds(x, "cuda")
        trials.append(f"{nbytes // MiB} MiB: CPU {cpu * 1e3:.2f} ms, GPU {gpu * 1e3:.2f} ms")
        if gpu > _MARGIN * cpu:
            break
        threshold = nbytes
    choice = "cpu" if threshold == math.inf else f"cuda from {threshold} bytes"
    log(logging.INFO, "device chosen", device=choice, why="; ".join(trials))
    return threshold


def _seconds(x: np.ndarray, name: DeviceName) -> float:
    y = np.empty_like(x)
    return min(timeit.repeat(lambda: kernels.forward(x, out=y, device=name), number=1, repeat=4))
