"""The table of receipts: what the store keeps of a write, so that its retry changes nothing.

A key's first byte says what the receipt is for:

    0x00    a sync round                            kept for the retention
    0xf8    a numbered write: writer, number        kept until the writer settles it
    0xf9    the progress of a series of batches     kept as long as its session
    other   a request id: model, layer, id          kept for the retention
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from bnserve_server.store.database import Database, Row

T = TypeVar("T")

ROUND, NUMBER, SERIES = b"\0", b"\xf8", b"\xf9"
"""Key prefixes. No name starts with one: a name has no NUL, and UTF-8 has no such bytes."""
WRITER_SECONDS = 7 * 86400.0
"""How long a receipt waits for its writer to settle it."""
FOREVER = 1e300

_ROWS_PER_STATEMENT = 160
"""Rows have six columns, and SQLite before 3.32 takes 999 parameters."""
_ROW_BYTES = 64
"""What a row takes beyond its key and answer, with its entries in the indexes."""
_SIZE = f"(length(key) + length(answer) + {_ROW_BYTES})"
_END = b"\xff" * 9


class Receipt(NamedTuple):
    digest: bytes
    """A hash of the request. A numbered write has its `settled`, then a hash of its subject."""
    answer: bytes
    details: bytes | None = b""
    """The bulky rest of the answer. None once it has been dropped to make room."""


class Mark(NamedTuple):
    """A writer's highest stored number, and the number below which it has every answer."""

    highest: int
    settled: int


def number_key(writer: bytes, number: int) -> bytes:
    return NUMBER + writer + number.to_bytes(8)


def size_of(key: bytes, receipt: Receipt) -> int:
    return len(key) + len(receipt.answer) + len(receipt.details or b"") + _ROW_BYTES


class ReceiptTable:
    """The receipts as one transaction sees them. New ones are written together by `flush`."""

    def __init__(self, database: Database, now: float) -> None:
        self._execute, self._now = database.execute, now
        self._known: dict[bytes, Receipt | None] = {}
        self._new: dict[bytes, Row] = {}
        self._marks: dict[bytes, Mark] = {}
        self._settling: dict[bytes, int] = {}
        """For each writer whose receipts are to be dropped, the first number that has one."""

    def prefetch(self, keys: Sequence[bytes]) -> None:
        """Look up many receipts at once, ahead of `get`."""
        self._known |= dict.fromkeys(keys)
        columns = "SELECT key, digest, answer, details FROM bnserve_receipts"
        for batch in _batches(keys):
            found = self._execute(f"{columns} WHERE key IN {_placeholders(batch)}", batch)
            self._known |= {key: Receipt(*rest) for key, *rest in found}

    def get(self, key: bytes) -> Receipt | None:
        if key not in self._known:
            self.prefetch([key])
        return self._known[key]

    def put(self, key: bytes, receipt: Receipt, expires: float) -> None:
        self._known[key] = receipt
        self._new[key] = key, expires, *receipt, self._now

    def mark(self, writer: bytes, *, again: bool = False) -> Mark:
        """Return a writer's mark, which its newest receipt holds. `again` asks the database."""
        mark = self._marks.get(writer)
        if mark is None or again:
            found = self._execute(
                "SELECT key, digest FROM bnserve_receipts WHERE key > ? AND key < ? "
                "ORDER BY key DESC LIMIT 1",
                [NUMBER + writer, NUMBER + writer + _END],
            )
            stored = [Mark(int.from_bytes(key[-8:]), int.from_bytes(low[:8])) for key, low in found]
            self._marks[writer] = mark = max([mark or Mark(-1, 0), *stored])
        return mark

    def put_numbered(self, writer: bytes, mark: Mark, receipt: Receipt, first_sent: float) -> None:
        """Store the answer to write `mark.highest`, and drop those below `mark.settled`."""
        before = self.mark(writer)
        self._marks[writer] = max(before, mark)
        if mark.settled > before.settled:
            self._settling.setdefault(writer, before.settled)
        # No earlier than `first_sent` allows, so that `may_have_forgotten` needs no true clock.
        expires = max(self._now, first_sent) + WRITER_SECONDS
        receipt = Receipt(
            mark.settled.to_bytes(8) + receipt.digest, receipt.answer, receipt.details
        )
        self.put(number_key(writer, mark.highest), receipt, expires)

    def may_have_forgotten(self, first_sent: float) -> bool:
        """Say whether a numbered write of that time may have had a receipt that is now gone."""
        [(forgotten,)] = self._execute("SELECT forgotten FROM bnserve_store")
        return bool(first_sent + WRITER_SECONDS <= forgotten)

    def forget_numbered(self, expires: float) -> None:
        """Delete the numbered receipts that expire by then, and remember having done so."""
        chosen = "FROM bnserve_receipts WHERE expires <= ? AND key > ? AND key < ?"
        bounds = [expires, NUMBER, SERIES]
        [(last,)] = self._execute(f"SELECT MAX(expires) {chosen}", bounds)
        if last is not None:
            self._execute(f"DELETE {chosen}", bounds)
            self._execute("UPDATE bnserve_store SET forgotten = ? WHERE forgotten < ?", [last] * 2)

    def forget_series(self, session_id: str) -> None:
        self.flush()
        prefix = SERIES + session_id.encode()
        self._delete(prefix, prefix + _END)

    def trim(self, details_bytes: int, numbered_bytes: int) -> int:
        """Keep only the newest details and numbered receipts that fit. Return the others' bytes."""
        self.flush()
        has_details = "length(details) > 0"
        written = self._cutoff("written", "length(details)", has_details, [], details_bytes)
        if written is not None:
            drop = "UPDATE bnserve_receipts SET details = NULL"
            self._execute(f"{drop} WHERE {has_details} AND written <= ?", [written])
        numbered, bounds = "key > ? AND key < ?", [NUMBER, SERIES]
        if expires := self._cutoff("expires", _SIZE, numbered, bounds, numbered_bytes):
            self.forget_numbered(expires)
        total = f"SELECT SUM({_SIZE}) FROM bnserve_receipts WHERE NOT ({numbered})"
        return int(self._execute(total, bounds)[0][0] or 0)

    def flush(self) -> None:
        # From further back, PostgreSQL would visit every deleted row that it has not yet vacuumed.
        for writer, first in self._settling.items():
            self._delete(number_key(writer, first), number_key(writer, self._marks[writer].settled))
        for batch in _batches(list(self._new.values())):
            rows = ", ".join([_placeholders(batch[0])] * len(batch))
            self._execute(
                f"INSERT INTO bnserve_receipts VALUES {rows} "
                "ON CONFLICT (key) DO UPDATE "
                "SET digest = excluded.digest, answer = excluded.answer",
                [column for row in batch for column in row],
            )
        self._settling.clear()
        self._new.clear()

    def _delete(self, start: bytes, stop: bytes) -> None:
        self._execute("DELETE FROM bnserve_receipts WHERE key >= ? AND key < ?", [start, stop])

    def _cutoff(
        self, time: str, size: str, where: str, parameters: list[bytes], limit: int
    ) -> float | None:
        """Return the latest `time` of the rows that do not fit in `limit`, newest first."""
        running = f"SUM({size}) OVER (ORDER BY {time} DESC) AS newer"
        rows = f"SELECT {time}, {running} FROM bnserve_receipts WHERE {where}"
        sql = f"SELECT MAX({time}) FROM ({rows}) AS sized WHERE newer > ?"
        cutoff: float | None = self._execute(sql, [*parameters, limit])[0][0]
        return cutoff


def _batches(items: Sequence[T]) -> Iterable[Sequence[T]]:
    starts = range(0, len(items), _ROWS_PER_STATEMENT)
    return (items[start : start + _ROWS_PER_STATEMENT] for start in starts)


def _placeholders(parameters: Sequence[object]) -> str:
    return f"({', '.join('?' * len(parameters))})"
