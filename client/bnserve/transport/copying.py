"""Copying large tensors on several threads, since one core cannot fill the memory's bandwidth."""

import contextlib
import functools
import threading
from collections import deque

import numpy as np

from bnserve_kernels import machine
from bnserve_kernels.arrays import Array

_SHARE_BYTES = 4 << 20
"""How much of a copy repays starting a thread."""
_MOST_THREADS = 4

_cpu_count = functools.cache(machine.cpu_count)
_copiers: set[int] = set()
"""The threads that are in a large copy. Where there are several, the cores are busy as it is."""


def copy(target: Array, source: Array) -> None:
    """Copy `source` into a dense array of its shape and dtype."""
    shares = source.nbytes // _SHARE_BYTES
    if shares < 2 or source.strides != target.strides:
        target[...] = source
        return
    pieces = (np.array_split(array.ravel("K"), shares) for array in (target, source))
    pairs, helpers = deque(zip(*pieces, strict=True)), []
    try:
        _copiers.add(threading.get_ident())
        with contextlib.suppress(RuntimeError):  # No thread can be had.
            for _ in range(min(shares, _cpu_count(), _MOST_THREADS) - len(_copiers)):
                helper = threading.Thread(target=_copy_all, args=(pairs,), name="bnserve-copy")
                helper.start()
                helpers.append(helper)
        _copy_all(pairs)
    finally:
        _copiers.discard(threading.get_ident())
        pairs.clear()
        for helper in helpers:
            helper.join()


def _copy_all(pairs: deque[tuple[Array, Array]]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            np.copyto(*pairs.popleft())
