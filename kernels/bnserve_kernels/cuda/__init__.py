"""The CUDA back end. Importing it needs neither numba-cuda nor a GPU; calling it does.

device, fastpath    the `Device` protocol, and the fast path for a call that is like an earlier one
forms               reading the shapes, dtypes and addresses of a call's arrays
launch, arguments   one operation on one layout, and what its kernel is told
tiling              how a tensor is cut up
kernels/            the code that runs on the GPU
array, memory       device arrays, the memory pool, and copies to and from the host
runtime             one GPU's driver, memory and loaded kernels
target/             the driver, and all that differs between a GPU and Numba's simulator
check               the comparison with the CPU
"""

from typing import TYPE_CHECKING

from bnserve_kernels import checks
from bnserve_kernels.arrays import TensorLike
from bnserve_kernels.cuda.check import compare_with_cpu
from bnserve_kernels.errors import FailedPrecondition

if TYPE_CHECKING:
    from bnserve_kernels.cuda.array import DeviceArray
    from bnserve_kernels.cuda.device import Cuda

__all__ = [
    "memory_total",
    "memory_used",
    "open_device",
    "self_check",
    "set_memory_budget",
    "upload",
]


def open_device(gpu: int = 0) -> "Cuda":
    """Open a visible GPU, by default the first, or raise `FailedPrecondition` with the reason."""
    try:
        from bnserve_kernels.cuda.device import Cuda
    except (ImportError, AttributeError) as error:
        # Under a NumPy that it does not support, numba-cuda fails with an AttributeError.
        message = f"a GPU needs the `cuda` extra of bnserve ({error})"
        raise FailedPrecondition(message, "NO_CUDA") from error
    return Cuda(gpu)


def self_check() -> None:
    """Raise `FailedPrecondition` unless the GPU and the CPU agree on a few small cases."""
    compare_with_cpu(open_device().runtime.machine.threads)


def upload(array: TensorLike) -> "DeviceArray":
    """Copy a host array to the GPU, in the same memory order. Dropping the copy frees it."""
    return open_device().upload(array)


def set_memory_budget(nbytes: int) -> None:
    """Refuse, with `ResourceExhausted`, any call that would hold more GPU memory than this."""
    open_device().runtime.pool.set_budget(int(checks.number("nbytes", nbytes)))


def memory_used() -> int:
    """Return the bytes of GPU memory in live arrays and running calls."""
    return open_device().runtime.pool.used()


def memory_total() -> int:
    """Return the bytes of memory that the GPU has."""
    return open_device().runtime.machine.memory_bytes
