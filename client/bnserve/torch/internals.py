"""Everything that leans on torch's private parts, each with a fallback for when it is gone."""

import ctypes
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu.jit import dlpack
from bnserve_kernels.cpu.workers import WORKERS, openmp_workers
from bnserve_kernels.machine import MAX_THREADS

Function = TypeVar("Function", bound=Callable[..., Any])

# Without this, a recomputed batch counts twice, as it does in torch's own layers.
_graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)
_is_transformed = getattr(torch._C, "_are_functorch_transforms_active", None)
_dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", None)
_is_tracing = getattr(torch._C, "_is_tracing", None)
_knows_dual_level = hasattr(forward_ad, "_current_level")

EXPORTER = dlpack.exporter_of(torch.Tensor)
"""How compiled code reads a tensor in place. Without it a CPU is treated like any other device."""


def readable(copy: torch.Tensor) -> Any:
    """Return a temporary host tensor in a form that compiled code can read, given `EXPORTER`."""
    return copy if EXPORTER else copy.__dlpack__()


def is_in_backward() -> bool:
    """Say whether this thread is inside a backward pass, where a forward is a recomputation."""
    return _graph_task() != -1


def is_checking_trace() -> bool:
    """Say whether `jit.trace` is running the net, as it does once more to check its result."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.jit.") for name in modules)


def is_intercepted(default: bool = True) -> bool:
    """Say whether something watches or transforms torch's operators, and would miss our kernels.

    Where torch no longer tells, the answer is `default`, and its own operators do all the work.
    """
    if not (_is_transformed and _dispatch_modes and _is_tracing and _knows_dual_level):
        return default
    return bool(
        _is_transformed() or _dispatch_modes() or _is_tracing() or forward_ad._current_level >= 0
    )


def run_while_compiling(function: Function) -> Function:
    """Have Dynamo call `function` as it traces. Otherwise it drops the side effects, and warns.

    This is `torch.compiler.assume_constant_result`, without the seconds that importing it takes.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., torch.Tensor]:
    """Return `function.apply` without its slow steps for transforms, which never reach it."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def threads() -> tuple[Array, int]:
    """Return the workers for a CPU kernel and their number: torch's own, or failing that ours."""
    count = torch.get_num_threads()
    count = count if count < MAX_THREADS else MAX_THREADS
    return WORKERS.start(count) if _OPENMP_WORKERS is None else _OPENMP_WORKERS, count


def _openmp_workers() -> Array | None:
    try:
        # GNU's, LLVM's and Intel's runtimes all have these entries.
        library = ctypes.CDLL(torch._C.__file__)
        entries = library.GOMP_parallel, library.omp_get_thread_num
    except (AttributeError, OSError):
        return None
    return openmp_workers(*(ctypes.cast(entry, ctypes.c_void_p).value or 0 for entry in entries))


_OPENMP_WORKERS = _openmp_workers()
