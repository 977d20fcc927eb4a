"""Exactly once: a write stores its answer under its request id, in its own transaction."""

import hashlib
import secrets

import numpy as np

from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import Conflict
from bnserve_kernels.results import GradientSums, Moments
from bnserve_server import limits
from bnserve_server.config import Config
from bnserve_server.store.transaction import Transaction

DIGEST_BYTES = 8


def key(config: Config, model: str, layer: str, request_id: str) -> bytes:
    """A write with no id gets one, so that the store itself can safely try it twice."""
    request_id = limits.name(config, "request_id", request_id or secrets.token_hex(16))
    return f"{model}\0{layer}\0{request_id}".encode()


def digest(*parts: bytes | Array) -> bytes:
    hasher = hashlib.blake2b(digest_size=DIGEST_BYTES)
    for part in parts:
        hasher.update(part if isinstance(part, bytes) else part.data)
    return hasher.digest()


def digest_of(batch: Moments | GradientSums, terms: str) -> bytes:
    """Of the top half of each float alone: a retry may reach a replica that rounds differently."""
    vectors = (
        (batch.mean, batch.variance) if isinstance(batch, Moments) else (batch.dscale, batch.dbias)
    )
    count = b"%d" % batch.count if isinstance(batch.count, int) else batch.count
    tops = (vector.reshape(-1).view(np.uint32)[1::2].tobytes() for vector in vectors)
    return digest(terms.encode(), count, *tops)


def recall(transaction: Transaction, key: bytes, digest: bytes) -> bytes | None:
    """The first answer to this write, if it has been made before."""
    receipt = transaction.receipt(key)
    if receipt is None:
        return None
    if receipt.digest != digest:
        request_id = key.rpartition(b"\0")[2].decode()
        message = f"request_id {request_id!r} was already used for a different write"
        raise Conflict(message, "REQUEST_ID_REUSED")
    return receipt.answer
