"""The direct channel's framing: a stream's frames on a plain socket, with no copy of their chunks.

A frame is two little-endian 32-bit lengths, then the serialized frame without its chunk, and then
the chunk. So a reader knows where a chunk belongs before it reads it.
"""

import contextlib
import socket
import ssl
import struct
from collections.abc import Callable

HEADER = struct.Struct("<II")
"""The lengths of a frame's message and of its chunk."""
DIRECT_CHUNK_BYTES = 2 << 20
SECRET_BYTES = 32
"""The length of a ticket, and of the proof that answers it."""
UNIX_PREFIX = "bnserve-"
"""How the name of a server's abstract Unix socket starts."""
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_MIN_READ, _MAX_READ = 16 << 10, 256 << 10
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class FrameSocket:
    """Reads and writes frames on a connected socket, and never blocks.

    Reading raises EOFError once the peer has closed its end.
    """

    def __init__(self, sock: socket.socket, check_size: Callable[[int], object] = int) -> None:
        """Wrap `sock`. `check_size` sees each frame's size before it is read, and may raise."""
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.chunk_left = 0
        """The bytes of the latest frame's chunk that have not been read."""
        self.unsent: list[bytes | memoryview] = []
        self._socket, self._check_size = sock, check_size
        self._tls = sock if isinstance(sock, ssl.SSLSocket) else None
        self._buffer = bytearray()
        self._missing = 0

    @property
    def is_mid_frame(self) -> bool:
        return bool(self._buffer or self.chunk_left)

    def fileno(self) -> int:
        return self._socket.fileno()

    def fill(self) -> None:
        """Buffer some of what the socket holds, for `read_message`."""
        wanted = min(max(self._missing, self.chunk_left, _MIN_READ), _MAX_READ)
        try:
            data = self._socket.recv(wanted)
        except WOULD_BLOCK:
            return
        if not data:
            raise EOFError
        self._buffer += data
        if self._tls:
            self._take_decrypted(self._tls)

    def read_message(self) -> bytes | None:
        """Return the next frame's message if it is buffered. An unread chunk is passed over."""
        buffer = self._buffer
        if self.chunk_left:
            skipped = min(self.chunk_left, len(buffer))
            del buffer[:skipped]
            self.chunk_left -= skipped
        if len(buffer) < HEADER.size:
            return None
        length, chunk_length = HEADER.unpack_from(buffer)
        self._check_size(length + chunk_length)
        end = HEADER.size + length
        self._missing = end - len(buffer)
        if self._missing > 0:
            return None
        message = bytes(buffer[HEADER.size : end])
        del buffer[:end]
        self.chunk_left = chunk_length
        return message

    def read_chunk(self, into: memoryview) -> bool:
        """Read more of the chunk `into` its buffer, and return whether it is complete."""
        if buffered := min(len(self._buffer), self.chunk_left):
            start = len(into) - self.chunk_left
            into[start : start + buffered] = self._buffer[:buffered]
            del self._buffer[:buffered]
            self.chunk_left -= buffered
        try:
            while self.chunk_left:
                if not (count := self._socket.recv_into(into[-self.chunk_left :])):
                    raise EOFError
                self.chunk_left -= count
                if not self._tls:
                    break  # It has read all there is.
        except WOULD_BLOCK:
            return False
        if self._tls:
            self._take_decrypted(self._tls)
        return not self.chunk_left

    def write(self, message: bytes, chunk: memoryview | None = None) -> bool:
        """Start to send a frame, and return whether it has all gone. If not, `flush` the rest."""
        head = HEADER.pack(len(message), len(chunk) if chunk else 0) + message
        self.unsent = [head, chunk] if chunk else [head]
        return self.flush()

    def flush(self) -> bool:
        """Send what the socket will take of the unsent frame, and return whether that was all."""
        unsent = self.unsent
        try:
            while unsent:
                if self._tls:
                    count = self._send_records(self._tls, memoryview(unsent[0]))
                else:
                    count = self._socket.sendmsg(unsent, (), _NO_SIGNAL)
                while unsent and count >= len(unsent[0]):
                    count -= len(unsent.pop(0))
                if count:
                    unsent[0] = memoryview(unsent[0])[count:]
                    return False
        except WOULD_BLOCK:
            return False
        return True

    def shut_down(self) -> None:
        """Make every later read and write fail. Any thread may call this."""
        # SSLSocket's own method would let a concurrent write go out unencrypted.
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self.unsent = []
        self._socket.close()

    def _send_records(self, tls: ssl.SSLSocket, data: memoryview) -> int:
        """Send until the socket is full, corked, as each record would otherwise leave alone."""
        count = tls.send(data)
        if count < len(data):
            self._cork(True)
            with contextlib.suppress(*WOULD_BLOCK):
                while count < len(data):
                    count += tls.send(data[count:])
            self._cork(False)
        return count

    def _cork(self, is_on: bool) -> None:
        if hasattr(socket, "TCP_CORK"):
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, is_on)

    def _take_decrypted(self, tls: ssl.SSLSocket) -> None:
        """Buffer the rest of a TLS record, since polling the socket would never show it."""
        if count := tls.pending():
            self._buffer += tls.recv(count)
