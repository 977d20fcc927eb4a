"""Writing a file so that it is either whole or not there."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from bnserve.transport.endpoint import File
from bnserve_kernels.errors import Conflict, InvalidArgument

_SQLITE = b"SQLite format 3\0"


@contextlib.contextmanager
def replacing(path: File, *, overwrite: bool = True, private: bool = False) -> Iterator[Path]:
    """Give an empty file that takes the place of `path` only once all of it is on disk.

    A `private` file is its owner's alone. Any other is no more open than the one it replaces.
    """
    target = Path(path).expanduser().resolve()
    partial = target.parent / f".bnserve-{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise InvalidArgument(f"cannot write {path}: it is not a regular file")
        if _is_store(target):
            raise InvalidArgument(f"cannot write {path}: it is a store, or another SQLite database")
        old = target.stat() if target.exists() else None
        if old and old.st_size and not overwrite:
            raise Conflict(
                f"{path} exists already: choose another name, or overwrite it (--overwrite)",
                "FILE_EXISTS",
            )
        partial.touch(0o600 if private else old.st_mode & 0o777 | 0o600 if old else 0o666)
        mode = partial.stat().st_mode
        yield partial
        if partial.stat().st_mode != mode:  # A library has put a file of its own there.
            partial.chmod(mode)
        _sync(partial)
        partial.replace(target)
        # A new name lasts through a power cut only once its folder is on disk too.
        with contextlib.suppress(OSError):  # Some file systems cannot, and the file is whole.
            _sync(target.parent)
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _is_store(path: Path) -> bool:
    """Say whether `path` is a SQLite database, or the log of one."""
    database = path.with_name(path.name.removesuffix("-wal"))
    if not database.is_file():
        return False
    # A live store is known by its log. Opening it would end the lock of a server in this process.
    if os.path.lexists(f"{database}-wal"):
        return True
    with database.open("rb") as file:
        return file.read(len(_SQLITE)) == _SQLITE


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
