"""The inputs that several handlers have in common."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from bnserve_kernels import checks, cuda
from bnserve_kernels.arrays import Array, Vector
from bnserve_kernels.conventions import MAX_RANK
from bnserve_kernels.device import Buffer
from bnserve_kernels.layout import empty, layout_of
from bnserve_kernels.results import Reduced, reshaped
from bnserve_protos import v1 as pb
from bnserve_protos.wire import tensors
from bnserve_protos.wire.tensors import Spec
from bnserve_protos.wire.values import Record
from bnserve_server import limits
from bnserve_server.context import CallContext
from bnserve_server.services import Services

T = TypeVar("T")
Request = (
    pb.ForwardRequest
    | pb.BackwardRequest
    | pb.MomentsRequest
    | pb.MomentsBackwardRequest
    | pb.ObserveRequest
)

_BYTES_PER_CHANNEL = 160
"""The memory for statistics, coefficients and their copies in messages."""
_BYTES_PER_CALL = 4096


def spec(services: Services, name: str, message: pb.Tensor) -> Spec:
    return limits.tensor(services.config, name, tensors.described(name, message))


def epsilon(request: pb.ForwardRequest | pb.BackwardRequest) -> float:
    return checks.number("epsilon", request.epsilon) if request.HasField("epsilon") else 1e-5


class Input:
    """A call's x and mask, checked from their headers before they arrive. It runs their kernels."""

    __slots__ = (
        "_axes",
        "_call",
        "_channels",
        "_mask",
        "_request",
        "_services",
        "_x",
        "device",
        "is_rearranged",
        "layout",
        "scratch",
        "spec",
    )

    def __init__(
        self, services: Services, call: CallContext, request: Request, session: Record | None = None
    ) -> None:
        self._services, self._call, self._request = services, call, request
        self._x: Buffer | None = None
        is_kept = isinstance(request, pb.BackwardRequest) and request.HasField("kept")
        self.spec = x = tensors.spec_of(self.x) if is_kept else spec(services, "x", request.x)
        if request.HasField("axes"):
            axes = tuple(request.axes.kept[: MAX_RANK + 1])
        else:
            axes = session.settings.axes_for(len(x.shape)) if session else (1,)
        self._axes = axes[0] if len(axes) == 1 else axes
        self.layout = layout = layout_of(x.shape, x.strides, x.dtype, self._axes)
        self._channels = session.settings.channels if session else layout.channel_shape
        if session is None:
            limits.channels(services.config, layout.channel_shape)
        else:
            session.settings.require_channels(layout)
        self.device = services.executor.device

        self.scratch = _BYTES_PER_CALL + _BYTES_PER_CHANNEL * layout.channels
        """The bytes that the call needs beside its inputs and its output."""
        self.is_rearranged = layout.order != x.order or layout.dtype != x.dtype
        """Whether the kernels work on a copy of x."""
        if self.is_rearranged:
            self.scratch += 2 * x.size * layout.dtype.itemsize
        self._mask = spec(services, "mask", request.mask) if request.HasField("mask") else None
        if self._mask:
            checks.mask(self._mask.dtype, self._mask.shape, x.shape)
            self.scratch += x.size

    @property
    def x(self) -> Buffer:
        if self._x is None:
            request = self._request
            if isinstance(request, pb.BackwardRequest) and request.HasField("kept"):
                self._x = self._services.kept.get(request.kept, self._call.caller.scope)
            else:
                self._x = self._call.take("x", request.x, self.spec)
        return self._x

    def release(self) -> None:
        """Drop the reference to x, so that its memory can go while the call waits."""
        self._x = None

    def move_to_cpu(self) -> None:
        self._x, self.device = None, "cpu"

    def vector(self, name: str, default: Vector | None = None) -> Vector | None:
        if self._request.HasField(name):  # type: ignore[arg-type]
            return self.required(name)
        return default

    def required(self, name: str) -> Vector:
        return self._call.vector(name, getattr(self._request, name), self.layout.channel_shape)

    async def upload(self) -> None:
        """Move x to the call's device, where several kernels and a later Backward will find it."""
        if self.device == "cuda" and isinstance(x := self.x, np.ndarray):
            self._x = await self._services.executor.run("cuda", x.nbytes, lambda: cuda.upload(x))

    async def run(self, kernel: Callable[..., T], *arguments: Array, **options: Any) -> T:
        x, axes, device = self.x, self._axes, self.device
        mask = self._mask and self._call.take("mask", self._request.mask, self._mask)
        return await self._services.executor.run(
            device,
            self.spec.nbytes + self.scratch,
            lambda: kernel(x, *arguments, axes=axes, mask=mask, device=device, **options),
        )

    def output(self) -> Array | None:
        """Return where y or dx goes. A CUDA kernel that allocated it might leave it on the GPU."""
        spec = self.spec.result
        out = self._call.output(spec)
        if out is None and self._services.executor.device == "cuda":
            return empty(spec.shape, spec.dtype, spec.order)
        return out

    async def reduce(
        self, kernel: Callable[..., Reduced], *arguments: Array, **options: Any
    ) -> Reduced:
        """Run a kernel that sums, and return its result in the shape of the session's vectors."""
        return reshaped(await self.run(kernel, *arguments, **options), self._channels)

    def shaped(self, vector: Any) -> Any:
        """Return a session's vector or count in the shape of this call's kept axes."""
        flat = isinstance(vector, np.ndarray) and vector.shape != self.layout.channel_shape
        return vector.reshape(self.layout.channel_shape) if flat else vector
