"""Arrays in device memory."""

import copy
import math
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from bnserve_kernels import layout
from bnserve_kernels.arrays import Array, DType, Shape
from bnserve_kernels.cuda.arguments import KINDS
from bnserve_kernels.cuda.runtime import runtime
from bnserve_kernels.errors import invalid

LEGACY_STREAM = 1
"""What `__cuda_array_interface__` calls stream 0."""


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
        """Arithmetic happens on the host, so that results can be merged wherever they are."""
        if any(isinstance(out, DeviceArray) for out in options.get("out", ())):
            return NotImplemented
        hosts = (np.asarray(value) if isinstance(value, DeviceArray) else value for value in inputs)
        return getattr(ufunc, method)(*hosts, **options)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """The same bits as another dtype of the same width, for a library that lacks bfloat16."""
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
    block = runtime().pool.shelf(math.prod(shape) * dtype.itemsize).take()
    strides = layout.dense_strides(shape, order, dtype.itemsize)
    return DeviceArray(block, block.address, shape, strides, dtype)


def uploaded(host: Array, dtype: DType, order: layout.Order) -> DeviceArray:
    array = empty(host.shape, dtype, order)
    runtime().transfers.upload(array.address, layout.arranged(host, dtype, order))
    return array
