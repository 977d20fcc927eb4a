"""A session as the columns of its row."""

import contextlib
import math
import zlib

import numpy as np
from google.protobuf.message import DecodeError

from bnserve_kernels.arrays import Shape, Vector
from bnserve_kernels.errors import Unavailable
from bnserve_kernels.running import VECTORS
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE, NO_ATTACHMENTS
from bnserve_protos.wire.values import Record


class Damaged(Unavailable):
    """A row is not as it was written."""

    reason = "STORE_DAMAGED"


def damaged(model: str, layer: str) -> Damaged:
    return Damaged(
        f"the stored session {model!r}/{layer!r} is damaged: restore, load or recover its model, "
        "or delete it"
    )


def encode(record: Record) -> tuple[bytes, int, bytes]:
    """Return a session's columns: (summary, checksum, vectors)."""
    message = pb.Session()
    values.put_summary(INLINE, message, record)
    summary = message.SerializeToString()
    vectors = b"".join(getattr(record.state, name).tobytes() for name in VECTORS)
    return summary, zlib.crc32(vectors, zlib.crc32(summary)), vectors


def decode(summary: bytes, checksum: int, vectors: bytes) -> Record | None:
    """Return the session in a row, or None if the row is damaged."""
    if zlib.crc32(vectors, zlib.crc32(summary)) != checksum:
        return None
    session = pb.Session.FromString(summary)
    fields = dict(zip(VECTORS, split(vectors, tuple(session.settings.channels.sizes)), strict=True))
    return values.take_record(NO_ATTACHMENTS, session, fields)


def decode_summary(model: str, layer: str, summary: bytes) -> pb.Session:
    """Return a session for a listing, which does not read the vectors that the checksum needs."""
    with contextlib.suppress(DecodeError):
        if (session := pb.Session.FromString(summary)).layer == layer:
            return session
    raise damaged(model, layer)


def split(data: bytes, channels: Shape) -> list[Vector]:
    vectors = np.frombuffer(bytearray(data), np.float64).reshape(-1, *channels)
    return [vectors[index, ...] for index in range(len(vectors))]


def size_of(record: Record | None) -> int:
    """Return the bytes that a session counts for: four vectors, its counts, and a fixed rest."""
    return 0 if record is None else size_of_row(32 * math.prod(record.settings.channels))


def size_of_row(vector_bytes: int, rows: int = 1) -> int:
    """Return `size_of` a row's session, or that of several, from the length of their vectors."""
    return vector_bytes + vector_bytes // 4 + 1024 * rows
