"""The durable store: SQL written once, over SQLite or PostgreSQL, with group commit."""

import platformdirs

from bnserve_kernels.errors import FailedPrecondition
from bnserve_server.store.database import Database


def open_database(location: str | None) -> Database:
    """Open a SQLite file or a postgresql:// URL, creating its tables if it is new."""
    if location is not None and location.lower().startswith(("postgresql://", "postgres://")):
        try:
            from bnserve_server.store.postgres import Postgres
        except ImportError as error:
            message = f"a PostgreSQL store needs the `postgres` extra of bnserve: {error}"
            raise FailedPrecondition(message) from None
        return Postgres(location)

    from bnserve_server.store.sqlite import SQLite

    return SQLite(location or str(platformdirs.user_data_path("bnserve") / "store.sqlite"))
