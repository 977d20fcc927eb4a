"""Stream frames, with the chunk joined and sliced outside protobuf to spare its two copies.

Serialized messages concatenate to their merge, so a frame is built from parts, and the result is
what a generated stub would parse. The chunk is field 1, so generated stubs also write it first.
"""

import functools
from collections.abc import Iterator
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import invalid
from bnserve_protos import v1 as pb

CHUNK_BYTES = 1 << 20
"""The most that a gRPC message carries of an attachment."""
BATCH_BYTES = 60 << 10
"""The most bytes of small calls or replies in one frame. More would leave the peer idle."""

_CHUNK_TAG = b"\x0a"
_ITEM_TAG = b"\x12"

Frame = TypeVar("Frame", pb.StreamRequest, pb.StreamResponse)
AnyMessage = TypeVar("AnyMessage", bound=Message)


def item(message: bytes) -> bytes:
    """Wrap a serialized Call or Reply as a part of a frame."""
    return b"".join((_ITEM_TAG, _varint(len(message)), message))


def pack(message: bytes, chunk: memoryview | None) -> bytes:
    """Join a serialized frame and its chunk into one gRPC message."""
    if chunk is None:
        return message
    return b"".join((_CHUNK_TAG, _varint(len(chunk)), chunk, message))


def unpack(kind: type[Frame], data: bytes) -> tuple[Frame, memoryview]:
    """Split a gRPC message into its frame, and its chunk as a view of `data`."""
    start, end = _leading_chunk(data)
    frame = parse(kind, data[end:])
    # Of two chunks in one frame, protobuf keeps the later.
    chunk = memoryview(frame.chunk) if frame.HasField("chunk") else memoryview(data)[start:end]
    return frame, chunk


def parse(kind: type[AnyMessage], data: bytes) -> AnyMessage:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise invalid("message", f"a valid {kind.__name__}", f"{len(data)} other bytes") from None


def chunks(raw: Array, size: int) -> Iterator[memoryview]:
    view = raw.data
    return (view[start : start + size] for start in range(0, len(view), size))


@functools.lru_cache(maxsize=1024)
def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def _leading_chunk(data: bytes) -> tuple[int, int]:
    """Return the bounds of the frame's leading chunk if that is whole, or else (0, 0)."""
    if data[:1] == _CHUNK_TAG:
        length = 0
        for place, digit in enumerate(data[1:6]):
            length |= (digit & 0x7F) << 7 * place
            if digit < 0x80:
                start = place + 2
                return (start, start + length) if start + length <= len(data) else (0, 0)
    return 0, 0
