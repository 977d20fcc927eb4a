"""How many threads the CPU kernels use. Results are the same bits on any number."""

import os
from contextvars import ContextVar
from numbers import Integral

from bnserve_kernels import machine
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import invalid

MAX_THREADS = 256
_threads = 0

LENT = ContextVar[tuple[Array, int] | None]("lent", default=None)
"""The seats and number of threads that the caller lends, to work in place of our own."""


def set_threads(threads: int) -> None:
    """Use up to `threads` threads for each call from now on, the caller's own included."""
    global _threads
    _threads = _checked("threads", threads)


def get_threads() -> int:
    """What `set_threads` set, or else `BNSERVE_THREADS`, or else the CPUs that we may use."""
    global _threads
    if not _threads:
        text = os.environ.get("BNSERVE_THREADS") or str(min(machine.cpu_count(), MAX_THREADS))
        _threads = _checked("BNSERVE_THREADS", int(text) if text.isdecimal() else text)
    return _threads


def _checked(name: str, threads: object) -> int:
    if not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise invalid(name, f"a whole number from 1 to {MAX_THREADS}", repr(threads))
    return int(threads)
