"""The tables, and the migrations that bring an older store up to them."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable

from google.protobuf.message import DecodeError

from bnserve_kernels.arrays import Shape
from bnserve_kernels.errors import FailedPrecondition
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE
from bnserve_server.observability.logs import log
from bnserve_server.store import rows
from bnserve_server.store.database import Database, Row


def _move_affines_into_receipts(database: Database) -> None:
    """Give each update's receipt the scale and bias that format 1 kept in a table beside it."""
    affines = defaultdict[str, list[Row]](list)
    for id, *row in database.execute(
        "SELECT session, version, vectors FROM bnserve_affines ORDER BY version"
    ):
        affines[id].append(tuple(row))
    live = "SELECT summary FROM bnserve_sessions WHERE snapshot = ''"
    for (summary,) in database.execute(live) if affines else ():
        with contextlib.suppress(DecodeError, ValueError):  # A damaged row is never served.
            session = pb.Session.FromString(summary)
            channels = tuple(session.settings.channels.sizes)
            prefixes = f"{session.model}\0{session.layer}\0", f"\0{session.id}\0"
            for prefix in prefixes if session.id in affines else ():
                _attach_affines(database, prefix.encode(), affines[session.id], channels)


def _attach_affines(database: Database, prefix: bytes, affines: list[Row], shape: Shape) -> None:
    chosen = "SELECT key, answer FROM bnserve_receipts WHERE key > ? AND key < ?"
    for key, answer in database.execute(chosen, [prefix, prefix + b"\xff"]):
        version = 0  # The answers of other writes have none in this place, or do not parse.
        with contextlib.suppress(DecodeError):
            version = pb.ObserveResponse.FromString(answer).update.version
        if version and (then := next((v for last, v in affines if last >= version), None)):
            details = pb.ObserveResponse()
            fields = dict(zip(("scale", "bias"), rows.split(then, shape), strict=True))
            values.put_fields(INLINE, details.session.state, fields)
            update = "UPDATE bnserve_receipts SET details = ? WHERE key = ?"
            database.execute(update, [details.SerializeToString(), key])


# Entry n takes a store from format version n to n + 1. A released entry never changes.
MIGRATIONS: list[list[str | Callable[[Database], None]]] = [
    [
        """CREATE TABLE bnserve_store (
            version BIGINT NOT NULL,
            sessions BIGINT NOT NULL, snapshots BIGINT NOT NULL, bytes BIGINT NOT NULL)""",
        "INSERT INTO bnserve_store VALUES (0, 0, 0, 0)",
        # `snapshot` is '' for a live session. `summary` is a bnserve.v1.Session, `vectors` are its
        # mean, variance, scale and bias as little-endian float64, and `checksum` is their CRC-32.
        """CREATE TABLE bnserve_sessions (
            model {text}, snapshot {text}, layer {text},
            summary {blob} NOT NULL, checksum BIGINT NOT NULL, vectors {blob} NOT NULL,
            PRIMARY KEY (model, snapshot, layer))""",
        # The answer to each write and sync round, and a digest of what was asked.
        """CREATE TABLE bnserve_receipts (
            key {blob} PRIMARY KEY, expires DOUBLE PRECISION NOT NULL,
            digest {blob} NOT NULL, answer {blob} NOT NULL)""",
        "CREATE INDEX bnserve_receipts_expires ON bnserve_receipts (expires)",
        # The scale and bias that a session had up to `version`, for replays of earlier Forwards.
        """CREATE TABLE bnserve_affines (
            session {text}, version BIGINT, expires DOUBLE PRECISION NOT NULL,
            vectors {blob} NOT NULL, PRIMARY KEY (session, version))""",
        "CREATE INDEX bnserve_affines_expires ON bnserve_affines (expires)",
        # The ranks that have come to an unfinished round. A shard counts only until its `deadline`.
        """CREATE TABLE bnserve_ranks (
            round {blob}, rank BIGINT, expires DOUBLE PRECISION NOT NULL,
            deadline DOUBLE PRECISION NOT NULL, terms {text} NOT NULL,
            digest {blob} NOT NULL, shard {blob} NOT NULL, PRIMARY KEY (round, rank))""",
        "CREATE INDEX bnserve_ranks_expires ON bnserve_ranks (expires)",
    ],
    [
        # The latest expiry among the numbered receipts that went without being settled.
        "ALTER TABLE bnserve_store ADD forgotten DOUBLE PRECISION NOT NULL DEFAULT 0",
        # `details` is the bulky part of an answer, or NULL once that has been dropped.
        "ALTER TABLE bnserve_receipts ADD details {blob}",
        "ALTER TABLE bnserve_receipts ADD written DOUBLE PRECISION NOT NULL DEFAULT 0",
        "UPDATE bnserve_receipts SET details = substr(digest, 1, 0)",
        _move_affines_into_receipts,
        # Ranks' digests are longer now. An empty one matches any, and waiting ranks come again.
        "UPDATE bnserve_receipts SET digest = substr(digest, 1, 0) WHERE length(digest) > 8",
        "UPDATE bnserve_ranks SET deadline = 0",
        "DROP TABLE bnserve_affines",
        # How many commits each server process has made. Only PostgreSQL's servers use it.
        """CREATE TABLE bnserve_replicas (
            id {blob} PRIMARY KEY, commits BIGINT NOT NULL, seen TIMESTAMPTZ NOT NULL)""",
        # `entry` is a bnserve.v1.HistoryEntry, `layers` is what it discarded as a GetModelResponse,
        # `checksum` is the CRC-32 of that, and `bytes` is the row's part of `history_bytes`.
        """CREATE TABLE bnserve_history (
            id BIGINT PRIMARY KEY, model {text} NOT NULL, bytes BIGINT NOT NULL,
            entry {blob} NOT NULL, checksum BIGINT NOT NULL, layers {blob} NOT NULL)""",
        "CREATE INDEX bnserve_history_model ON bnserve_history (model, id)",
        "ALTER TABLE bnserve_store ADD last_entry BIGINT NOT NULL DEFAULT 0",
        "ALTER TABLE bnserve_store ADD history_bytes BIGINT NOT NULL DEFAULT 0",
    ],
]


def version_of(database: Database, tables: list[str]) -> int:
    """Return the format version of a database with `tables`. Raise if it is too new."""
    if "bnserve_store" not in tables:
        return 0
    [(version,)] = database.execute("SELECT version FROM bnserve_store")
    if version > len(MIGRATIONS):
        raise FailedPrecondition(
            f"the store {database.location} has format version {version}, and this bnserve reads "
            f"up to {len(MIGRATIONS)}: upgrade bnserve"
        )
    return int(version)


def migrate(database: Database, version: int) -> None:
    """Bring a store up from `version`, inside the caller's transaction."""
    for number, statements in enumerate(MIGRATIONS[version:], start=version + 1):
        for statement in statements:
            if callable(statement):
                statement(database)
            else:
                database.execute(statement.format(blob=database.blob, text=database.text))
        database.execute("UPDATE bnserve_store SET version = ?", [number])
    if not version:
        log(logging.INFO, "created a new store", store=database.location)
    elif version < len(MIGRATIONS):
        log(logging.INFO, "migrated the store", store=database.location, format=len(MIGRATIONS))
