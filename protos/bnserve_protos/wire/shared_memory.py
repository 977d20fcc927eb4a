"""A stream's shared memory: made and sealed by the server, opened by a client on the same host.

The seals fix its size, so neither side can make the other fault on a page that has gone.
"""

import fcntl
import mmap
import os
import secrets
import sys
from pathlib import Path

from bnserve_protos import v1 as pb


class Segment:
    """The server's end. The mapping outlives `close` for as long as any view of it does."""

    def __init__(self, size: int) -> None:
        if sys.platform != "linux":
            raise OSError("shared memory needs Linux")
        name = f"bnserve-{secrets.token_hex(16)}"
        self._fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self._fd, size)
            fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, _seals())
            self.memory = memoryview(mmap.mmap(self._fd, size))
        except OSError:
            os.close(self._fd)
            raise
        self.offer = pb.SharedMemory(pid=os.getpid(), fd=self._fd, name=name, size=size)

    def resident_bytes(self) -> int:
        return os.fstat(self._fd).st_blocks * 512

    def close(self) -> None:
        os.close(self._fd)


def attach(offer: pb.SharedMemory) -> mmap.mmap:
    """The client's end. Raises OSError unless it is the very segment that the server named."""
    name = f"/memfd:{offer.name} (deleted)"
    link = Path(f"/proc/{offer.pid}/fd/{offer.fd}")
    if not offer.name.startswith("bnserve-") or str(link.readlink()) != name:
        raise OSError(f"{link} is not the server's shared memory")
    fd = os.open(link, os.O_RDWR | os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        # The link may have changed between the look and the opening.
        same = str(Path(f"/proc/self/fd/{fd}").readlink()) == name
        if not same or fcntl.fcntl(fd, fcntl.F_GET_SEALS) & _seals() != _seals():
            raise OSError(f"{link} is not sealed shared memory")
        return mmap.mmap(fd, 0)
    finally:
        os.close(fd)


def _seals() -> int:
    return fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
