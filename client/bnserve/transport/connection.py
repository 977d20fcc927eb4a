"""A client's one connection, which outlasts the server's restarts.

Every unanswered call is sent again on the next link, in its first order and with its first request
id, so no write is lost or doubled.
"""

import functools
import itertools
import logging
import os
import random
import threading
import time
from collections import deque

import numpy as np

from bnserve.transport.call import Answer, Call
from bnserve.transport.endpoint import Endpoint
from bnserve.transport.link import Link
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    Unauthenticated,
    Unavailable,
)
from bnserve_protos.wire import buffers
from bnserve_protos.wire.errors import SHARED_MEMORY_FULL
from bnserve_protos.wire.tensors import INLINE_BYTES, spec_of

_logger = logging.getLogger("bnserve")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_QUIET_SECONDS = 3.0
"""How long the server may be away before the client says so."""
_LINK_SECONDS = 60.0
"""After this a link with no shared memory is renewed between calls, to find new replicas."""
_IDLE_BUFFER_BYTES = 512 << 20


class Connection:
    """Safe to share between threads."""

    def __init__(self, endpoint: Endpoint, timeout: float, shared_memory: bool) -> None:
        self.endpoint, self.timeout = endpoint, timeout
        self.released: deque[bytes] = deque()
        self._shared_memory = shared_memory
        self._pid = os.getpid()
        self._pool = buffers.BufferPool(_IDLE_BUFFER_BYTES)
        self._ids = itertools.count(1)
        self._changed = threading.Condition()
        self._awaited: dict[int, Call] = {}
        self._link: Link | None = None
        self._is_open = self._is_closed = False
        self._retention = 0.0
        self._trouble = "it has not answered"
        self._thread = threading.Thread(target=self._run, name="bnserve-client", daemon=True)
        buffers.keep_chunks_on_the_heap()
        self._thread.start()

    def submit(self, call: Call) -> None:
        """Send `call`. Its `notify` runs once it has an `outcome`, on the connection's thread."""
        self._require_same_process()
        call.id = call.message.id = id = next(self._ids)
        call.body = call.message.SerializeToString()
        with self._changed:
            if self._is_closed:
                raise FailedPrecondition("the client is closed", "CLIENT_CLOSED")
            link, now = self._link, time.monotonic()
            if (
                self._is_open
                and link
                and not (link.arena or self._awaited)
                and now - link.opened_at > _LINK_SECONDS
            ):
                self._is_open = False
                link.close()
            self._awaited[id] = call
            if self._is_open and link:
                self._send(link, call, now)
            else:
                self._changed.notify()

    def abandon(self, call: Call) -> None:
        with self._changed:
            self._awaited.pop(call.id, None)

    def time_out(self, call: Call) -> Error:
        """Give up on `call`, and return the error to raise."""
        self.abandon(call)
        waited = f"{self.timeout + call.patience:g} s"
        if self._is_open:
            return DeadlineExceeded(f"the server at {self.endpoint.address} took over {waited}")
        return Unavailable(
            f"no bnserve server at {self.endpoint.address} for {waited}: {self._trouble}"
        )

    def allocate(self, nbytes: int) -> Array:
        """Bytes in shared memory if there is any, where the server can read them with no copy."""
        self._require_same_process()
        arena = self._link.arena if self._link else None
        shared = arena.allocate(nbytes) if arena else None
        return self._pool.take(nbytes) if shared is None else shared

    def snapshot(self, array: Array) -> Array:
        """A copy that stays as it is, whatever the caller does to `array`."""
        spec = spec_of(array)
        copy = spec.view(
            self.allocate(spec.nbytes) if spec.nbytes > INLINE_BYTES else bytearray(spec.nbytes)
        )
        np.copyto(copy, array)
        return copy

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._is_closed = True
            self._fail_all(FailedPrecondition("the client was closed", "CLIENT_CLOSED"))
            self._changed.notify()
            if self._link:
                self._link.close()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=2)
        self._pool.trim(0)

    def _require_same_process(self) -> None:
        if os.getpid() != self._pid:
            raise FailedPrecondition(
                "this client was inherited through fork, which gRPC does not survive: start "
                "workers with the 'spawn' or 'forkserver' method, and connect in each",
                "FORKED",
            )

    def _run(self) -> None:
        shared, pause, away_since, warned = self._shared_memory, 0.0, 0.0, False
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed, pause * random.uniform(0.5, 1))
                self._changed.wait_for(lambda: self._is_closed or self._awaited)
            if self._is_closed:
                return
            began = time.monotonic()
            error = self._use_link(shared)
            shared = self._shared_memory and error.reason != SHARED_MEMORY_FULL
            if time.monotonic() - began > _LONGEST_PAUSE or not pause:
                pause, away_since, warned = _FIRST_PAUSE, time.monotonic(), False
            else:
                pause = min(2 * pause, _LONGEST_PAUSE)
            if not _is_passing(error):
                self._fail_all(error)
            elif not warned and time.monotonic() - away_since > _QUIET_SECONDS:
                _logger.warning("waiting for bnserve at %s: %s", self.endpoint.address, error)
                warned = True

    def _use_link(self, shared: bool) -> Error:
        try:
            link = Link(self.endpoint, shared, self._awaited, self.released, self._pool)
            with self._changed:
                self._link = link
                if self._is_closed:
                    link.close()
            error = link.read(functools.partial(self._on_open, link), self._settle)
        except Error as refusal:
            error = refusal
        except Exception as fault:
            error = FailedPrecondition(f"the client could not take the server's reply: {fault!r}")
        with self._changed:
            if self._is_open and isinstance(error, Unauthenticated):
                # The token was withdrawn in mid-stream, and its file may hold a new one.
                error = Unavailable(str(error))
            self._link, self._is_open, self._trouble = None, False, str(error)
        return error

    def _on_open(self, link: Link, retention: float) -> None:
        with self._changed:
            self._is_open, self._retention = True, retention
            for call in list(self._awaited.values()):
                self._send(link, call, time.monotonic())

    def _send(self, link: Link, call: Call, now: float) -> None:
        call.first_sent = call.first_sent or now
        if call.is_write and now - call.first_sent > self._retention / 2:
            message = "the server was away too long to retry this write, which it may have made"
            self._settle(call.id, Unavailable(message, "RETRY_EXPIRED"))
        else:
            link.send(call.id)

    def _settle(self, id: int, outcome: Answer | Error) -> None:
        with self._changed:
            call = self._awaited.pop(id, None)
        if call:
            call.outcome = outcome
            call.notify()

    def _fail_all(self, error: Error) -> None:
        with self._changed:
            for id in list(self._awaited):
                self._settle(id, type(error)(str(error), error.reason))


def _is_passing(error: Error) -> bool:
    """Whether a new link may do better. A plain `Error` is a stream that was reset or cancelled."""
    return (
        type(error) in (Unavailable, DeadlineExceeded, Error) or error.reason == SHARED_MEMORY_FULL
    )
