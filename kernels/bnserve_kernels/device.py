"""What a back end provides, and the one place that loads them."""

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, cast

from bnserve_kernels.arrays import DType, Shape, TensorLike
from bnserve_kernels.errors import invalid
from bnserve_kernels.layout import Layout, Order
from bnserve_kernels.results import Count

if TYPE_CHECKING:
    from bnserve_kernels.batch import Batch

DeviceName: TypeAlias = Literal["cpu", "cuda"]
Buffer: TypeAlias = Any
"""An array that a device can read, with `shape`, `strides` and `dtype`: NumPy's, or the GPU's."""
Epsilon: TypeAlias = tuple[float, bool]
"""ε, and whether it sits outside the root."""


class Device(Protocol):
    """Memory, the four phases, and the two pairs of them that run faster fused.

    Arguments arrive checked. Tensors are dense in `batch.layout`, and may be empty. An output may
    be the very memory of an input. A `scale` or `bias` of None means 1 or 0. Vectors come back in
    `layout.channel_shape`.
    """

    def warm(self) -> None:
        """Compile every kernel, or load it from the cache."""

    def adopt(self, name: str, value: TensorLike) -> Buffer:
        """A caller's tensor, left where it is."""

    def vector(self, name: str, value: TensorLike, channels: Shape) -> Buffer:
        """A caller's per-channel values, checked."""

    def arrange(self, buffer: Buffer, shape: Shape, dtype: DType, order: Order) -> Buffer:
        """`buffer` broadcast to `shape`, of `dtype` and dense in `order`: itself, or a copy."""

    def output(self, layout: Layout, out: TensorLike | None, *inputs: Buffer) -> Buffer:
        """Where the kernels write: the checked `out` if they safely can, or else new memory."""

    def deliver(self, layout: Layout, written: Buffer, out: TensorLike | None) -> Buffer:
        """The result as the caller gets it: `out`, or in the layout's result dtype and order."""

    def moments(self, batch: "Batch") -> tuple[Count, Buffer, Buffer]:
        """(count, mean, variance)."""

    def normalize(
        self,
        batch: "Batch",
        mean: Buffer,
        variance: Buffer,
        scale: Buffer | None,
        bias: Buffer | None,
        epsilon: Epsilon,
        y: Buffer,
    ) -> Buffer:
        """Write y, and return inv_std."""

    def forward(
        self, batch: "Batch", scale: Buffer | None, bias: Buffer | None, epsilon: Epsilon, y: Buffer
    ) -> tuple[Count, Buffer, Buffer, Buffer]:
        """`moments` then `normalize`, to the same bits: (count, mean, variance, inv_std)."""

    def gradient_sums(
        self, batch: "Batch", mean: Buffer, variance: Buffer, epsilon: Epsilon
    ) -> tuple[Count, Buffer, Buffer]:
        """(count, dscale, dbias)."""

    def input_gradient(
        self,
        batch: "Batch",
        mean: Buffer,
        variance: Buffer,
        scale: Buffer | None,
        epsilon: Epsilon,
        sums: tuple[Count, Buffer, Buffer],
        dx: Buffer,
    ) -> None:
        """Write dx for statistics that belong to the batch that `sums` run over."""

    def backward(
        self,
        batch: "Batch",
        mean: Buffer,
        variance: Buffer,
        scale: Buffer | None,
        epsilon: Epsilon,
        training: bool,
        dx: Buffer,
    ) -> tuple[Buffer, Buffer, Buffer | None, Buffer | None]:
        """`gradient_sums` then dx: (dscale, dbias, dmean, dvariance).

        In training the last two are None. Otherwise dx = dy·scale·inv_std, whatever x holds.
        """


@functools.cache
def shortcut(name: DeviceName) -> ModuleType:
    """The back end's quick way through the usual calls. For any other, its functions give None."""
    load(name)
    return importlib.import_module(f"bnserve_kernels.{name}.shortcut")


@functools.cache
def load(name: DeviceName) -> Device:
    """The back end called `name`. Numba is first imported here."""
    if name not in ("cpu", "cuda"):
        raise invalid("device", "'cpu' or 'cuda'", repr(name))
    return cast(Device, importlib.import_module(f"bnserve_kernels.{name}").open_device())
