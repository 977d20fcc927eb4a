"""A call's tensors, checked and arranged for one device's kernels."""

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import TensorLike
from bnserve_kernels.checks import Axes
from bnserve_kernels.device import Buffer, DeviceName, load
from bnserve_kernels.layout import layout_of

_BOOL = np.dtype(np.bool_)


class Batch:
    """x, and dy and the mask where there are any, each dense in `layout`."""

    __slots__ = ("device", "dy", "layout", "mask", "x")

    def __init__(
        self,
        name: DeviceName,
        x: TensorLike,
        axes: Axes,
        mask: TensorLike | None,
        dy: TensorLike | None = None,
    ) -> None:
        self.device = device = load(name)
        x = device.adopt("x", x)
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
