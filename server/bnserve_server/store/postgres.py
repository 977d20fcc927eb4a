"""PostgreSQL as the store, shared by any number of servers.

Every transaction starts by updating this replica's row of `bnserve_replicas`, for three reasons:

- PostgreSQL waits for a synchronous standby only if a transaction wrote something. A replay must
  wait too, since the commit that it vouches for may not have reached the standby.
- The row's lock makes a transaction wait for one that this replica gave up on. Otherwise each try
  would leave another backend waiting for an absent standby, until no connection was left.
- The row counts the replica's commits, so a lower count shows that a failover has lost some.
"""

import contextlib
import logging
import math
import os
import secrets
import socket
import threading
import time
import zlib
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from bnserve_kernels.errors import FailedPrecondition, InvalidArgument, Unavailable
from bnserve_server.observability.logs import log
from bnserve_server.store import schema
from bnserve_server.store.database import Interrupted, Row, failed

_CHECK_SECONDS = 0.1
_LOCK_CLASS = zlib.crc32(b"bnserve") >> 1
_LOCKS = 4096
"""How many advisory locks the models share. PostgreSQL holds about 6400 by default."""
_STARTING_SECONDS = 120.0
"""The limit on a statement until the server sets its own. A migration may take long."""
_CONNECT_SECONDS = 5

_DEFAULTS: dict[str, Any] = {
    "application_name": "bnserve",
    "client_encoding": "UTF8",
    # A standby's answers may be older than any cached session is allowed to be.
    "target_session_attrs": "primary",
    # A host that has vanished is noticed while sending, and while waiting for its answer.
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 5,
    "keepalives_interval": 5,
}
"""Connection options, which the URL may override."""
_SETTINGS = """
    -- A replica that hangs must not keep its models locked, nor another wait for ever.
    SET {scope} idle_in_transaction_session_timeout = '15s';
    SET {scope} tcp_user_timeout = '15s';
    SET {scope} lock_timeout = '5s';
    -- Plans are kept, and one made while a table was small would go on scanning it. The penalty
    -- that this puts on the one-row table's plan would call in the compiler.
    SET {scope} enable_seqscan = off;
    SET {scope} jit = off;
    -- `off` acknowledges commits that a crash can lose. Every other level is the operator's choice.
    SELECT set_config('synchronous_commit', 'on', '{scope}' = 'LOCAL')
    WHERE current_setting('synchronous_commit') = 'off'
"""
_LOCK = "SELECT pg_advisory_xact_lock(?::int, key) FROM unnest(?::int[]) AS key"
_ENTER = f"""
    INSERT INTO bnserve_replicas AS replica VALUES (?, ?, now())
    ON CONFLICT (id) DO UPDATE SET commits = replica.commits + excluded.commits, seen = now()
    RETURNING commits, left(pg_walfile_name(pg_current_wal_lsn()), 8),
        (SELECT COUNT(*) FROM ({_LOCK}) AS locks)
"""
"""Takes the row's lock and then the models', in one round trip. A log file's name starts with its
timeline, which each promotion raises."""
_TRANSIENT = (errors.DeadlockDetected, errors.LockNotAvailable)


class Postgres:
    """A `Database` on whichever of a URL's hosts is the primary. It reconnects as needed."""

    kind = "postgresql"
    shared = True
    blob = "BYTEA"
    text = 'TEXT COLLATE "C"'

    def __init__(self, url: str) -> None:
        options = _DEFAULTS | _parse(url)
        host, port, name = (options.get(key, "") for key in ("host", "port", "dbname"))
        self.location = f"postgresql://{host}{port and f':{port}'}/{name}"
        self.lost_commits = 0
        self._hosts = deque(_by_host(options))
        """The options for each host, the most promising first."""
        self._seconds = _STARTING_SECONDS
        self._connection: _Connection | None = None
        self._id = secrets.token_bytes(12)
        self._timeline = ""
        self._commits = self._commits_if_stored = 0
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self._prepare()
            except Unavailable as error:
                raise FailedPrecondition(f"cannot open {self.location}: {error}") from None
            on_failure.pop_all()

    def limit_statements(self, seconds: float) -> None:
        self._seconds = seconds

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        connection = self._connected()
        try:
            return connection.execute(sql.replace("?", "%s"), parameters, self._seconds)
        except Unavailable:
            if connection.has_timed_out:
                self._hosts.rotate(-1)
            self.close()  # A new connection also gets whatever settings the operator has put right.
            raise

    def begin(self, locks: Collection[str]) -> None:
        """Start a transaction, taking advisory locks in one order, and check for lost commits."""
        self.execute(self._connected().begin)
        step = int(bool(locks))  # With no lock it is housekeeping, whose loss harms nobody.
        [(commits, timeline, _)] = self.execute(_ENTER, [self._id, step, *_lock_keys(locks)])
        if not self._timeline:
            self.execute("DELETE FROM bnserve_replicas WHERE seen < now() - interval '30 days'")
        elif timeline != self._timeline:
            host = self._connected().host
            log(logging.WARNING, "store failed over", primary=host, timeline=int(timeline, 16))
        if (lost := self._commits - (commits - step)) > 0:
            log(logging.ERROR, "store lost acknowledged commits", store=self.location, commits=lost)
            self.lost_commits += lost
        self._timeline, self._commits, self._commits_if_stored = timeline, commits - step, commits

    def commit(self) -> None:
        self.execute("COMMIT")
        self._commits = self._commits_if_stored

    def rollback(self) -> None:
        if self._connection is not None:
            with contextlib.suppress(Unavailable):
                self.execute("ROLLBACK")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connected(self) -> "_Connection":
        """Return the connection, or make one to the first host that is a primary."""
        causes = []
        while self._connection is None:
            try:
                self._connection = _Connection(self._hosts[0], self._seconds)
            except Unavailable as error:
                self._hosts.rotate(-1)
                causes.append(str(error))
                if len(causes) == len(self._hosts):
                    raise Interrupted("; ".join(sorted(causes))) from None
        return self._connection

    def _prepare(self) -> None:
        """Create or migrate the tables. Replicas take turns, locking a name that no model has."""
        self.execute(self._connected().begin)
        self.execute("SET LOCAL lock_timeout = 0")
        self.execute(_LOCK, _lock_keys([""]))
        [(encoding,)] = self.execute("SHOW server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise FailedPrecondition(
                f"{self.location} has the encoding {encoding}, which cannot hold every name: "
                "create the database with ENCODING 'UTF8'"
            )
        tables = self.execute("SELECT relname FROM pg_class WHERE pg_table_is_visible(oid)")
        schema.migrate(self, schema.version_of(self, [name for (name,) in tables]))
        self.execute("COMMIT")


class _Connection:
    """A connection to one host or pooler, which is dropped if a statement takes too long.

    It is never asked to cancel: a COMMIT that waits for a standby would then report success.
    """

    def __init__(self, options: dict[str, Any], seconds: float) -> None:
        limit: dict[str, Any] = {"connect_timeout": min(math.ceil(seconds), _CONNECT_SECONDS)}
        try:
            self._psycopg = psycopg.connect(autocommit=True, **limit | options)
        except errors.ConnectionTimeout as error:
            host = f"{options.get('host', 'localhost')}:{options.get('port') or 5432}"
            raise Interrupted(f"connecting to {host} timed out") from error
        except psycopg.Error as error:
            raise Interrupted(_first_line(error)) from error
        self._deadline = SocketDeadline(self._psycopg.fileno())
        self.host = f"{self._psycopg.info.host}:{self._psycopg.info.port}"
        self.begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            # A pooler makes up the process id that it gives its clients. Behind one, the next
            # transaction may get another backend, and ours may go to another program.
            [(pid,)] = self.execute("SELECT pg_backend_pid()", (), seconds)
            if pid == self._psycopg.info.backend_pid:
                self.execute(_SETTINGS.format(scope="SESSION"), (), seconds)
            else:
                self._psycopg.prepare_threshold = None
                self.begin += ";" + _SETTINGS.format(scope="LOCAL")
            on_failure.pop_all()

    @property
    def has_timed_out(self) -> bool:
        return self._deadline.has_passed

    def execute(self, sql: str, parameters: Sequence[object], seconds: float) -> list[Row]:
        self._deadline.set(seconds)
        try:
            # Only the text protocol takes several statements at once.
            cursor = self._psycopg.execute(sql, parameters, binary=bool(parameters))
            return [] if cursor.rownumber is None else cursor.fetchall()
        except psycopg.Error as error:
            if self.has_timed_out:
                raise Interrupted(f"{self.host} gave no answer in {seconds:g} s") from error
            if self._psycopg.closed or _is_transient(error):
                raise Interrupted(_first_line(error)) from error
            raise failed(_first_line(error)) from error
        finally:
            self._deadline.clear()

    def close(self) -> None:
        self._deadline.close()
        self._psycopg.close()


class SocketDeadline:
    """Shuts a socket down at its deadline, to wake psycopg, which waits on it without one."""

    def __init__(self, descriptor: int) -> None:
        self.has_passed = False
        self._due = math.inf
        # A copy, since the library may close its descriptor and the number be used again.
        self._socket = socket.socket(fileno=os.dup(descriptor))
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="bnserve-store-deadline", daemon=True).start()

    def set(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds

    def clear(self) -> None:
        self._due = math.inf

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            while not self._closed.wait(_CHECK_SECONDS):
                if time.monotonic() > self._due:
                    self.has_passed = True
                    self._socket.shutdown(socket.SHUT_RDWR)
                    return


def _parse(url: str) -> dict[str, Any]:
    """Return a URL's options. Unlike libpq's, the error quotes nothing that may be a password."""
    with contextlib.suppress(psycopg.Error):
        options = conninfo_to_dict(url)
        if not any("@" in str(options.get(key)) for key in ("host", "port", "dbname")):
            return options
    raise InvalidArgument(
        "store: the URL does not parse; percent-encode any @ or / in its password"
    )


def _by_host(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Split the options of a URL that lists several hosts into those of each."""
    lists = {
        key: options[key].split(",")
        for key in ("host", "hostaddr", "port")
        if "," in options.get(key, "")
    }
    if len({len(values) for values in lists.values()}) != 1:
        return [options]
    return [
        options | dict(zip(lists, one, strict=True)) for one in zip(*lists.values(), strict=True)
    ]


def _lock_keys(locks: Collection[str]) -> list[object]:
    return [_LOCK_CLASS, sorted({zlib.crc32(lock.encode()) % _LOCKS for lock in locks})]


def _first_line(error: psycopg.Error) -> str:
    return str(error).partition("\n")[0]


def _is_transient(error: psycopg.Error) -> bool:
    """Say whether a retry may work. After FATAL, libpq may not have seen the close yet."""
    return isinstance(error, _TRANSIENT) or error.diag.severity_nonlocalized in ("FATAL", "PANIC")
