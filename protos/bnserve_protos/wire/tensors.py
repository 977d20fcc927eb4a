"""Arrays to Tensor messages and back, inline or as attachments."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bnserve_kernels import checks, layout
from bnserve_kernels.arrays import Array, DType, Shape, Vector, bfloat16, result_dtype
from bnserve_kernels.conventions import MAX_RANK
from bnserve_kernels.errors import invalid
from bnserve_protos import v1 as pb

INLINE_BYTES = 32 << 10
"""Above this, protobuf's own copies of a tensor cost more than an attachment's bookkeeping."""
INLINE_TOTAL = 1 << 20

_NAMES = {
    int(code): name.removeprefix("D_TYPE_").lower() for name, code in pb.DType.items() if code
}


@dataclass(frozen=True, eq=False)
class Spec:
    """A dense tensor's dtype, shape and axis order. Equal specs are usually one cached object."""

    dtype: DType
    shape: Shape
    order: layout.Order

    @functools.cached_property
    def strides(self) -> Shape:
        return layout.dense_strides(self.shape, self.order, self.dtype.itemsize)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @functools.cached_property
    def span(self) -> int:
        """`nbytes` as if no axis were empty, which bounds every loop over the tensor."""
        return math.prod(filter(None, self.shape)) * self.dtype.itemsize

    @functools.cached_property
    def row_major(self) -> bool:
        return self.order == tuple(range(len(self.shape)))

    @functools.cached_property
    def result(self) -> "Spec":
        """The spec of this x's y or dx."""
        dtype = result_dtype(self.dtype)
        return self if dtype == self.dtype else Spec(dtype, self.shape, self.order)

    @functools.cached_property
    def header(self) -> bytes:
        order = () if self.row_major else self.order
        return pb.Tensor(
            dtype=pb.DType.Value(f"D_TYPE_{self.dtype.name.upper()}"), shape=self.shape, order=order
        ).SerializeToString()

    def matches(self, other: "Spec") -> bool:
        return (self.dtype, self.shape, self.order) == (other.dtype, other.shape, other.order)

    def view(self, buffer: Array | bytes | bytearray) -> Array:
        return np.ndarray(self.shape, self.dtype, buffer, 0, self.strides)

    def raw(self, array: Array) -> Array:
        """Return the bytes of `array` in this order: a view if it is dense, or else a copy."""
        walked = array if self.row_major else array.transpose(self.order)
        return np.ascontiguousarray(walked).reshape(-1).view(np.uint8)


def spec_of(array: Array) -> Spec:
    """Return the spec that `array` is sent with: dense, in its own memory order."""
    return _spec_of(array.dtype, array.shape, array.strides)


@functools.lru_cache(maxsize=4096)
def _spec_of(dtype: DType, shape: Shape, strides: Shape) -> Spec:
    return Spec(dtype, shape, layout.memory_order(shape, strides))


def described(name: str, message: pb.Tensor) -> Spec:
    """Check a Tensor message's header, and return its spec."""
    shape, order = message.shape, message.order
    if len(shape) > MAX_RANK or len(order) > MAX_RANK:
        raise invalid(name, f"rank ≤ {MAX_RANK}", f"rank {max(len(shape), len(order))}")
    return _described(name, message.dtype, tuple(shape[:]), tuple(order[:]))


@functools.lru_cache(maxsize=4096)
def _described(name: str, code: int, shape: Shape, order: layout.Order) -> Spec:
    if code not in _NAMES:
        raise invalid(name, "a tensor with a dtype", f"dtype {code}" if code else "none")
    row_major = tuple(range(len(shape)))
    if order and tuple(sorted(order)) != row_major:
        raise invalid(f"{name}.order", f"each of the axes {row_major} once", order)
    dtype = bfloat16() if code == pb.D_TYPE_BFLOAT16 else np.dtype(_NAMES[code])
    spec = Spec(dtype, shape, order or row_major)
    if min(shape, default=0) < 0 or spec.span >= 2**59:
        raise invalid(f"{name}.shape", "sizes ≥ 0 that an array can have", shape)
    # The order of axes of size 1 means nothing, and must not set equal tensors apart.
    return _spec_of(spec.dtype, shape, spec.strides)


class Writer:
    """Puts arrays into messages, inline."""

    __slots__ = ()

    def put(self, message: pb.Tensor, array: Array) -> None:
        spec = _spec_of(array.dtype, array.shape, array.strides)
        message.MergeFromString(spec.header)
        if self.inlines(spec.nbytes):
            message.data = (array if spec.row_major else array.transpose(spec.order)).tobytes()
        else:
            message.attachment = self.attach(array, spec)

    def inlines(self, nbytes: int) -> bool:
        return True

    def attach(self, array: Array, spec: Spec) -> int:
        """Take on an array that is not inlined, and return its index among the attachments."""
        raise NotImplementedError


class StreamWriter(Writer):
    """Inlines only small arrays, and only while the message stays small."""

    __slots__ = ()
    inlined: int

    def inlines(self, nbytes: int) -> bool:
        if nbytes > INLINE_BYTES or (nbytes and self.inlined > INLINE_TOTAL):
            return False
        self.inlined += nbytes  # type: ignore[misc]
        return True


class Reader:
    """Takes arrays out of messages. They are views of the attachments, or else new."""

    __slots__ = ("attachments",)

    def __init__(self, attachments: Sequence[Array] = ()) -> None:
        self.attachments = attachments

    def take(self, name: str, message: pb.Tensor, spec: Spec | None = None) -> Array:
        spec = spec or described(name, message)
        buffer: Array | bytearray
        if not message.HasField("attachment"):
            buffer = bytearray(message.data)
        elif message.attachment < len(self.attachments):
            buffer = self.attachments[message.attachment]
        else:
            expected = f"an index among {len(self.attachments)} attachments"
            raise invalid(f"{name}.attachment", expected, message.attachment)
        if len(buffer) != spec.nbytes:
            expected = f"{spec.nbytes} bytes for {spec.dtype} of shape {spec.shape}"
            raise invalid(name, expected, f"{len(buffer)} bytes")
        return spec.view(buffer)

    def vector(self, name: str, message: pb.Tensor, channels: Shape) -> Vector:
        return checks.vector(name, self.take(name, message), channels)


INLINE = Writer()
NO_ATTACHMENTS = Reader()
