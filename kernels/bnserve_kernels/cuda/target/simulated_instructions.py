"""The instructions that kernels use, in Python, for Numba's simulator. Addresses are the host's."""

import collections
import ctypes
import queue
import struct
import threading
import time
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import cuda

from bnserve_kernels.arrays import Array
from bnserve_kernels.cuda.arguments import DTYPES, F64, VECTOR_BYTES

Function = TypeVar("Function", bound=Callable[..., Any])

BLANK: Any = bytes(VECTOR_BYTES)
int32 = int
divide = divide32 = divmod
_TIMEOUT = 60
"""Seconds after which a wait counts as a deadlock."""
_this = threading.local()
_stored = threading.Condition()


def function(code: Function) -> Function:
    """Make `code` callable from a kernel, and paste it into its callers."""
    return code


def formula(code: Function) -> Function:
    """Make one of `formulas` callable from a kernel. NumPy's scalars divide by 0 as a GPU does."""
    return cast(Function, types.FunctionType(code.__code__, {**code.__globals__, "math": np}))


class Block:
    """What the threads of one block share, besides memory."""

    def __init__(self, threads: int) -> None:
        self.barrier = threading.Barrier(threads, timeout=_TIMEOUT)
        self.shuffles: dict[tuple[int, int], Any] = collections.defaultdict(queue.SimpleQueue)


def as_thread(body: Callable[[], None], blocks: list[Block], shared_bytes: int) -> None:
    """Run `body` as one thread of the simulated kernel.

    The simulator runs one block at a time, so each of its blocks holds as many of ours as must
    run together. CUDA promises no order, so they go last first.
    """
    row, groups = int(cuda.threadIdx.y), int(cuda.gridDim.x)
    _this.thread, _this.blocks = int(cuda.threadIdx.x), groups * len(blocks)
    _this.block = (groups - 1 - int(cuda.blockIdx.x)) * len(blocks) + row
    _this.has_turn = False
    _this.barrier, _this.shuffles = blocks[row].barrier, blocks[row].shuffles
    _this.memory = cuda.shared.array(0, np.dtype(np.uint8)).ctypes.data + row * shared_bytes
    _this.requests, _this.groups, _this.deadline = [], [], time.monotonic() + _TIMEOUT
    with np.errstate(all="ignore"):
        body()


def thread() -> int:
    return int(_this.thread)


def block() -> int:
    return int(_this.block)


def blocks() -> int:
    return int(_this.blocks)


def await_previous_kernel() -> None:
    """Wait until the stream's earlier kernels have finished. Global memory is unsafe until then."""
    _this.has_turn = True


def admit_next_kernel() -> None:
    """Let the stream's next kernel start, and run as far as `await_previous_kernel`."""


def _require_turn() -> None:
    if not _this.has_turn:
        raise RuntimeError("a kernel touches global memory while the previous one may still run")


def barrier() -> None:
    _this.barrier.wait()


def shared_memory() -> int:
    return int(_this.memory)


def subwarp_barrier(members: int) -> None:
    """Order memory among some threads of a warp. Here the shuffles that follow do that."""


def registers(initial: Any) -> Any:
    """Return eight copies of `initial`, to be indexed by constants only."""
    return [initial] * 8


def shuffle(value: float, distance: int, members: int) -> float:
    """Swap values with the thread whose number differs in the bit `distance`."""
    _this.shuffles[thread(), thread() ^ distance].put(value)
    return np.float64(_this.shuffles[thread() ^ distance, thread()].get(timeout=_TIMEOUT))


def fma(a: float, b: float, c: float) -> float:
    return np.float64(np.longdouble(a) * b + c)


def rough_inverse(value: float) -> float:
    return float(1 / np.float32(value))


def size_of(kind: int) -> int:
    return DTYPES[kind].itemsize


def _at(address: int, kind: int, count: int = 1) -> Array:
    size = count * size_of(kind)
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), DTYPES[kind])


def cache_policy(keep: int) -> int:
    """Make a hint for loads, of whether their lines are worth keeping in the L2 cache."""
    return keep


def request(slot: int, address: int, policy: int) -> None:
    """Start copying a vector into the ring. It lands no sooner than it must."""
    _require_turn()
    _this.requests.append((slot, address))


def prefetch(address: int) -> None:
    """Hint that `address` will soon be read."""


def commit() -> None:
    """Close a group of requests, which may be empty."""
    _this.groups.append(_this.requests)
    _this.requests = []


def await_all_but(groups: int) -> None:
    """Wait for all of this thread's groups but the latest `groups`."""
    while len(_this.groups) > groups:
        for slot, address in _this.groups.pop(0):
            ctypes.memmove(slot, address, VECTOR_BYTES)


def load_vector(slot: int) -> Any:
    return ctypes.string_at(slot, VECTOR_BYTES)


def lane(vector: Any, kind: int, index: int) -> float:
    return np.float64(np.frombuffer(vector, DTYPES[kind])[index])


def narrow(values: Any, kind: int) -> Any:
    """Round `values` into a vector."""
    return np.array(values[: VECTOR_BYTES // size_of(kind)]).astype(DTYPES[kind]).tobytes()


def store_vector(address: int, vector: Any) -> None:
    ctypes.memmove(address, vector, VECTOR_BYTES)


def store_lane(address: int, vector: Any, kind: int, index: int) -> None:
    ctypes.memmove(address, vector[index * size_of(kind) :], size_of(kind))


def load_pair(address: int) -> tuple[float, float]:
    first, second = _at(address, F64, 2)
    return first, second


def store_pair(address: int, first: float, second: float) -> None:
    _at(address, F64, 2)[:] = first, second


def load_bits(address: int) -> int:
    """Load the bytes from `address` to the next multiple of 8. Address 0 reads as 0."""
    _require_turn()
    return int.from_bytes(ctypes.string_at(address, 8 - address % 8), "little") if address else 0


def as_float(bits: int, kind: int) -> float:
    return lane(bits.to_bytes(8, "little"), kind, 0)


as_integer = as_float


def store(address: int, kind: int, value: float) -> None:
    """Store as a float, an int64 or a bool."""
    _at(address, kind)[:] = np.array([value])


def atomic_store(address: int, value: float, launch_id: int) -> None:
    """Store a value and its launch's id at once, for other blocks to see."""
    with _stored:
        ctypes.memmove(address, struct.pack("dq", value, launch_id), 16)
        _stored.notify_all()


def atomic_load(address: int) -> tuple[float, int]:
    with _stored:
        value, launch_id = struct.unpack("dq", ctypes.string_at(address, 16))
    return np.float64(value), launch_id


def pause() -> None:
    """Let other threads run before polling again."""
    if time.monotonic() > _this.deadline:
        raise RuntimeError("a block waits for one that is not running")
    with _stored:
        _stored.wait(0.01)
