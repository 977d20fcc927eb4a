"""Our CPU and CUDA kernels on torch's own memory, with all but the addresses worked out once."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bnserve.torch import internals
from bnserve.torch.operators import Vectors
from bnserve_kernels import cuda
from bnserve_kernels.arrays import FLOAT64, FLOATS, Array, Shape
from bnserve_kernels.cpu import layer
from bnserve_kernels.cuda.arguments import BACKWARD, FIXED, REDUCE, VECTOR_BYTES, WRITE, kinds_of
from bnserve_kernels.errors import FailedPrecondition
from bnserve_kernels.layout import Layout, layout_of

DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
"""Each dtype's place in the kernels' `FLOATS`."""
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_PLAIN = Tensor, nn.Parameter


def kernel_for(x: Tensor, vectors: Vectors) -> "CpuKernel | CudaKernel | None":
    """Return the kernel for a dense x, or None if it cannot read x or a vector where it lies."""
    device = x.device
    kernel = _kernel(x.shape, x.stride(), x.dtype, device, vectors[2] is None)
    if kernel is None or x.data_ptr() % kernel.alignment:
        return None
    weight, bias, mean, variance = vectors
    shape = kernel.vector_shape
    if is_readable(weight, bias, device, shape) and is_readable(mean, variance, device, shape):
        return kernel
    return None


def is_readable(
    first: Tensor | None, second: Tensor | None, device: torch.device, shape: Shape
) -> bool:
    """Say whether two vectors are dense on `device`, in one float dtype. `second` may be absent."""
    if first is None:
        return second is None
    dtype = first.dtype
    for vector in (first,) if second is None else (first, second):
        if not (
            type(vector) in _PLAIN
            and vector.dtype is dtype
            and vector.shape == shape
            and vector.device == device
            and vector.is_contiguous()
            and vector.data_ptr()
        ):
            return False
    return dtype in DTYPES


def dense(x: Tensor) -> Tensor:
    """Return x, copied if need be into the memory format that torch's own layer would give y."""
    if x.is_contiguous():
        return x
    is_last = x.dim() in _CHANNELS_LAST and x.stride(1) < min(x.stride()[2:])
    if x.dim() in _CHANNELS_LAST and (is_last or x.stride(1) == 1):
        return x.contiguous(memory_format=_CHANNELS_LAST[x.dim()])
    return x.contiguous()


def has_cuda_kernels(device: torch.device) -> bool:
    """Say whether our CUDA kernels can run on `device`. They serve only the first visible GPU."""
    if device.type != "cuda" or device.index != 0 or torch.cuda.current_device() != 0:
        return False
    return _can_open_cuda()


@functools.cache
def _can_open_cuda() -> bool:
    try:
        cuda.open_device()
    except FailedPrecondition:
        return False
    return True


@functools.lru_cache(maxsize=4096)
def _kernel(
    shape: Shape, strides: Shape, dtype: torch.dtype, device: torch.device, training: bool
) -> "CpuKernel | CudaKernel | None":
    if dtype not in DTYPES or not math.prod(shape):
        return None
    in_bytes = tuple(stride * dtype.itemsize for stride in strides)
    layout = layout_of(tuple(shape), in_bytes, FLOATS[DTYPES[dtype]], 1)
    if device.type == "cpu":
        return CpuKernel(layout, strides, training)
    return CudaKernel(layout, strides, training) if has_cuda_kernels(device) else None


class _Kernel:
    """One layout's Forward and Backward, in training or in inference."""

    is_synced = False
    alignment = 1

    def __init__(self, layout: Layout, strides: Shape) -> None:
        self.vector_shape, self._channels = layout.channel_shape, layout.channels
        self._strides, self._count = strides, layout.outer * layout.inner

    def _arranged(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in the Forward's memory order, which a saved x may have lost too."""
        if tensor.stride() == self._strides and not tensor.data_ptr() % self.alignment:
            return tensor.resolve_neg()
        return tensor.new_empty_strided(tensor.shape, self._strides).copy_(tensor)


class CpuKernel(_Kernel):
    def __init__(self, layout: Layout, strides: Shape, training: bool) -> None:
        super().__init__(layout, strides)
        self._forward, self._backward = layer.tilings(layout, training)

    def forward(self, x: Tensor, vectors: Vectors, epsilon: float) -> tuple[Tensor, Array, int]:
        weight, bias, mean, variance = vectors
        y, statistics = torch.empty_like(x), np.empty((3, self._channels))
        tiling, scratch = self._forward
        seats, threads = internals.threads()
        layer.forward(
            tiling, seats, threads, np.empty(scratch), statistics,
            x.data_ptr(), y.data_ptr(), epsilon,
            _dtype(weight), _address(weight), _address(bias),
            _dtype(mean), _address(mean), _address(variance),
        )  # fmt: skip
        return y, statistics, self._count

    def backward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Array,
        epsilon: float,
        training: bool,
        dy: Tensor,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, dy = self._arranged(x), self._arranged(dy)
        dx = torch.empty_like(x)
        dweight = None if weight is None else weight.new_empty(self._channels)
        dbias = None if bias is None or dweight is None else torch.empty_like(dweight)
        tiling, scratch = self._backward
        seats, threads = internals.threads()
        layer.backward(
            tiling, seats, threads, np.empty(scratch), statistics,
            x.data_ptr(), dy.data_ptr(), dx.data_ptr(), epsilon, training,
            _dtype(dweight), _address(dweight), _address(dbias),
        )  # fmt: skip
        return dx, dweight, dbias


class CudaKernel(_Kernel):
    """Launches go on torch's current stream, use only torch's memory, and are never waited for."""

    alignment = VECTOR_BYTES

    def __init__(self, layout: Layout, strides: Shape, training: bool) -> None:
        super().__init__(layout, strides)
        self._layout = layout

    def forward(self, x: Tensor, vectors: Vectors, epsilon: float) -> tuple[Tensor, Tensor, int]:
        mean, variance = vectors[2:]
        y = torch.empty_like(x)
        if mean is None or variance is None:
            return y, self._launch(REDUCE | WRITE, y, x, None, vectors, epsilon), self._count
        self._launch(WRITE, y, x, None, vectors, epsilon)
        return y, torch.stack((mean, variance)), self._count

    def backward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        epsilon: float,
        training: bool,
        dy: Tensor,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, dy = self._arranged(x), self._arranged(dy)
        dx, operation = torch.empty_like(x), BACKWARD | REDUCE | WRITE | (0 if training else FIXED)
        vectors = weight, None, statistics[0], statistics[1]
        sums = self._launch(operation, dx, x, dy, vectors, epsilon)
        if weight is None:
            return dx, None, None
        dweight, dbias = sums[:2].to(weight.dtype)
        return dx, dweight, None if bias is None else dbias

    def _launch(
        self,
        operation: int,
        out: Tensor,
        x: Tensor,
        dy: Tensor | None,
        vectors: Vectors,
        epsilon: float,
    ) -> Tensor:
        """Start a kernel, and return the rows of its per-channel results."""
        launch = _launch_for(self._layout, operation, _current_stream(x.device))
        results = x.new_empty((len(launch.offsets), self._channels), dtype=torch.float64)
        mail = x.new_empty(launch.mail_bytes, dtype=torch.uint8)
        addresses = [*map(_address, (out, None, x, dy, *vectors)), 0, 0, 0]
        kinds = kinds_of(FLOAT64 if v is None else FLOATS[_dtype(v)] for v in vectors)
        launch.start(addresses, kinds, (epsilon, False), results.data_ptr(), mail.data_ptr())
        return results


@functools.lru_cache(maxsize=4096)
def _launch_for(layout: Layout, operation: int, stream: int) -> Any:
    from bnserve_kernels.cuda.launch import Launch  # It needs the `cuda` extra.

    return Launch(layout, operation, stream)


def _current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _dtype(tensor: Tensor | None) -> int:
    return 0 if tensor is None else DTYPES[tensor.dtype]
