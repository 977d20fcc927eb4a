"""Writing a file so that it is either whole or not there."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from bnserve.transport.endpoint import File
from bnserve_kernels.errors import InvalidArgument


@contextlib.contextmanager
def replacing(path: File) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once all of it is on disk."""
    target = Path(path).expanduser().resolve()
    partial = target.parent / f".bnserve-{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise InvalidArgument(f"cannot write {path}: it is not a regular file")
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
        _sync(target.parent)
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _sync(folder: Path) -> None:
    """A new name lasts through a power cut only once its folder is on disk too."""
    with contextlib.suppress(OSError):  # Some file systems cannot, and the file is whole anyway.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
