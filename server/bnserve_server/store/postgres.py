"""PostgreSQL as the store, shared by any number of servers."""

import contextlib
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from bnserve_kernels.errors import FailedPrecondition, Unavailable, invalid
from bnserve_server.store import schema
from bnserve_server.store.database import Interrupted, Row, failed

_LOCK_CLASS = zlib.crc32(b"bnserve") >> 1
_LOCKS = 4096
"""Models share so many, because PostgreSQL's table of locks has room for about 6400 by default."""

_DEFAULTS: dict[str, Any] = {
    "application_name": "bnserve",
    "client_encoding": "UTF8",
    # A standby's answers may be older than any cached session is allowed to be.
    "target_session_attrs": "primary",
    "connect_timeout": 5,
    # A host that has vanished is noticed while sending, and while waiting for its answer.
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 5,
    "keepalives_interval": 5,
}
"""The URL may override these."""
_SETTINGS = """
    SET default_transaction_isolation = 'read committed';
    -- A replica that hangs must not keep its models locked, nor another wait for ever.
    SET idle_in_transaction_session_timeout = '15s';
    SET tcp_user_timeout = '15s';
    SET lock_timeout = '5s';
    -- Plans are kept, and one made while a table was small would go on scanning it. The penalty
    -- that this puts on the one-row table's plan would call in the compiler.
    SET enable_seqscan = off;
    SET jit = off;
    -- `off` acknowledges commits that a crash can lose. Every other level is the operator's choice.
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""
_PASSING = (errors.DeadlockDetected, errors.LockNotAvailable)


class Postgres:
    kind = "postgresql"
    shared = True
    blob = "BYTEA"
    text = 'TEXT COLLATE "C"'

    def __init__(self, url: str) -> None:
        self._options = _DEFAULTS | _parse(url)
        host, port, name = (self._options.get(key, "") for key in ("host", "port", "dbname"))
        self.location = f"postgresql://{host}{port and f':{port}'}/{name}"
        self._connection: psycopg.Connection[Row] | None = None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._prepare()
            except Unavailable as error:
                raise FailedPrecondition(f"cannot open {self.location}: {error}") from None
            on_failure.pop_all()

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        try:
            connection = self._connection = self._connection or self._connect()
            cursor = connection.execute(sql.replace("?", "%s"), parameters, binary=True)
            return [] if cursor.rownumber is None else cursor.fetchall()
        except psycopg.Error as error:
            cause = str(error).partition("\n")[0]
            is_lost = self._connection is None or self._connection.closed
            self.close()  # A new connection also gets whatever settings the operator has put right.
            if is_lost or _is_passing(error):
                raise Interrupted(f"the store cannot be reached: {cause}") from error
            raise failed(cause) from error

    def begin(self, models: Collection[str]) -> None:
        """Advisory locks also cover models that have no rows yet. One order rules out deadlock."""
        self.execute("BEGIN")
        if models:
            keys = sorted({zlib.crc32(model.encode()) % _LOCKS for model in models})
            locks = "SELECT pg_advisory_xact_lock(?::int, key) FROM unnest(?::int[]) AS key"
            self.execute(locks, [_LOCK_CLASS, keys])

    def rollback(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(Unavailable):
                self.execute("ROLLBACK")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> psycopg.Connection[Row]:
        with contextlib.ExitStack() as on_failure:
            connection = psycopg.connect(autocommit=True, **self._options)
            on_failure.callback(connection.close)
            connection.execute(_SETTINGS)
            on_failure.pop_all()
        return connection

    def _prepare(self) -> None:
        """Replicas that start together take turns, under the lock of a name that no model has."""
        self.begin([""])
        [(encoding,)] = self.execute("SHOW server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise FailedPrecondition(
                f"{self.location} has the encoding {encoding}, which cannot hold every name: "
                "create the database with ENCODING 'UTF8'"
            )
        tables = self.execute("SELECT relname FROM pg_class WHERE pg_table_is_visible(oid)")
        schema.migrate(self, schema.version_of(self, [name for (name,) in tables]))
        self.execute("COMMIT")


def _parse(url: str) -> dict[str, Any]:
    """No message may quote the URL, as libpq's do, or what a stray @ has split off a password."""
    with contextlib.suppress(psycopg.Error):
        options = conninfo_to_dict(url)
        if not any("@" in str(options.get(key)) for key in ("host", "port", "dbname")):
            return options
    expected = "a postgresql:// URL, with any @ or / in its password percent-encoded"
    raise invalid("store", expected, "one that does not parse")


def _is_passing(error: psycopg.Error) -> bool:
    """After FATAL the connection is over, though libpq may not have seen it close yet."""
    return isinstance(error, _PASSING) or error.diag.severity_nonlocalized in ("FATAL", "PANIC")
