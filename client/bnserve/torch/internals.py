"""Everything that leans on torch's private parts, each with a fallback for when it is gone."""

import ctypes
import functools

import torch
from torch.autograd import forward_ad

from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu.call import POOL
from bnserve_kernels.cpu.openmp import seats_for
from bnserve_kernels.threads import MAX_THREADS

# Without this, a recomputed batch counts twice, as it does in torch's own layers.
_graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)
_is_transformed = getattr(torch._C, "_are_functorch_transforms_active", None)
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", None)
_knows_dual_level = hasattr(forward_ad, "_current_level")


def is_in_backward() -> bool:
    """Say whether this thread is inside a backward pass, where a forward is a recomputation."""
    return _graph_task() != -1


def is_intercepted(default: bool = True) -> bool:
    """Say whether something watches or transforms torch's operators, and would miss our kernels.

    Where torch no longer tells, the answer is `default`, and its own operators do all the work.
    """
    if not (_is_transformed and _dispatch_modes and _knows_dual_level):
        return default
    return bool(
        _is_transformed()
        or _dispatch_modes()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or forward_ad._current_level >= 0
    )


def threads() -> tuple[Array, int]:
    """Return the workers for a CPU kernel and their number: torch's own, or failing that ours."""
    count, seats = min(torch.get_num_threads(), MAX_THREADS), _openmp_seats()
    return POOL.seats(count) if seats is None else seats, count


@functools.cache
def _openmp_seats() -> Array | None:
    try:
        # GNU's, LLVM's and Intel's runtimes all have this entry.
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    return seats_for(ctypes.cast(parallel, ctypes.c_void_p).value or 0)
