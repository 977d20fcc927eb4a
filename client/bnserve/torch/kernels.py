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
from bnserve_kernels.arrays import FLOATS, Array, Shape
from bnserve_kernels.cpu import layer
from bnserve_kernels.cpu.jit import dlpack
from bnserve_kernels.cuda.arguments import INPUTS, VECTOR_BYTES, kinds_of
from bnserve_kernels.errors import FailedPrecondition
from bnserve_kernels.job import FROZEN_GRADIENT, GRADIENT_SUMS, INPUT_GRADIENT, MOMENTS, NORMALIZE
from bnserve_kernels.layout import Layout, layout_of

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in FLOATS}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_Dtypes = tuple[torch.dtype | None, ...]
"""Those of weight, bias, mean and variance."""
_is_capturing = torch.cuda.is_current_stream_capturing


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
    """Say whether our CUDA kernels can run on `device`."""
    return device.type == "cuda" and _can_open_cuda(device.index)


@functools.cache
def _can_open_cuda(gpu: int) -> bool:
    try:
        cuda.open_device(gpu)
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
        from bnserve_kernels.cuda.array import torch_streams  # It needs the `cuda` extra.

        self._layout, self._strides, self._device = layout, strides, device
        self._form = layout.shape, strides, getattr(torch, layout.dtype.name), device
        self._count, self._gpu = layout.outer * layout.inner, device.index or 0
        self._current_stream = torch_streams(torch)

    def forward(
        self, x: Tensor, vectors: Vectors, epsilon: float
    ) -> tuple[Tensor, Tensor, int] | None:
        if not has_memory(x) or (x.shape, x.stride(), x.dtype, x.device) != self._form:
            return None
        if not all(map(self._can_read, vectors)):
            return None
        x, y, (mean, variance) = _arranged(x, self._strides), empty_like(x), vectors[2:]
        inputs = INPUTS.pack(0, x.data_ptr(), 0, *map(_address, vectors), 0, 0, 0)
        dtypes = tuple([None if vector is None else vector.dtype for vector in vectors])
        if mean is None or variance is None:
            return y, self._launch(MOMENTS | NORMALIZE, y, inputs, dtypes, epsilon), self._count
        self._launch(NORMALIZE, y, inputs, dtypes, epsilon)
        # Only a Backward reads these, and the buffers may change before it.
        return y, torch.stack((mean, variance)) if torch.is_grad_enabled() else mean, self._count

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
        mean, kind = statistics.data_ptr(), statistics.dtype
        variance = mean + self._layout.channels * kind.itemsize
        addresses = x.data_ptr(), dy.data_ptr(), _address(weight), 0, mean, variance
        inputs, own = INPUTS.pack(0, *addresses, 0, 0, 0), None if weight is None else weight.dtype
        sums = self._launch(operation, dx, inputs, (own, None, kind, kind), epsilon, own).unbind()
        return dx, None if weight is None else sums[0], None if bias is None else sums[1]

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
        inputs: bytes,
        dtypes: _Dtypes,
        epsilon: float,
        result_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Start a kernel, and return the rows of its per-channel results, by default in float64."""
        gpu, dtype = self._gpu, result_dtype or torch.float64
        launch = _launch_for(gpu, self._layout, operation, dtypes, dtype, self._current_stream(gpu))
        results, partials = out.new_empty((launch.rows, self._layout.channels), dtype=dtype), None
        if launch.partials_bytes:
            partials = out.new_empty(launch.partials_bytes, dtype=torch.uint8)
            if _is_capturing():  # A replay has the same launch id, and must not see the last sums.
                partials.zero_()
        launch.start(out.data_ptr(), inputs, epsilon, False, results.data_ptr(), _address(partials))
        return results


@functools.lru_cache(maxsize=4096)
def _launch_for(
    gpu: int, layout: Layout, operation: int, dtypes: _Dtypes, results: torch.dtype, stream: int
) -> Any:
    from bnserve_kernels.cuda.launch import Launch  # It needs the `cuda` extra.

    kinds = kinds_of(None if dtype is None else _DTYPES[dtype] for dtype in dtypes)
    return Launch(gpu, layout, operation, kinds, stream=stream, results=_DTYPES[results])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _arranged(tensor: Tensor, strides: Shape) -> Tensor:
    """Return `tensor` aligned and in a Forward's memory order, which even a saved x may lose."""
    if tensor.stride() == strides and not tensor.data_ptr() % VECTOR_BYTES:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.detach())
