"""A stream's shared memory: a memfd that the server makes, and passes over a Unix socket.

Seals fix its size, so neither side can make the other fault on a page that has gone.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import sys
import weakref
from collections.abc import Iterable

# Linux's own numbers. A Python that was built for an older glibc, as conda-forge's is, lacks their
# names, and os.memfd_create too.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_MAP_FIXED = 0x10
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


class Attached:
    """The client's mapping of a segment. It outlives `detach` while any view of it does."""

    def __init__(self, fd: int) -> None:
        """Map the memory that a server has passed, and own `fd`. Raises OSError if unsealed."""
        self._fd, self._close = fd, weakref.finalize(self, os.close, fd)
        if fcntl.fcntl(fd, _F_GET_SEALS) & _SEALS != _SEALS:
            raise OSError("the shared memory is not sealed")
        self.memory = mmap.mmap(fd, 0)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def discard(self, start: int, end: int) -> None:
        """Give pages back to the system. Where that is refused, as under gVisor, they stay."""
        with contextlib.suppress(OSError):
            if start < end:
                self.memory.madvise(mmap.MADV_REMOVE, start, end - start)

    def detach(self, in_use: Iterable[tuple[int, int]]) -> None:
        """Make the pages `in_use` copy-on-write, as ordinary memory is across a fork."""
        remap = ctypes.CDLL(None).mmap
        remap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        for start, end in in_use:
            remap(self.address + start, end - start, access, flags, self._fd, start)
        self._close()


def _memfd_create() -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform != "linux" or not hasattr(libc, "memfd_create"):
        raise OSError("shared memory needs Linux with memfd_create")
    fd: int = libc.memfd_create(b"bnserve", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "cannot create shared memory")
    return fd
