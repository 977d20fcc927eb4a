"""A stream's shared memory and pipes: made by the server, opened by a client on the same host.

The client opens them through /proc, so the server never opens a name that a client gave it. Seals
fix the memory's size, so neither side can make the other fault on a page that has gone.
"""

import contextlib
import fcntl
import io
import mmap
import os
import secrets
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from bnserve_protos import v1 as pb

FRAME_LENGTH = struct.Struct("<I")
"""What precedes each frame in a pipe."""


class Ends(NamedTuple):
    """One side's share of it all."""

    memory: mmap.mmap
    incoming: io.FileIO
    outgoing: io.FileIO


class Segment:
    """The server's side. The mapping outlives `close` for as long as any view of it does."""

    def __init__(self, size: int) -> None:
        if sys.platform != "linux":
            raise OSError("shared memory needs Linux")
        name = f"bnserve-{secrets.token_hex(16)}"
        with contextlib.ExitStack() as files:
            self._fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            files.callback(os.close, self._fd)
            os.ftruncate(self._fd, size)
            fcntl.fcntl(self._fd, fcntl.F_ADD_SEALS, _seals())
            incoming, outgoing = (files.enter_context(_pipe_end(mode)) for mode in "rw")
            self.ends = Ends(mmap.mmap(self._fd, size), incoming, outgoing)
            self.close = files.pop_all().close
        self.offer = pb.SharedMemory(
            pid=os.getpid(),
            fd=self._fd,
            name=name,
            size=size,
            requests=_offer(incoming),
            responses=_offer(outgoing),
        )

    def resident_bytes(self) -> int:
        return os.fstat(self._fd).st_blocks * 512


def attach(offer: pb.SharedMemory) -> Ends:
    """The client's side. Raises OSError unless it is the very segment that the server named."""
    if not offer.name.startswith("bnserve-"):
        raise OSError("the offer is not of bnserve's shared memory")
    with _open(offer.pid, offer.fd, f"/memfd:{offer.name} (deleted)", "r+") as file:
        if fcntl.fcntl(file, fcntl.F_GET_SEALS) & _seals() != _seals():
            raise OSError("the shared memory is not sealed")
        memory = mmap.mmap(file.fileno(), 0)
    with contextlib.ExitStack() as on_failure:
        # Opened to read as well, the outgoing pipe always has a reader, and raises no SIGPIPE.
        incoming, outgoing = (
            on_failure.enter_context(_open(offer.pid, pipe.fd, f"pipe:[{pipe.inode}]", mode))
            for pipe, mode in ((offer.responses, "r"), (offer.requests, "r+"))
        )
        on_failure.pop_all()
    return Ends(memory, incoming, outgoing)


def _open(pid: int, fd: int, name: str, mode: str) -> io.FileIO:
    link = Path(f"/proc/{pid}/fd/{fd}")
    if str(link.readlink()) == name:
        file = io.FileIO(
            link, mode, opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)
        )
        # The link may have changed between the look and the opening.
        if str(Path(f"/proc/self/fd/{file.fileno()}").readlink()) == name:
            return file
        file.close()
    raise OSError(f"{link} is not {name}")


def _pipe_end(mode: str) -> io.FileIO:
    """One end is enough: opening it through /proc gives whichever end is asked for."""
    ends = dict(zip("rw", os.pipe(), strict=True))
    kept = ends.pop(mode)
    os.close(*ends.values())
    return io.FileIO(kept, mode)


def _offer(pipe: io.FileIO) -> pb.Pipe:
    return pb.Pipe(fd=pipe.fileno(), inode=os.fstat(pipe.fileno()).st_ino)


def _seals() -> int:
    return fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
