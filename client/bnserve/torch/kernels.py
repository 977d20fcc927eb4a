"""Our CPU and CUDA kernels on torch's own memory, with each layout's tiling worked out once."""

import functools
import math
from typing import Any

import torch
from numpy import empty
from torch import Tensor, empty_like

from bnserve.torch import internals
from bnserve.torch.function import Gradients, has_memory
from bnserve.torch.operators import Vectors
from bnserve_kernels import cuda
from bnserve_kernels.arrays import FLOAT64, FLOATS, Array, Shape
from bnserve_kernels.cpu import layer
from bnserve_kernels.cpu.jit import dlpack
from bnserve_kernels.cuda.arguments import VECTOR_BYTES, kinds_of
from bnserve_kernels.errors import FailedPrecondition
from bnserve_kernels.job import FROZEN_GRADIENT, GRADIENT_SUMS, INPUT_GRADIENT, MOMENTS, NORMALIZE
from bnserve_kernels.layout import Layout, layout_of

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in FLOATS}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def kernel_for(x: Tensor, training: bool) -> "CpuKernel | CudaKernel | None":
    """Return our kernel for tensors like a dense x, if there is one for its device and dtype."""
    if x.is_cpu and not internals.EXPORTER:
        return None
    return _kernel(x.shape, x.stride(), x.dtype, x.device, training)


def dense(x: Tensor) -> Tensor:
    """Return x, copied if need be into the memory format that torch's own layer would give y."""
    if x.dim() in _CHANNELS_LAST and not x.is_contiguous() and x.stride(1) <= min(x.stride()[2:]):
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
    if dtype not in _DTYPES or not math.prod(shape):
        return None
    in_bytes = tuple(stride * dtype.itemsize for stride in strides)
    layout = layout_of(tuple(shape), in_bytes, _DTYPES[dtype], 1)
    if device.type == "cpu":
        return CpuKernel(layout, strides, training)
    return CudaKernel(layout, strides, device) if has_cuda_kernels(device) else None


class CpuKernel:
    """One layout's Forward and Backward, in training or in inference. Compiled code checks all."""

    is_synced = False

    def __init__(self, layout: Layout, strides: Shape, training: bool) -> None:
        self._form, self._strides = dlpack.pack_form(layout.dtype, layout.shape, strides), strides
        self._forward, self._backward = layer.tilings(layout, training, torch.get_num_threads())
        self._saved, self._count = (layer.SAVED_ROWS, layout.channels), layout.outer * layout.inner

    def forward(
        self, x: Tensor, vectors: Vectors, epsilon: float
    ) -> tuple[Tensor, Array, int] | None:
        y, saved, (weight, bias, mean, variance) = empty_like(x), empty(self._saved), vectors
        workers, threads = internals.threads()
        is_done = layer.forward(
            internals.EXPORTER, self._form, self._forward, workers, threads, saved, epsilon,
            x, y, weight, bias, mean, variance,
        )  # fmt: skip
        return (y, saved, self._count) if is_done else None

    def backward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Array,
        epsilon: float,
        training: bool,
        dy: Tensor,
        may_copy: bool = True,
    ) -> Gradients | None:
        dx = empty_like(x)
        dweight = None if weight is None else empty_like(weight)
        dbias = None if bias is None else empty_like(bias)
        workers, threads = internals.threads()
        if layer.backward(
            internals.EXPORTER, self._form, self._backward, workers, threads, statistics, epsilon,
            training, x, dy, dx, dweight, dbias,
        ):  # fmt: skip
            return dx, dweight, dbias
        if not (may_copy and has_memory(dy)):
            return None
        x, dy = _arranged(x, self._strides), _arranged(dy, self._strides)
        return self.backward(x, weight, bias, statistics, epsilon, training, dy, may_copy=False)


class CudaKernel:
    """One layout's Forward and Backward on a GPU, on torch's current stream and memory."""

    is_synced = False

    def __init__(self, layout: Layout, strides: Shape, device: torch.device) -> None:
        self._layout, self._strides, self._device = layout, strides, device
        self._count = layout.outer * layout.inner

    def forward(
        self, x: Tensor, vectors: Vectors, epsilon: float
    ) -> tuple[Tensor, Tensor, int] | None:
        layout, (mean, variance) = self._layout, vectors[2:]
        form = x.shape, x.stride(), _DTYPES.get(x.dtype), x.device
        if form != (layout.shape, self._strides, layout.dtype, self._device):
            return None
        if not (all(map(self._can_read, vectors)) and has_memory(x) and has_cuda_kernels(x.device)):
            return None
        x, y = _arranged(x, self._strides), empty_like(x)
        if mean is None or variance is None:
            return y, self._launch(MOMENTS | NORMALIZE, y, x, None, vectors, epsilon), self._count
        self._launch(NORMALIZE, y, x, None, vectors, epsilon)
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
    ) -> Gradients | None:
        if not (has_memory(dy) and self._can_read(weight)):
            return None
        x, dy = _arranged(x, self._strides), _arranged(dy, self._strides)
        dx = empty_like(x)
        operation = GRADIENT_SUMS | (INPUT_GRADIENT if training else FROZEN_GRADIENT)
        vectors = weight, None, statistics[0], statistics[1]
        sums = self._launch(operation, dx, x, dy, vectors, epsilon)
        dweight, dbias = sums[:2] if weight is None else sums[:2].to(weight.dtype)
        return dx, None if weight is None else dweight, None if bias is None else dbias

    def _can_read(self, vector: Tensor | None) -> bool:
        return vector is None or (
            has_memory(vector)
            and (vector.shape, vector.device) == (self._layout.channel_shape, self._device)
            and vector.dtype in _DTYPES
            and vector.is_contiguous()
        )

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
        results = x.new_empty((len(launch.offsets), self._layout.channels), dtype=torch.float64)
        partials = x.new_empty(launch.partials_bytes, dtype=torch.uint8)
        addresses = [*map(_address, (out, None, x, dy, *vectors)), 0, 0, 0]
        kinds = kinds_of(FLOAT64 if v is None else _DTYPES[v.dtype] for v in vectors)
        launch.start(addresses, kinds, (epsilon, False), results.data_ptr(), partials.data_ptr())
        return results


@functools.lru_cache(maxsize=4096)
def _launch_for(layout: Layout, operation: int, stream: int) -> Any:
    from bnserve_kernels.cuda.launch import Launch  # It needs the `cuda` extra.

    return Launch(layout, operation, stream)


def _current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _arranged(tensor: Tensor, strides: Shape) -> Tensor:
    """Return `tensor` aligned and in a Forward's memory order, which even a saved x may lose."""
    if tensor.stride() == strides and not tensor.data_ptr() % VECTOR_BYTES:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())
