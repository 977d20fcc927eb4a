"""A deadline for a library that waits on a socket without one."""

import contextlib
import math
import os
import socket
import threading
import time

_CHECK_SECONDS = 0.1


class SocketDeadline:
    """Shuts a socket down once its deadline has passed, which wakes whoever waits on it."""

    def __init__(self, descriptor: int) -> None:
        self.has_passed = False
        self._due = math.inf
        # A copy, since the library may close its descriptor and the number be used again.
        self._socket = socket.socket(fileno=os.dup(descriptor))
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="bnserve-store-deadline", daemon=True).start()

    def set(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds

    def clear(self) -> None:
        self._due = math.inf

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            while not self._closed.wait(_CHECK_SECONDS):
                if time.monotonic() > self._due:
                    self.has_passed = True
                    self._socket.shutdown(socket.SHUT_RDWR)
                    return
