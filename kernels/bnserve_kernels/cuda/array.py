"""Arrays in device memory: our own, and views of callers'."""

import functools
import math
import sys
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from bnserve_kernels import arrays, layout
from bnserve_kernels.arrays import BFLOAT16, Array, DType, Shape, TensorLike
from bnserve_kernels.cuda.arguments import DTYPES, KINDS
from bnserve_kernels.cuda.runtime import Runtime
from bnserve_kernels.errors import invalid

_LEGACY_STREAM = 1
"""What `__cuda_array_interface__` calls stream 0."""


class DeviceArray(NDArrayOperatorsMixin):
    """An array on the GPU. CuPy and PyTorch can view it, and NumPy copies it to the host."""

    __slots__ = (
        "address", "dtype", "for_host", "owner", "runtime", "shape", "stream", "strides", "writable",
    )  # fmt: skip

    def __init__(
        self,
        runtime: Runtime,
        owner: object,
        address: int,
        shape: Shape,
        strides: Shape,
        dtype: DType,
        stream: int = 0,
    ) -> None:
        self.runtime = runtime
        self.owner = owner
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.stream = stream
        """The caller's stream that this array's uses must be ordered with, or 0."""
        self.writable = True
        self.for_host = False
        """Whether it stands in for a host array during one call."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self.address if self.size else 0, False),
            "stream": _LEGACY_STREAM,
        }

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot be viewed from the host without a copy")
        host = layout.empty(self.shape, self.dtype, layout.memory_order(self.shape, self.strides))
        self.download(host)
        return host if dtype is None else host.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """The same bits as another dtype of the same width, for a library that lacks bfloat16."""
        if np.dtype(dtype).itemsize != self.dtype.itemsize or np.dtype(dtype) not in KINDS:
            raise invalid("dtype", f"a number of {self.dtype.itemsize} bytes", dtype)
        place = self.address, self.shape, self.strides
        return DeviceArray(self.runtime, self, *place, np.dtype(dtype), self.stream)

    def download(self, host: Array) -> None:
        """Copy into `host`. Both must be dense, with the same strides."""
        if self.stream:
            self.runtime.driver.order(self.stream, 0)
        self.runtime.transfers.download(host, self.address)


def empty(runtime: Runtime, shape: Shape, dtype: DType, order: layout.Order) -> DeviceArray:
    block = runtime.pool.take(math.prod(shape) * dtype.itemsize)
    strides = layout.dense_strides(shape, order, dtype.itemsize)
    return DeviceArray(runtime, block, block.address, shape, strides, dtype)


def uploaded(runtime: Runtime, host: Array, dtype: DType, order: layout.Order) -> DeviceArray:
    array = empty(runtime, host.shape, dtype, order)
    runtime.transfers.upload(array.address, layout.arranged(host, dtype, order))
    return array


def borrow(runtime: Runtime, name: str, value: TensorLike) -> DeviceArray | None:
    """A view of `value` if it is on the GPU."""
    kind = type(value)
    if kind is DeviceArray:
        return value  # type: ignore[no-any-return]
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(runtime, name, value, torch) if value.is_cuda else None
    interface = getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else _from_interface(runtime, name, value, interface)


def _from_torch(runtime: Runtime, name: str, tensor: Any, torch: Any) -> DeviceArray:
    """Torch's interface is slow, names no stream, and refuses tensors that require a gradient."""
    try:
        shape, strides, dtype = _torch_form(tensor.shape, tensor.stride(), tensor.dtype)
        address = tensor.data_ptr()
    except (RuntimeError, TypeError):
        expected = f"a strided tensor of {arrays.ACCEPTED_DTYPES}"
        raise invalid(name, expected, f"{tensor.layout}, {tensor.dtype}") from None
    if tensor.get_device():
        raise invalid(name, "a tensor on the first visible GPU", tensor.device)
    stream = torch._C._cuda_getCurrentRawStream(0)
    return DeviceArray(runtime, tensor, address, shape, strides, dtype, stream)


@functools.lru_cache(maxsize=4096)
def _torch_form(shape: Shape, steps: Shape, torch_dtype: object) -> tuple[Shape, Shape, DType]:
    dtype = {f"torch.{dtype}": dtype for dtype in DTYPES}.get(str(torch_dtype))
    if dtype is None:
        raise TypeError
    return tuple(shape), tuple(step * dtype.itemsize for step in steps), dtype


def _from_interface(
    runtime: Runtime, name: str, value: object, interface: dict[str, Any]
) -> DeviceArray:
    dtype = BFLOAT16 if interface["typestr"][1:] == "V2" else np.dtype(interface["typestr"])
    if dtype not in KINDS:
        raise invalid(name, arrays.ACCEPTED_DTYPES, dtype)
    if interface.get("mask") is not None:
        raise invalid(name, "a plain array, with mask= for what counts", "a masked array")
    shape, address = tuple(map(int, interface["shape"])), int(interface["data"][0] or 0)
    packed = layout.dense_strides(shape, tuple(range(len(shape))), dtype.itemsize)
    strides = tuple(map(int, interface.get("strides") or packed))
    if any(offset % dtype.itemsize for offset in (address, *strides)):
        raise invalid(name, f"elements aligned to {dtype.itemsize} bytes", f"strides {strides}")
    if 0 not in shape and not runtime.driver.owns(address):
        raise invalid(name, "an array on the first visible GPU", f"address {address:#x}")
    stream = interface.get("stream") or 0
    stream = 0 if stream == _LEGACY_STREAM else stream
    array = DeviceArray(runtime, value, address, shape, strides, dtype, stream)
    array.writable = not interface["data"][1]
    return array
