"""Where compiled kernels are kept."""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

import platformdirs

from bnserve_kernels import formulas


def folder_for(back_end: Path, *toolchain: object) -> Path:
    """One folder for each version of the sources and each toolchain, so that none goes stale."""
    build = hashlib.sha256(repr(toolchain).encode())
    for source in [Path(formulas.__file__), *sorted(back_end.rglob("*.py"))]:
        build.update(source.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir()
    return Path(root, "bnserve", build.hexdigest()[:20])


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
