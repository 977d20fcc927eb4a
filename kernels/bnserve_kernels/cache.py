"""Where compiled kernels are kept."""

import hashlib
import os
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
