"""Arrays in GPU memory: our own, and views of callers'."""

import copy
import functools
import math
import sys
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from bnserve_kernels import layout
from bnserve_kernels.arrays import ACCEPTED_DTYPES, BFLOAT16, Array, DType, Shape, TensorLike
from bnserve_kernels.cuda.arguments import DTYPES, KINDS
from bnserve_kernels.cuda.runtime import runtime
from bnserve_kernels.errors import invalid

LEGACY_STREAM = 1
"""What `__cuda_array_interface__` calls stream 0."""
_TORCH_DTYPES = {f"torch.{dtype}": dtype for dtype in DTYPES}


class DeviceArray(NDArrayOperatorsMixin):
    """An array on the GPU. CuPy and PyTorch can view it, and NumPy copies it to the host."""

    stream = 0
    """The caller's stream that this array's uses must be ordered with, if any."""
    writable = True
    for_host = False
    """Whether it stands in for a host array during one call."""

    def __init__(
        self, owner: object, address: int, shape: Shape, strides: Shape, dtype: DType
    ) -> None:
        self.owner = owner
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype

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
            "stream": LEGACY_STREAM,
        }

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot be viewed from the host without a copy")
        host = layout.empty(self.shape, self.dtype, layout.memory_order(self.shape, self.strides))
        self.download(host)
        return host if dtype is None else host.astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        """Do arithmetic on the host, so that results can be merged wherever they are."""
        if any(isinstance(out, DeviceArray) for out in options.get("out", ())):
            return NotImplemented
        hosts = (np.asarray(value) if isinstance(value, DeviceArray) else value for value in inputs)
        return getattr(ufunc, method)(*hosts, **options)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """View the same bits as another dtype of that width, for a library that lacks bfloat16."""
        if np.dtype(dtype).itemsize != self.dtype.itemsize or np.dtype(dtype) not in KINDS:
            raise invalid("dtype", f"a number of {self.dtype.itemsize} bytes", dtype)
        view = copy.copy(self)
        view.dtype = np.dtype(dtype)
        return view

    def download(self, host: Array) -> None:
        """Copy into `host`. Both must be dense, with the same strides."""
        if self.stream:
            runtime().driver.order(self.stream, 0)
        runtime().transfers.download(host, self.address)


def empty(shape: Shape, dtype: DType, order: layout.Order) -> DeviceArray:
    block = runtime().pool.free_list(math.prod(shape) * dtype.itemsize).take()
    strides = layout.dense_strides(shape, order, dtype.itemsize)
    return DeviceArray(block, block.address, shape, strides, dtype)


def uploaded(host: Array, dtype: DType, order: layout.Order) -> DeviceArray:
    array = empty(host.shape, dtype, order)
    runtime().transfers.upload(array.address, layout.arranged(host, dtype, order))
    return array


def borrow(name: str, value: TensorLike) -> DeviceArray | None:
    """Return a view of `value` if it is on the GPU, and otherwise None."""
    if type(value) is DeviceArray:
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(name, value)
    return _from_interface(name, value)


def torch_stream(torch: Any) -> int:
    """Return torch's current stream. `torch.cuda.current_stream` takes longer than a launch."""
    return torch._C._cuda_getCurrentRawStream(0)  # type: ignore[no-any-return]


def _from_torch(name: str, tensor: Any) -> DeviceArray | None:
    """View a torch tensor directly, or return None if it is on the host.

    Torch's array interface is slow, names no stream, and refuses tensors that need a gradient.
    """
    if not tensor.is_cuda:
        return None
    if tensor.get_device():
        raise invalid(name, "a tensor on the first visible GPU", tensor.device)
    try:
        shape, strides, dtype = _torch_form(tensor.shape, tensor.stride(), tensor.dtype)
        array = DeviceArray(tensor, tensor.data_ptr(), shape, strides, dtype)
    except (RuntimeError, KeyError):
        got = f"{tensor.layout}, {tensor.dtype}"
        raise invalid(name, f"a strided tensor of {ACCEPTED_DTYPES}", got) from None
    array.stream = torch_stream(sys.modules["torch"])
    return array


@functools.lru_cache(maxsize=4096)
def _torch_form(shape: Shape, steps: Shape, torch_dtype: object) -> tuple[Shape, Shape, DType]:
    dtype = _TORCH_DTYPES[str(torch_dtype)]
    return tuple(shape), tuple(step * dtype.itemsize for step in steps), dtype


def _from_interface(name: str, value: object) -> DeviceArray | None:
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    dtype = BFLOAT16 if interface["typestr"][1:] == "V2" else np.dtype(interface["typestr"])
    if dtype not in KINDS:
        raise invalid(name, ACCEPTED_DTYPES, dtype)
    if interface.get("mask") is not None:
        raise invalid(name, "a plain array, with mask= for what counts", "a masked array")
    shape, address = tuple(map(int, interface["shape"])), int(interface["data"][0] or 0)
    packed = layout.dense_strides(shape, tuple(range(len(shape))), dtype.itemsize)
    strides = tuple(map(int, interface.get("strides") or packed))
    if any(offset % dtype.itemsize for offset in (address, *strides)):
        got = f"address {address:#x} and strides {strides}"
        raise invalid(name, f"elements aligned to {dtype.itemsize} bytes", got)
    if 0 not in shape and not runtime().driver.owns(address):
        raise invalid(name, "an array on the first visible GPU", f"address {address:#x}")
    array = DeviceArray(value, address, shape, strides, dtype)
    array.writable = not interface["data"][1]
    if interface.get("stream") not in (None, LEGACY_STREAM):
        array.stream = interface["stream"]
    return array
