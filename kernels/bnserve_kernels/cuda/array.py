"""Arrays in GPU memory: our own, and views of callers'."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from bnserve_kernels import layout
from bnserve_kernels.arrays import ACCEPTED_DTYPES, BFLOAT16, Array, DType, Shape, TensorLike
from bnserve_kernels.cuda.arguments import DTYPES, KINDS
from bnserve_kernels.cuda.runtime import runtime
from bnserve_kernels.cuda.target.driver import gpu_of
from bnserve_kernels.errors import invalid

LEGACY_STREAM = 1
"""What `__cuda_array_interface__` calls stream 0."""
_TORCH_DTYPES = {f"torch.{dtype}": dtype for dtype in DTYPES}


class Form(NamedTuple):
    """All of an array but its memory."""

    shape: Shape
    strides: Shape
    dtype: DType
    gpu: int


class DeviceArray(NDArrayOperatorsMixin):
    """An array on the GPU. CuPy and PyTorch can view it, and NumPy copies it to the host."""

    stream = 0
    """The caller's stream that this array's uses must be ordered with, if any."""
    writable = True
    for_host = False
    """Whether it stands in for a host array during one call."""

    def __init__(self, owner: Any, address: int, form: Form) -> None:
        self.owner = owner
        self.address = address
        self.form = form

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def strides(self) -> Shape:
        return self.form.strides

    @property
    def dtype(self) -> DType:
        return self.form.dtype

    @property
    def gpu(self) -> int:
        return self.form.gpu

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
        view = DeviceArray(self, self.address, self.form._replace(dtype=np.dtype(dtype)))
        view.stream, view.writable = self.stream, self.writable
        return view

    def download(self, host: Array) -> None:
        """Copy into `host`. Both must be dense, with the same strides."""
        gpu = runtime(self.gpu)
        if self.stream:
            gpu.driver.order(self.stream, 0)
        gpu.transfers.download(host, self.address)


class PooledArray(DeviceArray):
    """An array whose memory returns to its `owner`, a list of idle blocks, when it is dropped."""

    def __del__(self) -> None:
        self.owner.append(self.address)

    def __copy__(self) -> DeviceArray:
        return self.view(self.dtype)


class Allocator:
    """Allocates dense arrays of one form."""

    def __init__(self, gpu: int, shape: Shape, dtype: DType, order: layout.Order) -> None:
        self._free_list = runtime(gpu).pool.free_list(math.prod(shape) * dtype.itemsize)
        self._form = Form(shape, layout.dense_strides(shape, order, dtype.itemsize), dtype, gpu)

    def take(self) -> DeviceArray:
        return PooledArray(self._free_list.idle, self._free_list.take(), self._form)


def uploaded(gpu: int, host: Array, dtype: DType, order: layout.Order) -> DeviceArray:
    array = Allocator(gpu, host.shape, dtype, order).take()
    runtime(gpu).transfers.upload(array.address, layout.arranged(host, dtype, order))
    return array


def borrow(name: str, value: TensorLike) -> DeviceArray | None:
    """Return a view of `value` if it is on the GPU, and otherwise None."""
    if isinstance(value, DeviceArray):
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(name, value)
    return _from_interface(name, value)


def torch_streams(torch: Any) -> Callable[[int], int]:
    """Return a function from a GPU to torch's current stream there.

    The public `torch.cuda.current_stream` takes longer than a launch.
    """
    private = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return private or (lambda gpu: int(torch.cuda.current_stream(gpu).cuda_stream))


def _from_torch(name: str, tensor: Any) -> DeviceArray | None:
    """View a torch tensor directly, or return None if it is on the host.

    Torch's array interface is slow, names no stream, and refuses tensors that need a gradient.
    """
    if not tensor.is_cuda:
        return None
    try:
        form = _torch_form(tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device())
        array = DeviceArray(tensor, tensor.data_ptr(), form)
    except (RuntimeError, KeyError):
        got = f"{tensor.layout}, {tensor.dtype}"
        raise invalid(name, f"a strided tensor of {ACCEPTED_DTYPES}", got) from None
    array.stream = torch_streams(sys.modules["torch"])(form.gpu)
    return array


@functools.lru_cache(maxsize=4096)
def _torch_form(shape: Shape, steps: Shape, torch_dtype: object, gpu: int) -> Form:
    dtype = _TORCH_DTYPES[str(torch_dtype)]
    return Form(tuple(shape), tuple(step * dtype.itemsize for step in steps), dtype, gpu)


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
    gpu = gpu_of(address)
    if gpu is None and 0 not in shape:
        raise invalid(name, "an array on a visible GPU", f"address {address:#x}")
    array = DeviceArray(value, address, Form(shape, strides, dtype, gpu or 0))
    array.writable = not interface["data"][1]
    if interface.get("stream") not in (None, LEGACY_STREAM):
        array.stream = interface["stream"]
    return array
