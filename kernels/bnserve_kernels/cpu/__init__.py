"""The CPU back end. Importing it compiles every kernel, or loads it from the cache.

device, shortcut   the `Device` protocol on NumPy arrays, and a quicker way for the usual call
planning, call     how a tensor is cut into tiles; Python's side of the compiled call
launch, pool       the compiled call, and the threads that share its tiles
openmp             the same on OpenMP threads that a caller lends
pooling            one observation merged and normalized, for local()
layer, tracking    a framework's layer, and its running statistics
dlpack             reading that framework's tensors
tiles              the steps on one tile, with the per-channel algebra
sums, reduce       the first pass
stream, affine     the second pass
plan, job, columns                        what those share
elements, simd, memory, system, compile   the vocabulary in which they are written
"""

from bnserve_kernels.cpu import shortcut
from bnserve_kernels.cpu.device import Cpu
from bnserve_kernels.device import Device

__all__ = ["open_device", "shortcut"]


def open_device() -> Device:
    return Cpu()
