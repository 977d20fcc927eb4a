"""Frames over a pair of pipes to a server on this host, in place of its gRPC stream."""

import io
import os
import select

from bnserve.transport.grpc_stream import GrpcStream
from bnserve_protos.wire.shared_memory import FRAME_LENGTH

_READ_BYTES = 64 << 10


class Pipes:
    """Used just like the `stream`, which stays open to say why the pipes have closed."""

    def __init__(self, stream: GrpcStream, incoming: io.FileIO, outgoing: io.FileIO) -> None:
        self.can_post = True
        self._stream, self._incoming, self._outgoing = stream, incoming, outgoing
        self._bell = io.FileIO(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), "r+")
        self._unsent = memoryview(b"")
        self._unread = bytearray()
        self._is_over = self._is_woken = False
        self._poll = select.poll()
        self._poll.register(incoming, select.POLLIN)
        self._poll.register(self._bell, select.POLLIN)

    def post(self, frame: bytes) -> None:
        self._unsent = memoryview(FRAME_LENGTH.pack(len(frame)) + frame)
        self._write()
        if not self.can_post:
            self._poll.register(self._outgoing, select.POLLOUT)

    def wait(self) -> bytes | None:
        if (frame := self._take()) is not None:
            return frame
        if self._is_over:
            self._stream.wait()
            return None
        for fd, _ in self._poll.poll():
            if fd == self._incoming.fileno():
                data = self._incoming.read(_READ_BYTES)
                self._is_over |= data == b""
                self._unread += data or b""
            elif fd == self._bell.fileno():
                os.eventfd_read(fd)
                self._is_woken = False
            else:
                self._write()
                if self.can_post:
                    self._poll.unregister(self._outgoing)
        return self._take()

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            os.eventfd_write(self._bell.fileno(), 1)
        if self._is_over:
            self._stream.wake()

    def cancel(self) -> None:
        self._is_over = True
        self._stream.cancel()
        self.wake()

    def dispose(self) -> None:
        self._stream.dispose()
        for file in (self._incoming, self._outgoing, self._bell):
            file.close()

    def _write(self) -> None:
        self._unsent = self._unsent[self._outgoing.write(self._unsent) or 0 :]
        self.can_post = not self._unsent

    def _take(self) -> bytes | None:
        unread, start = self._unread, FRAME_LENGTH.size
        if len(unread) < start or len(unread) < (
            end := start + FRAME_LENGTH.unpack_from(unread)[0]
        ):
            return None
        frame = bytes(unread[start:end])
        del unread[:end]
        return frame
