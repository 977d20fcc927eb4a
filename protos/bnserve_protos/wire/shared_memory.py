"""A stream's shared memory: a memfd that the server makes, and passes over a Unix socket.

Seals fix its size, so neither side can make the other fault on a page that has gone.
"""

import ctypes
import fcntl
import mmap
import os
import sys

# Linux's own numbers. A Python that was built for an older glibc, as conda-forge's is, lacks their
# names, and os.memfd_create too.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
_SEALS = _F_SEAL_SEAL | _F_SEAL_SHRINK | _F_SEAL_GROW


class Segment:
    """The server's sealed memfd. Its mapping outlives `close` while any view of it does."""

    def __init__(self, size: int) -> None:
        self.fd = _memfd_create()
        try:
            os.ftruncate(self.fd, size)
            fcntl.fcntl(self.fd, _F_ADD_SEALS, _SEALS)
            self.memory = mmap.mmap(self.fd, size)
        except OSError:
            self.close()
            raise

    def resident_bytes(self) -> int:
        return os.fstat(self.fd).st_blocks * 512

    def close(self) -> None:
        os.close(self.fd)


def attach(fd: int) -> mmap.mmap:
    """Map the memory that a server has passed, and close `fd`. Raises OSError if it is unsealed."""
    try:
        if fcntl.fcntl(fd, _F_GET_SEALS) & _SEALS != _SEALS:
            raise OSError("the shared memory is not sealed")
        return mmap.mmap(fd, 0)
    finally:
        os.close(fd)


def _memfd_create() -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform != "linux" or not hasattr(libc, "memfd_create"):
        raise OSError("shared memory needs Linux with memfd_create")
    fd: int = libc.memfd_create(b"bnserve", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "cannot create shared memory")
    return fd
