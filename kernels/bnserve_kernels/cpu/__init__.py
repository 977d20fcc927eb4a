"""The CPU back end. Importing it compiles every kernel, or loads it from the cache.

device     the `Device` protocol on NumPy arrays
launch     the one compiled call, which orders an operation's steps
pool       threads
tiles      the work on one tile, and the per-channel algebra
reduce     the loops that sum
affine     the loops that write
plan, job  how a tensor is cut up, and what a call carries
elements, simd, memory, system, compile     the vocabulary in which those are written
"""

from bnserve_kernels.cpu import shortcut
from bnserve_kernels.cpu.device import Cpu
from bnserve_kernels.device import Device

__all__ = ["open_device", "shortcut"]


def open_device() -> Device:
    return Cpu()
