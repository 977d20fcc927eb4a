"""What a back end provides, how one is loaded, and how a call's tensors are arranged for it."""

import functools
import importlib
from types import ModuleType
from typing import Any, Literal, Protocol, TypeAlias, cast

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import DType, Shape, TensorLike
from bnserve_kernels.checks import Axes
from bnserve_kernels.errors import invalid
from bnserve_kernels.job import Job
from bnserve_kernels.layout import Layout, Order, layout_of

DeviceName: TypeAlias = Literal["cpu", "cuda"]
Buffer: TypeAlias = Any
"""An array that a device can read, with `shape`, `strides` and `dtype`: NumPy's, or the GPU's."""
_BOOL = np.dtype(np.bool_)


class Device(Protocol):
    """A back end, which places arrays in its memory and runs jobs on them."""

    fastpath: ModuleType
    """Has `moments`, `forward` and `backward` for the usual calls. They return None for others."""

    def warm(self) -> None:
        """Compile every kernel, or load it from the cache."""

    def adopt(self, name: str, value: TensorLike) -> Buffer:
        """Return a view of a caller's tensor, which stays where it is."""

    def holding(self, x: Buffer) -> "Device":
        """Return the back end for a call on `x`: where there are several GPUs, that of x's."""

    def vector(self, name: str, value: TensorLike, channels: Shape) -> Buffer:
        """Check a caller's per-channel values, and return them as a job takes them."""

    def arrange(self, buffer: Buffer, shape: Shape, dtype: DType, order: Order) -> Buffer:
        """Return `buffer` broadcast to `shape`, of `dtype` and dense in `order`. It may be new."""

    def output(self, layout: Layout, out: TensorLike | None, *inputs: Buffer) -> Buffer:
        """Choose where the kernels write: the checked `out` if they safely can, or new memory."""

    def run(self, layout: Layout, job: Job) -> list[Any]:
        """Run a job. Return its count, then the vectors that `results_of` names.

        An operation with both a reduction and an output gives the bits of the two run apart.
        """

    def deliver(self, layout: Layout, written: Buffer, out: TensorLike | None) -> Buffer:
        """Return a job's output to the caller: in `out`, or in the result's dtype and order."""


@functools.cache
def load(name: DeviceName) -> Device:
    """Return the back end called `name`. Numba is first imported here."""
    if name == "cpu":
        return cast(Device, importlib.import_module("bnserve_kernels.cpu.device").Cpu())
    if name == "cuda":
        return cast(Device, importlib.import_module("bnserve_kernels.cuda").open_device())
    raise invalid("device", "'cpu' or 'cuda'", repr(name))


class Batch:
    """Checks a call's x, dy and mask, and holds them dense in one `layout` on one device."""

    __slots__ = ("device", "dy", "layout", "mask", "x")

    def __init__(
        self,
        name: DeviceName,
        x: TensorLike,
        axes: Axes,
        mask: TensorLike | None,
        dy: TensorLike | None = None,
    ) -> None:
        device = load(name)
        x = device.adopt("x", x)
        self.device = device = device.holding(x)
        shape, strides, dtype, dy_dtype = x.shape, x.strides, x.dtype, None
        if dy is not None:
            dy = device.adopt("dy", dy)
            checks.same_shape("dy", dy.shape, shape)
            dy_dtype = None if dy.dtype is dtype else dy.dtype
        if mask is not None:
            mask = device.adopt("mask", mask)
            checks.mask(mask.dtype, mask.shape, shape)
        key = axes if type(axes) is int else checks.integers("axes", axes)
        self.layout = layout = layout_of(shape, strides, dtype, key, dy_dtype)
        # What `arrange` would find out about the usual tensor, the cached layout already knows.
        ready = layout.native and name == "cpu"
        self.x = x if ready else device.arrange(x, shape, layout.dtype, layout.order)
        if dy is not None and not (ready and dy_dtype is None and dy.strides == strides):
            dy = device.arrange(dy, shape, layout.dtype, layout.order)
        self.dy = dy
        self.mask = None if mask is None else device.arrange(mask, shape, _BOOL, layout.order)

    def vector(self, name: str, value: TensorLike) -> Buffer:
        return self.device.vector(name, value, self.layout.channel_shape)

    def optional(self, name: str, value: TensorLike | None) -> Buffer | None:
        return None if value is None else self.device.vector(name, value, self.layout.channel_shape)
