"""What the store needs of a database."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from bnserve_kernels.errors import Unavailable

Row = tuple[Any, ...]


class Interrupted(Unavailable):
    """The transaction was cut short, committed or not, and may well work if it is run again."""

    reason = "STORE_UNREACHABLE"


def failed(cause: object) -> Unavailable:
    return Unavailable(f"the store failed: {cause}", "STORE_FAILED")


class Database(Protocol):
    """One connection, used by one thread at a time. Every failure is an `Unavailable`."""

    kind: str
    location: str
    """Where the data is, without any secret."""
    shared: bool
    """Whether other servers may write to it too."""
    blob: str
    text: str
    """The SQL types of bytes, and of text that sorts by its bytes."""
    lost_commits: int
    """How many of this connection's commits the database has confirmed, and later lacked."""

    def limit_statements(self, seconds: float) -> None:
        """Interrupt any statement or commit that takes longer, if the database allows that."""

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> list[Row]:
        """Run one statement, with `?` for each parameter."""

    def begin(self, locks: Collection[str]) -> None:
        """Start a transaction that alone holds `locks`, such as models' names, until it ends."""

    def commit(self) -> None:
        """End the transaction, and wait until all that it wrote or read is durable."""

    def rollback(self) -> None:
        """End any open transaction. Never raises."""

    def close(self) -> None: ...
