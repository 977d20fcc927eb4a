"""A client's one connection, which outlasts the server's restarts.

Every unanswered call is sent again on the next link, in its first order and with its first write
number, so no write is lost or doubled. A caller that has the link to itself moves its own
frames, which spares two changes of thread. At other times the connection's thread does.
"""

import itertools
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from bnserve.transport import retry
from bnserve.transport.call import Answer, Call
from bnserve.transport.endpoint import Endpoint
from bnserve.transport.grpc_stream import GrpcStream
from bnserve.transport.link import Link
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import DeadlineExceeded, Error, FailedPrecondition, Unavailable
from bnserve_protos import v1 as pb
from bnserve_protos.wire import buffers
from bnserve_protos.wire.errors import SHARED_MEMORY_FULL
from bnserve_protos.wire.tensors import INLINE_BYTES, spec_of

_TICK_SECONDS = 0.5
_LINK_SECONDS = 60.0
"""After this a link with no shared memory is renewed between calls, to find new replicas."""
_IDLE_BUFFER_BYTES = 512 << 20
_RESENT = pb.Call(write=pb.WriteNumber(resent=True)).SerializeToString()
"""Appended to a serialized call, this sets that one field."""


class Connection:
    """Safe to share between threads."""

    def __init__(self, endpoint: Endpoint, timeout: float, shared_memory: bool) -> None:
        self.endpoint, self.timeout = endpoint, timeout
        self.released: deque[bytes] = deque()
        self._may_share = self._will_share = shared_memory
        self._pid = os.getpid()
        self._pool = buffers.BufferPool(_IDLE_BUFFER_BYTES)
        self._ids, self._writer = itertools.count(1), secrets.token_bytes(16)
        self._backoff = retry.Backoff(endpoint.address)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._awaited: dict[int, Call] = {}
        self._link: Link | None = None
        self._is_open = self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="bnserve-client", daemon=True)
        buffers.keep_chunks_on_the_heap()
        self._thread.start()

    @property
    def is_open(self) -> bool:
        """Whether a call would reach the server without waiting for a new link."""
        return self._is_open

    def sibling(self) -> "Connection":
        """Make a second connection to the same server, which shares nothing with this one."""
        return Connection(self.endpoint, self.timeout, shared_memory=False)

    def submit(self, call: Call, deadline: float = 0.0) -> None:
        """Send `call`. Its `notify` runs, on any thread, once it has an `outcome`.

        A caller that will only wait for that can lend its thread until a monotonic `deadline`.
        """
        self._require_same_process()
        awaited, me = self._awaited, threading.get_ident()
        with self._lock:
            if self._is_closed:
                raise FailedPrecondition("the client is closed", "CLIENT_CLOSED")
            call.id = call.message.id = id = next(self._ids)
            if call.is_write and not (write := call.message.write).writer:
                # Under the lock, so that `awaited` is in the order of the numbers.
                write.writer, write.number, write.first_sent = self._writer, id, time.time()
                write.settled = next(iter(awaited), id)
            call.body = call.message.SerializeToString()
            link, is_alone = self._link, not awaited
            awaited[id] = call
            if link and link.pumper == me:
                # A signal handler has broken into this thread's own call, which is now stuck.
                self._detach(link, Unavailable("a signal interrupted the stream"))
            if not (link and self._is_open):
                self._changed.notify()
                return
            if is_alone and not link.arena and time.monotonic() - link.created_at > _LINK_SECONDS:
                link.cancel()
            self._enqueue(link, call)
            if link.pumper:
                link.carrier.wake()
                return
            if not (is_alone and deadline):
                self._changed.notify()
                return
            link.pumper = me
        self._pump(link, lambda: id in awaited and time.monotonic() < deadline)

    def abandon(self, call: Call) -> None:
        """Nobody will take the outcome of `call`, nor therefore release the input that it kept."""
        with self._lock:
            self._awaited.pop(call.id, None)
        outcome = getattr(call, "outcome", None)
        if isinstance(outcome, Answer) and (kept := outcome.reply.forward.kept):
            self.released.append(kept)

    def time_out(self, call: Call) -> Error:
        """Give up on `call`, and return the error to raise."""
        self.abandon(call)
        address, waited = self.endpoint.address, f"{self.timeout + call.patience:g} s"
        with self._lock:
            was_open = self._is_open
            if self._link and not self._awaited:
                self._link.cancel()  # It may be dead without knowing it.
        if was_open:
            return DeadlineExceeded(f"the server at {address} took over {waited}")
        return Unavailable(f"no bnserve server at {address} for {waited}: {self._backoff.trouble}")

    def allocate(self, nbytes: int) -> Array:
        """Bytes in shared memory if there is any, where the server can read them with no copy."""
        self._require_same_process()
        link = self._link
        arena = link.arena if link else None
        shared = arena.allocate(nbytes) if arena else None
        return self._pool.take(nbytes) if shared is None else shared

    def snapshot(self, array: Array) -> Array:
        """A copy that stays as it is, whatever the caller does to `array`."""
        spec = spec_of(array)
        small = spec.nbytes <= INLINE_BYTES
        copy = spec.view(bytearray(spec.nbytes) if small else self.allocate(spec.nbytes))
        np.copyto(copy, array)
        return copy

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._is_closed = True
            self._fail_all(FailedPrecondition("the client was closed", "CLIENT_CLOSED"))
            if self._link:
                self._link.cancel()
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=2)
        self._pool.trim(0)

    def _require_same_process(self) -> None:
        if os.getpid() != self._pid:
            raise FailedPrecondition(
                "this client was inherited through fork: connect again in the child process",
                "FORKED",
            )

    def _run(self) -> None:
        """The connection's thread: it makes links, and pumps them when no caller does."""
        tick = min(_TICK_SECONDS, max(self.timeout / 10, 0.01))
        while self._link or not self._is_closed:
            try:
                if link := self._take_turn(tick):
                    self._serve(link)
            except Exception as fault:
                with self._lock:
                    self._fail_all(Error(f"the client's connection failed: {fault!r}"))
            self._pool.trim()

    def _take_turn(self, tick: float) -> Link | None:
        def is_needed() -> bool:
            return bool(self._awaited or self._is_closed) and not (self._link and self._link.pumper)

        with self._lock:
            needed = self._changed.wait_for(is_needed, tick)
            if needed and not self._link:
                self._connect()
            link = self._link
            if link and link.pumper:
                link.carrier.wake()  # For that caller to look at its deadline.
            elif link and (needed or link.has_chores):
                link.pumper = threading.get_ident()
                return link
            return None

    def _connect(self) -> None:
        if self._changed.wait_for(lambda: self._is_closed, self._backoff.pause):
            return
        try:
            stream = GrpcStream(self.endpoint)
            self._link = Link(stream, self._will_share, self._awaited, self.released, self._pool)
        except Error as error:
            self._fail_all(error)

    def _serve(self, link: Link) -> None:
        if link.retention is not None:
            self._pump(link, lambda: self._awaited or self._is_closed or not link.carrier.can_post)
            return
        self._pump(link, lambda: link.retention is None)
        with self._lock:
            if link is self._link:
                self._is_open = True
                for call in list(self._awaited.values()):
                    self._enqueue(link, call)

    def _pump(self, link: Link, busy: Callable[[], object]) -> None:
        ending: Error | None = Unavailable("the caller was interrupted")
        try:
            link.pump(busy, self._settle)
            ending = None
        except Error as error:
            ending = error.copy()
        finally:
            with self._lock:
                if ending:
                    self._detach(link, ending)
                link.pumper, is_over = None, link is not self._link
                if self._awaited or self._is_closed:
                    self._changed.notify()
            if is_over:
                link.dispose()

    def _detach(self, link: Link, error: Error) -> None:
        if link is not self._link:
            return
        link.cancel()
        had_opened, self._link, self._is_open = self._is_open, None, False
        self._will_share = self._may_share and error.reason != SHARED_MEMORY_FULL
        self._backoff.note(error, link.has_answered)
        if not retry.is_passing(error, had_opened):
            self._fail_all(error)

    def _enqueue(self, link: Link, call: Call) -> None:
        if call.is_write:
            if not link.numbers_writes:
                message = "the server is older than this client, and might count a retry twice"
                self._settle(call.id, FailedPrecondition(f"{message}: upgrade it", "OLD_SERVER"))
                return
            if call.first_sent:
                call.body += _RESENT
            call.first_sent = call.message.write.first_sent
        link.outbox.append(call.id)

    def _settle(self, id: int, outcome: Answer | Error) -> None:
        with self._lock:
            call = self._awaited.pop(id, None)
        if call:
            call.outcome = outcome
            call.notify()

    def _fail_all(self, error: Error) -> None:
        for id in list(self._awaited):
            self._settle(id, error.copy())
