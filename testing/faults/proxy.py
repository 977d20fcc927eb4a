"""A loopback TCP proxy that cuts connections, drops replies and adds delay."""

import contextlib
import math
import os
import queue
import random
import socket
import threading
import time
from collections import Counter


class Proxy:
    """Sends each connection to one of `servers`, which may restart meanwhile."""

    def __init__(self, *servers, direct=False, delay=0):
        """Clients stay on gRPC, unless `direct` has it relay the servers' --direct ports too.

        It then listens on a loopback address of its own, as a client dials those on the same host.
        `delay` is the seconds that it adds each way.
        """
        self.faults = Counter()
        """How often a planned cut, or a drop, met real traffic."""
        self.most_in_flight = Counter()
        """The most bytes of "requests" and of "replies" that its delay has held at once."""
        self._held, self._released = set(), threading.Event()
        self._sockets, self._ending = set(), set()
        self._allowance, self._delay = math.inf, delay
        self._dropping = False
        host = "127." + ".".join(str(1 + byte % 254) for byte in os.urandom(3))
        self._listeners = []
        self.address = self._listen(
            host if direct else "127.0.0.1", 0, lambda: random.choice(servers).address
        )
        for address in {server.options["direct"] for server in servers} if direct else ():
            self._listen(host, int(address.rpartition(":")[2]), lambda address=address: address)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(*self._listeners)
        for listener in self._listeners:
            listener.close()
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

    @contextlib.contextmanager
    def holding(self):
        """For the length of the block, the present connections carry nothing. New ones work."""
        self._released.clear()
        self._held = self._sockets.copy()
        try:
            yield
        finally:
            self._released.set()

    def block_direct(self):
        """Stop listening on the direct port, and return its address."""
        with self._listeners.pop() as listener:
            _hang_up(listener)
            return listener.getsockname()

    def _listen(self, host, port, choose):
        self._listeners.append(listener := socket.create_server((host, port)))
        threading.Thread(target=self._accept, args=(listener, choose), daemon=True).start()
        return f"{host}:{listener.getsockname()[1]}"

    def _accept(self, listener, choose):
        with contextlib.suppress(OSError):
            while True:
                near, _ = listener.accept()
                threading.Thread(target=self._relay, args=(near, choose()), daemon=True).start()

    def _relay(self, near, address):
        host, _, port = address.rpartition(":")
        with near, contextlib.suppress(OSError), socket.create_connection((host, port)) as far:
            # With the server down, the kernel may give this socket its port, and join it to itself.
            if far.getsockname() == far.getpeername():
                return
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets |= {near, far}
            replies = threading.Thread(
                target=self._pump, args=(far, near, self._reply), daemon=True
            )
            replies.start()
            self._pump(near, far, self._request)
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

    def _pump(self, source, target, deliver):
        way = "requests" if deliver == self._request else "replies"
        pieces = self._delayed(source, way) if self._delay else _received(source)
        with contextlib.suppress(OSError):
            for data in pieces:
                if source in self._held:
                    self._released.wait()
                deliver(target, data)
        _hang_up(source, target)

    def _delayed(self, source, way):
        under_way, delivered = queue.SimpleQueue(), 0

        def receive():
            received = 0
            for data in _received(source):
                under_way.put((time.monotonic() + self._delay, data))
                received += len(data)
                self.most_in_flight[way] = max(self.most_in_flight[way], received - delivered)
            under_way.put(None)

        threading.Thread(target=receive, daemon=True).start()
        for due, data in iter(under_way.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            yield data
            delivered += len(data)


def _received(source):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            yield data


def _hang_up(*sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
