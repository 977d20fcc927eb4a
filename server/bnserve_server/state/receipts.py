"""Exactly once: a write stores a receipt in its own transaction, and a retry gets that answer.

A write is recognized by its writer's number, which needs no clock, and also by the caller's request
id, which outlives the caller's process.
"""

import asyncio
import functools
import hashlib
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, Vector
from bnserve_kernels.errors import Conflict, Error, FailedPrecondition, Unavailable, invalid
from bnserve_kernels.results import GradientSums, Moments
from bnserve_protos import v1 as pb
from bnserve_protos.wire.values import Record
from bnserve_server import limits
from bnserve_server.config import Config
from bnserve_server.context import CallContext
from bnserve_server.observability.logs import log
from bnserve_server.store import receipt_table
from bnserve_server.store.committer import Committer
from bnserve_server.store.receipt_table import Mark, Receipt
from bnserve_server.store.transaction import Transaction

T = TypeVar("T")

DIGEST_BYTES = 16
"""The length of a batch's digest. A shorter stored digest matches all that start with it."""
_WRITER_BYTES = 16
_FULL_RECHECK_SECONDS = 1.0


class Series(NamedTuple):
    """A batch's place in a series, such as a stream's. The store keeps how far that has come."""

    key: bytes
    name: str
    sequence: int

    @classmethod
    def of(cls, session: Record, name: str, sequence: int) -> "Series":
        return cls(receipt_table.SERIES + f"{session.id}{name}".encode(), name, sequence)

    def is_applied(self, transaction: Transaction, digest: bytes) -> bool:
        """Say whether this batch has been applied. Raise if an earlier one has not."""
        done, first, last = self._progress(transaction)
        if self.sequence > done:
            message = f"batch {self.sequence} of {self.name!r} came before batch {done} had counted"
            raise FailedPrecondition(f"{message}: run the series again", "OUT_OF_ORDER")
        if done and digest != {done - 1: last, 0: first}.get(self.sequence, digest):
            raise _reused(self.name)
        return self.sequence < done

    def advance(self, transaction: Transaction, digest: bytes) -> None:
        done, first, _ = self._progress(transaction)
        if self.sequence == done:
            progress = Receipt((first or digest) + digest, b"%d" % (done + 1))
            transaction.receipts.put(self.key, progress, receipt_table.FOREVER)

    def _progress(self, transaction: Transaction) -> tuple[int, bytes, bytes]:
        """Return how many batches have counted, and the digests of the first and the last."""
        digests, done, _ = transaction.receipts.get(self.key) or (b"", b"0", None)
        return int(done), digests[:DIGEST_BYTES], digests[DIGEST_BYTES:]


@dataclass(slots=True)
class WriteId:
    """Everything by which the store recognizes one write."""

    number: pb.WriteNumber
    subject: bytes
    """A digest of the method and of what it writes. No other call gets its number's answer."""
    key: bytes | None = None
    """The key of the caller's request id, if it gave one."""
    digest: bytes = b""
    series: Series | None = None
    stored_bytes: int = 0
    refusal: Error | None = None
    """What to raise if the write is new, as the receipts are at their limit."""

    def find_receipt(self, transaction: Transaction) -> Receipt | None:
        """Return the receipt if this write is a retry. That of a series' old batch is empty."""
        if receipt := self._find_numbered(transaction):
            return receipt
        receipt = transaction.receipts.get(self.key) if self.key else None
        if self.key and receipt and not self.digest.startswith(receipt.digest):
            raise _reused(self.key.rpartition(b"\0")[2].decode())
        if not receipt and self.series and self.series.is_applied(transaction, self.digest):
            receipt = Receipt(b"", b"")
        if receipt:
            self._record_numbered(transaction, receipt.answer, receipt.details)
        elif self.refusal:
            raise self.refusal
        return receipt

    def record(
        self, transaction: Transaction, answer: bytes, details: bytes = b"", *, other_bytes: int = 0
    ) -> None:
        """Store this write's receipt. `other_bytes` counts any other receipt that it has stored."""
        self._record_numbered(transaction, answer, details)
        self.stored_bytes += other_bytes
        if self.key:
            receipt = Receipt(self.digest, answer, details)
            transaction.receipts.put(self.key, receipt, transaction.expires)

    def _find_numbered(self, transaction: Transaction) -> Receipt | None:
        table, write = transaction.receipts, self.number
        if write.number <= table.mark(write.writer).highest:
            if receipt := table.get(receipt_table.number_key(write.writer, write.number)):
                if not receipt.digest.endswith(self.subject):
                    message = "write.number was already used for a different write"
                    raise Conflict(message, "REQUEST_ID_REUSED")
                return receipt
            # Read after the receipt, which another replica may have settled meanwhile.
            if write.number < table.mark(write.writer, again=True).settled:
                raise FailedPrecondition("the client has abandoned this write", "WRITE_SETTLED")
        if write.resent and table.may_have_forgotten(write.first_sent):
            raise retry_expired()
        return None

    def _record_numbered(self, transaction: Transaction, answer: bytes, rest: bytes | None) -> None:
        write = self.number
        mark = Mark(write.number, write.settled)
        receipt = Receipt(self.subject, answer, rest)
        transaction.receipts.put_numbered(write.writer, mark, receipt, write.first_sent)
        self.stored_bytes = receipt_table.size_of(self.key or b"", receipt)
        if self.series:
            self.series.advance(transaction, self.digest)


class Receipts:
    """Identifies and queues writes, and holds their receipts to `max_receipt_bytes`.

    Of that limit, half is for request ids, rounds and series, a quarter for details, an eighth for
    numbered writes, and an eighth for whatever arrives between two trims.
    """

    def __init__(self, store: Committer, config: Config) -> None:
        self._store, self._config = store, config
        self._writer, self._numbers = secrets.token_bytes(_WRITER_BYTES), itertools.count()
        self._unsettled: dict[int, None] = {}
        self._eighth = self._added = config.max_receipt_bytes // 8
        self._is_full = False
        self._trimmed_at = 0.0

    def identify(
        self,
        call: CallContext,
        name: tuple[str, str],
        request_id: str,
        digest: Callable[[], bytes],
        series: Series | None = None,
        terms: str = "",
    ) -> WriteId:
        """Return the id of a write to `name`, whose layer is empty if it is to a whole model.

        `terms` is whatever else decides the form of its answer.
        """
        if number := call.number:
            _check(number)
        # The store itself may run a write twice, so it numbers those that clients have not.
        number = number or pb.WriteNumber(writer=self._writer)
        write = WriteId(number, _digest_of_names(call.method, *name, terms), series=series)
        if request_id:
            limits.name(self._config, "request_id", request_id)
            write.refusal = self.refusal()
            suffix = f"/{series.sequence}" if series else ""
            write.key = "\0".join([*name, request_id + suffix]).encode()
            write.digest = digest()
        return write

    def refusal(self) -> Error | None:
        """Return the error for a new request id or round, if receipts are at their limit."""
        if not self._is_full:
            return None
        if time.monotonic() - self._trimmed_at > _FULL_RECHECK_SECONDS:
            self._trim()
        return limits.exceeded(self._config, "max_receipt_bytes", "the size of recent receipts")

    def submit(
        self, write: WriteId, run: Callable[[Transaction], T], models: Collection[str]
    ) -> asyncio.Future[T]:
        """Queue `run`, which must call `write.find_receipt` and, if there is none, `record`."""
        number = write.number
        if is_own := number.writer == self._writer:
            number.number = next(self._numbers)
            self._unsettled[number.number] = None
            number.settled = next(iter(self._unsettled))

        def finish(_: object) -> None:
            if is_own:
                del self._unsettled[number.number]
            self._added += write.stored_bytes
            if self._added >= self._eighth:
                self._trim()

        committed = self._store.write(run, models, write.key)
        committed.add_done_callback(finish)
        return committed

    def _trim(self) -> None:
        self._added, self._trimmed_at = 0, time.monotonic()

        def trim(transaction: Transaction) -> None:
            is_full = transaction.receipts.trim(2 * self._eighth, self._eighth) > 4 * self._eighth
            if is_full and not self._is_full:
                log(logging.WARNING, "receipts are at their limit, so request ids are refused")
            self._is_full = is_full

        self._store.write(trim, ())


def whole_answer(receipt: Receipt) -> bytes:
    """Return a receipt's answer with its details. Two serialized messages merge when joined."""
    if receipt.details is None:
        raise FailedPrecondition(
            "this write has been made, but the server has dropped its output to stay within "
            "--max-receipt-bytes",
            "OUTPUT_GONE",
        )
    return receipt.answer + receipt.details


def retry_expired() -> Unavailable:
    message = "this write was first sent too long ago for the server to tell whether it was made"
    return Unavailable(message, "RETRY_EXPIRED")


def digest(*parts: bytes | Array) -> bytes:
    hasher = hashlib.blake2b(digest_size=DIGEST_BYTES // 2)
    for part in parts:
        hasher.update(part if isinstance(part, bytes) else part.data)
    return hasher.digest()


def digest_of(batch: Moments | GradientSums, terms: str) -> bytes:
    """Hash all of a batch but the last digits, which another replica may round differently."""
    count = b"%d" % batch.count if isinstance(batch.count, int) else batch.count
    if isinstance(batch, GradientSums):
        first, second = _top_half(batch.dscale), _top_half(batch.dbias)
        return digest(terms.encode(), count, first, second).ljust(DIGEST_BYTES)
    # Far from zero, a mean matters down to a small part of the deviation.
    with np.errstate(all="ignore"):
        step = np.maximum(np.sqrt(batch.variance) * 2.0**-20, abs(batch.mean) * 2.0**-44)
        fine = np.rint(np.ldexp(batch.mean, -np.frexp(step)[1])) + 0.0
    coarse = digest(terms.encode(), count, _top_half(batch.mean), _top_half(batch.variance))
    return coarse + digest(fine.tobytes())


@functools.lru_cache(4096)
def _digest_of_names(*names: str) -> bytes:
    return digest("\0".join(names).encode())


def _top_half(vector: Vector) -> bytes:
    return vector.reshape(-1).view(np.uint32)[1::2].tobytes()


def _check(write: pb.WriteNumber) -> None:
    if len(write.writer) != _WRITER_BYTES:
        raise invalid("write.writer", f"{_WRITER_BYTES} bytes", len(write.writer))
    if write.settled > write.number:
        raise invalid("write.settled", f"at most the number, {write.number}", write.settled)
    checks.number("write.first_sent", write.first_sent)


def _reused(request_id: str) -> Conflict:
    message = f"request_id {request_id!r} was already used for a different write"
    return Conflict(message, "REQUEST_ID_REUSED")
