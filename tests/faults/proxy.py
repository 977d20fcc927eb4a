"""A loopback TCP proxy that cuts connections and drops replies."""

import contextlib
import math
import random
import socket
import threading
from collections import Counter


class Proxy:
    """Sends each connection to one of `servers`, which may restart meanwhile."""

    def __init__(self, *servers):
        self.faults = Counter()
        """How often a planned cut, or a drop, met real traffic."""
        self._servers = servers
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._ending = set(), set()
        self._allowance = math.inf
        self._dropping = False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()

    def cut(self):
        """End every connection now. New ones work."""
        self._allowance = math.inf
        # A client may be back before the last socket is down, and must hear its replies.
        self._ending = self._sockets.copy()
        self._dropping = False
        _hang_up(*self._ending)

    def cut_after(self, nbytes):
        """Cut once the clients have sent this many more bytes."""
        self._allowance = nbytes

    def drop_replies(self):
        """Until the next cut, requests reach the server and nothing comes back."""
        self._dropping = True

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(near,), daemon=True).start()

    def _relay(self, near):
        host, _, port = random.choice(self._servers).address.rpartition(":")
        with near, contextlib.suppress(OSError), socket.create_connection((host, port)) as far:
            # With the server down, the kernel may give this socket its port, and join it to itself.
            if far.getsockname() == far.getpeername():
                return
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {near, far}
            replies = threading.Thread(target=_pump, args=(far, near, self._reply), daemon=True)
            replies.start()
            _pump(near, far, self._request)
            replies.join()
            self._sockets -= {near, far}

    def _request(self, far, data):
        allowance, self._allowance = self._allowance, self._allowance - len(data)
        far.sendall(data[: max(min(len(data), allowance), 0)])
        if allowance < len(data):
            self.faults["cut"] += 1
            self.cut()

    def _reply(self, near, data):
        if self._dropping or near in self._ending:
            self.faults["drop"] += 1
        else:
            near.sendall(data)


def _pump(source, target, deliver):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            deliver(target, data)
    _hang_up(source, target)


def _hang_up(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
