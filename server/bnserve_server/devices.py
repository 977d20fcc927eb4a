"""Choosing, once at start-up, which calls go to the GPU."""

import functools
import logging
import math
import timeit
from collections.abc import Callable

import numpy as np

import bnserve_kernels as kernels
from bnserve_kernels import cuda, device
from bnserve_kernels.arrays import Array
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
    if config.device == "cuda":
        _prepare_cuda(config)
        return 0
    try:
        threshold, why = _break_even(config)
    except Error as error:
        threshold, why = math.inf, str(error)
    choice = "cpu" if threshold == math.inf else f"cuda from {threshold} bytes"
    log(logging.INFO, "device chosen", device=choice, why=why)
    return threshold


def _prepare_cuda(config: Config) -> None:
    device.load("cuda").warm()
    cuda.self_check()
    cuda.set_memory_budget(config.device_budget or cuda.memory_total() // 2)


def _break_even(config: Config) -> tuple[float, str]:
    """Tensors arrive in host memory, so a trial includes both trips over PCIe."""
    cuda.open_device()
    x = _trial(_TRIAL_BYTES[0])
    cpu, trips = _forward_seconds(x, "cpu"), 2 * _seconds(functools.partial(cuda.upload, x))
    if trips > _MARGIN * cpu:  # Known before the GPU's kernels are compiled, which takes a while.
        return math.inf, f"{_figures(x, cpu, trips)} for PCIe alone"
    _prepare_cuda(config)
    threshold, trials = math.inf, []
    for x in map(_trial, _TRIAL_BYTES):
        cpu, gpu = _forward_seconds(x, "cpu"), _forward_seconds(x, "cuda")
        trials.append(_figures(x, cpu, gpu))
        if gpu > _MARGIN * cpu:
            break
        threshold = x.nbytes
    return threshold, "; ".join(trials)


def _trial(nbytes: int) -> Array:
    return np.ones(nbytes // 4, np.float32).reshape(-1, 64, 1024)


def _forward_seconds(x: Array, name: DeviceName) -> float:
    return _seconds(functools.partial(kernels.forward, x, out=np.empty_like(x), device=name))


def _seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=1, repeat=3))


def _figures(x: Array, cpu: float, gpu: float) -> str:
    return f"{x.nbytes // MiB} MiB: CPU {cpu * 1e3:.2f} ms, GPU {gpu * 1e3:.2f} ms"
