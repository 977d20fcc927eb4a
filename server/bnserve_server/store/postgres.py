"""PostgreSQL as the store, shared by any number of servers."""

import contextlib
import zlib
from collections.abc import Collection, Sequence

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from bnserve_kernels.errors import FailedPrecondition, Unavailable, invalid
from bnserve_server.store import schema
from bnserve_server.store.database import Interrupted, Row, failed

_LOCK_CLASS = zlib.crc32(b"bnserve") >> 1
_DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "application_name": "bnserve"}
_SESSION = (
    "SET default_transaction_isolation = 'read committed'",
    # A replica that hangs must not keep its models locked.
    "SET idle_in_transaction_session_timeout = '15s'",
    # `off` acknowledges commits that a crash can lose. Every other level is the operator's choice.
    "SELECT set_config('synchronous_commit', 'on', false) "
    "WHERE current_setting('synchronous_commit') = 'off'",
)
_PASSING = (errors.DeadlockDetected, errors.SerializationFailure, errors.ReadOnlySqlTransaction)


class Postgres:
    kind = "postgresql"
    shared = True
    blob = "BYTEA"
    text = 'TEXT COLLATE "C"'

    def __init__(self, url: str) -> None:
        try:
            self._options = _DEFAULTS | conninfo_to_dict(url)
        except psycopg.Error:
            # libpq's own message would quote the password.
            raise invalid("store", "a valid postgresql:// URL", "one that does not parse") from None
        host, name = self._options.get("host", ""), self._options.get("dbname", "")
        self.location = f"postgresql://{host}/{name}"
        self._connection: psycopg.Connection[Row] | None = None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            try:
                self.begin([""])
                tables = self.execute("SELECT relname FROM pg_class WHERE pg_table_is_visible(oid)")
                schema.migrate(self, schema.version_of(self, [name for (name,) in tables]))
                self.execute("COMMIT")
            except Unavailable as error:
                raise FailedPrecondition(f"cannot open {self.location}: {error}") from None
            on_failure.pop_all()

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        try:
            if self._connection is None:
                self._connection = psycopg.connect(autocommit=True, **self._options)  # type: ignore[arg-type]
                for statement in _SESSION:
                    self._connection.execute(statement)
            cursor = self._connection.execute(sql.replace("?", "%s"), parameters, binary=True)
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            cause = str(error).partition("\n")[0]
            if self._connection is None or self._connection.closed or isinstance(error, _PASSING):
                self.close()
                raise Interrupted(f"the store cannot be reached: {cause}") from error
            raise failed(cause) from error

    def begin(self, models: Collection[str]) -> None:
        """Advisory locks also cover models that have no rows yet. One order rules out deadlock."""
        self.execute("BEGIN")
        if models:
            keys = sorted({zlib.crc32(model.encode()) >> 1 for model in models})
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
