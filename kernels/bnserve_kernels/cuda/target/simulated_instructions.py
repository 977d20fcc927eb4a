"""The instructions that kernels use, in Python, for Numba's simulator. Addresses are the host's."""

import collections
import ctypes
import queue
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from bnserve_kernels.arrays import Array
from bnserve_kernels.cuda.arguments import DTYPES, F64, VECTOR_BYTES
from bnserve_kernels.cuda.target.toolchain import cuda

Function = TypeVar("Function", bound=Callable[..., Any])

BLANK: Any = bytes(VECTOR_BYTES)
int32 = int
divide = divide32 = divmod
_mail: dict[tuple[int, int], queue.SimpleQueue[float]] = collections.defaultdict(queue.SimpleQueue)


def function(code: Function) -> Function:
    """Make `code` callable from a kernel, and paste it into its callers."""
    return code


def formula(code: Function) -> Function:
    """The same, for a function of `formulas`. NumPy's scalars divide by 0 as the GPU does."""
    return cast(Function, types.FunctionType(code.__code__, {**code.__globals__, "math": np}))


def as_thread(body: Callable[[], None]) -> None:
    """The simulated kernel. The simulator gives its module, this one, a `cuda` for each thread."""
    with np.errstate(all="ignore"):
        body()


def thread() -> int:
    return int(cuda.threadIdx.x)


def block() -> int:
    return int(cuda.blockIdx.x)


def barrier() -> None:
    cuda.syncthreads()


def shared_memory() -> int:
    return int(cuda.shared.array(0, np.dtype(np.uint8)).ctypes.data)


def registers(initial: Any) -> Any:
    """Eight copies of `initial`, to be indexed by constants only."""
    return [initial] * 8


def shuffle(value: float, distance: int, members: int) -> float:
    """Swap values with the thread whose number differs in the bit `distance`."""
    _mail[thread(), thread() ^ distance].put(value)
    return _mail[thread() ^ distance, thread()].get(timeout=60)


def fma(a: float, b: float, c: float) -> float:
    return np.float64(np.longdouble(a) * b + c)


def rough_inverse(value: float) -> float:
    return float(1 / np.float32(value))


def size_of(kind: int) -> int:
    return DTYPES[kind].itemsize


def _at(address: int, kind: int, count: int = 1) -> Array:
    size = count * size_of(kind)
    return np.frombuffer((ctypes.c_char * size).from_address(address), DTYPES[kind])


def cache_policy(keep: int) -> int:
    """A hint for loads and stores: whether their lines are worth keeping in the L2 cache."""
    return keep


def load_vector(address: int, size: int, policy: int) -> Any:
    return ctypes.string_at(address, size)


def lane(vector: Any, kind: int, index: int) -> float:
    return np.float64(np.frombuffer(vector, DTYPES[kind])[index])


def store_vector(address: int, size: int, kind: int, values: Any, policy: int) -> None:
    count = size // size_of(kind)
    _at(address, kind, count)[:] = np.array(values[:count])


def load_pair(address: int) -> tuple[float, float]:
    first, second = _at(address, F64, 2)
    return first, second


def store_pair(address: int, first: float, second: float) -> None:
    _at(address, F64, 2)[:] = first, second


def load_bits(address: int, size: int) -> int:
    return int.from_bytes(ctypes.string_at(address, size), "little")


def load_float(address: int, kind: int) -> float:
    return np.float64(_at(address, kind)[0])


load_integer = load_float


def store(address: int, kind: int, value: float) -> None:
    """Store as a float, an int64 or a bool."""
    _at(address, kind)[:] = np.array([value])


def observe(counter: int) -> int:
    """Read a counter, and see all that was written before the signals that it holds."""
    return ctypes.c_uint32.from_address(counter).value


def signal(counter: int, last: int) -> None:
    """Publish this block's writes, and add 1 to a counter that goes from `last` back to 0."""
    ctypes.c_uint32.from_address(counter).value = (observe(counter) + 1) % (last + 1)


acknowledge = signal


def pause() -> None:
    raise RuntimeError("a block waits for a later one, which the simulator has yet to start")
