"""A session as the columns of its row."""

import math
import zlib

import numpy as np

from bnserve_kernels.arrays import Shape, Vector
from bnserve_kernels.errors import Unavailable
from bnserve_kernels.running import VECTORS
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE, NO_ATTACHMENTS
from bnserve_protos.wire.values import Record


def encode(record: Record) -> tuple[bytes, int, bytes]:
    """(summary, checksum, vectors)."""
    message = pb.Session()
    values.put_summary(INLINE, message, record)
    summary = message.SerializeToString()
    vectors = join(*(getattr(record.state, name) for name in VECTORS))
    return summary, zlib.crc32(vectors, zlib.crc32(summary)), vectors


def decode(model: str, layer: str, summary: bytes, checksum: int, vectors: bytes) -> Record:
    if zlib.crc32(vectors, zlib.crc32(summary)) != checksum:
        message = f"the stored session {model!r}/{layer!r} is damaged: "
        message += "start on a new store and run `bnserve recover`"
        raise Unavailable(message, "STORE_DAMAGED")
    session = pb.Session.FromString(summary)
    fields = dict(zip(VECTORS, split(vectors, tuple(session.settings.channels.sizes)), strict=True))
    return values.take_record(NO_ATTACHMENTS, session, fields)


def join(*vectors: Vector) -> bytes:
    return b"".join(vector.tobytes() for vector in vectors)


def split(data: bytes, channels: Shape) -> list[Vector]:
    vectors = np.frombuffer(bytearray(data), np.float64).reshape(-1, *channels)
    return [vectors[index, ...] for index in range(len(vectors))]


def size_of(record: Record | None) -> int:
    """The bytes that a session counts for: four vectors, a count for each channel, and the rest."""
    return 0 if record is None else 40 * math.prod(record.settings.channels) + 1024
