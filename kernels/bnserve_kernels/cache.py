"""The disk cache of compiled kernels, which the processes of one machine share."""

import contextlib
import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import platformdirs

_SHARED_SOURCES = "arrays.py", "formulas.py", "job.py", "machine.py"
"""The modules outside a back end whose code or constants are compiled into its kernels."""


def folder_for(back_end: Path, *toolchain: object) -> Path:
    """Name the folder for this version of the sources and this toolchain, so none goes stale."""
    build = hashlib.sha256(repr(toolchain).encode())
    for source in [
        *map(Path(__file__).with_name, _SHARED_SOURCES),
        *sorted(back_end.rglob("*.py")),
    ]:
        build.update(source.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir()
    return Path(root, "bnserve", build.hexdigest()[:20])


@contextlib.contextmanager
def lock_if_missing(path: Path) -> Iterator[None]:
    """Let one process at a time try to make `path`. The others wait, and then find it made.

    The lock ends with its holder. In a folder that cannot be written there is none.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = held.enter_context(path.with_suffix(".lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
                # Closing the file would not unlock it if a child had been forked meanwhile.
                held.callback(fcntl.flock, lock, fcntl.LOCK_UN)
                if path.exists():
                    held.close()
        yield


def read(path: Path) -> bytes | None:
    """Return what `write` stored at `path`, or None if the file is absent or damaged."""
    with contextlib.suppress(OSError):
        digest, _, data = path.read_bytes().partition(b"\n")
        if digest == _digest(data):
            return data
    return None


def write(path: Path, data: bytes) -> None:
    """Store `data` with a checksum, if the folder allows. Damaged machine code would crash."""
    partial = path.with_name(f"{secrets.token_hex(8)}.partial")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(_digest(data) + b"\n" + data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
