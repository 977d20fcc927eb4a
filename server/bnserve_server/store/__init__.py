"""The durable store: SQL written once, over SQLite or PostgreSQL, with group commit."""

import platformdirs

from bnserve_kernels.errors import FailedPrecondition
from bnserve_server.store.database import Database


def open_database(location: str | None) -> Database:
    """Open a SQLite file or a postgresql:// URL, creating its tables if it is new."""
    location = location or ""
    trimmed = location.strip()  # A value from a file often comes with its line's end.
    if trimmed.lower().startswith(("postgresql://", "postgres://")):
        try:
            from bnserve_server.store.postgres import Postgres
        except ImportError as error:
            message = f"a PostgreSQL store needs the `postgres` extra of bnserve: {error}"
            raise FailedPrecondition(message) from None
        scheme, _, rest = trimmed.partition(":")
        return Postgres(f"{scheme.lower()}:{rest}")

    from bnserve_server.store.sqlite import SQLite

    default = platformdirs.user_data_path("bnserve") / "store.sqlite"
    return SQLite(location if trimmed else str(default))
