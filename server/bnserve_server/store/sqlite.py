"""SQLite as the store."""

import contextlib
import re
import sqlite3
from collections.abc import Collection, Sequence
from pathlib import Path

from bnserve_kernels.errors import FailedPrecondition, Unavailable, invalid
from bnserve_server.store import schema
from bnserve_server.store.database import Row, failed

_PRAGMAS = (
    "locking_mode = EXCLUSIVE",
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",  # On macOS a plain fsync stops at the drive's cache.
    f"journal_size_limit = {64 << 20}",
)
_LEFTOVERS = re.compile(r"""^["']|\s#\s|[\r\n]""")
"""Quotes, a comment or more lines, which some readers of a file of variables leave in a value."""


class SQLite:
    """A `Database` in one file, which one connection locks for as long as it is open."""

    kind = "sqlite"
    shared = False
    blob = "BLOB"
    text = "TEXT"
    lost_commits = 0

    def __init__(self, location: str) -> None:
        if "://" in location:
            scheme = location.partition("://")[0]
            raise invalid("store", "a file or a postgresql:// URL", f"a {scheme}:// URL")
        path = Path(location.strip()).expanduser().absolute()
        self.location = str(path)
        try:
            if location != location.strip() and Path(location).expanduser().is_file():
                raise FailedPrecondition(
                    f"the name of the store {location!r} starts or ends with white space: "
                    "rename the file, and its -wal file if it has one"
                )
            if path.exists():
                self._inspect(path)
            elif _LEFTOVERS.search(location.strip()):
                raise invalid("store", "a name without quotes, comment or newline", repr(location))
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
            self._own(path)
        except (OSError, sqlite3.Error, Unavailable) as error:
            raise self._refusal(error.__cause__ or error) from None

    def limit_statements(self, seconds: float) -> None:
        """Do nothing, as a wait for the disk cannot be interrupted."""

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise failed(error) from error

    def begin(self, locks: Collection[str]) -> None:
        self.execute("BEGIN IMMEDIATE")

    def commit(self) -> None:
        self.execute("COMMIT")

    def rollback(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._connection.rollback()

    def close(self) -> None:
        self._connection.close()

    def _connect(self, path: Path, options: str) -> None:
        self._connection = sqlite3.connect(
            f"{path.as_uri()}?{options}",
            uri=True,
            timeout=0.5,
            isolation_level=None,
            check_same_thread=False,
        )

    def _inspect(self, path: Path) -> None:
        """Vet an existing file read-only: a writer would fold the log into it on closing."""
        log = Path(f"{path}-wal")
        if not path.stat().st_size and log.exists() and log.stat().st_size:
            # SQLite would delete the log, and start afresh without a word.
            raise sqlite3.DatabaseError("it is empty, but its log is not")
        self._connect(path, "mode=ro")
        with contextlib.closing(self._connection):
            self._version()
            [(verdict,)] = self.execute("PRAGMA quick_check(1)")
            if verdict != "ok":
                raise sqlite3.DatabaseError(" ".join(verdict.split()))

    def _own(self, path: Path) -> None:
        self._connect(path, "mode=rw")
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for pragma in _PRAGMAS:
                self.execute(f"PRAGMA {pragma}")
            self.execute("BEGIN EXCLUSIVE")
            schema.migrate(self, self._version())
            self.execute("COMMIT")
            # Left by `_inspect`. A sole owner keeps its index of the log in memory.
            Path(f"{path}-shm").unlink(missing_ok=True)
            on_failure.pop_all()

    def _version(self) -> int:
        tables = [name for (name,) in self.execute("SELECT name FROM sqlite_master")]
        try:
            version = schema.version_of(self, tables)
        except (TypeError, ValueError):
            raise sqlite3.DatabaseError("it has no format version") from None
        if tables and not version:
            raise FailedPrecondition(f"{self.location} is another program's database")
        return version

    def _refusal(self, cause: BaseException) -> FailedPrecondition:
        if getattr(cause, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            return FailedPrecondition(
                f"the store {self.location} is in use by another process: a SQLite file has one "
                "server, so stop that one or choose another --store"
            )
        if type(cause) is sqlite3.DatabaseError:
            return FailedPrecondition(
                f"the store {self.location} is damaged ({cause}), and was left as it is: start on "
                "a new file and run `bnserve recover`"
            )
        return FailedPrecondition(f"cannot open the store {self.location}: {cause}")
