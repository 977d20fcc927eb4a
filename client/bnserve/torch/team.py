"""Lending torch's OpenMP threads to the kernels that run in this process."""

import ctypes
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from bnserve_kernels.arrays import Array
from bnserve_kernels.threads import LENT, MAX_THREADS

P = ParamSpec("P")
T = TypeVar("T")


def on_torchs_threads(call: Callable[P, T]) -> Callable[P, T]:
    def lending(*args: P.args, **kwargs: P.kwargs) -> T:
        token = LENT.set((_seats(), min(torch.get_num_threads(), MAX_THREADS)))
        try:
            return call(*args, **kwargs)
        finally:
            LENT.reset(token)

    return lending


@functools.cache
def _seats() -> Array:
    from bnserve_kernels.cpu.team import seats_for

    # GNU's, LLVM's and Intel's runtimes all have this entry, and torch's library links to one.
    parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    return seats_for(ctypes.cast(parallel, ctypes.c_void_p).value or 0)
