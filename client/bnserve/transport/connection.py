"""A client's one connection, which outlasts the server's restarts.

Every unanswered call is sent again on the next link, in its first order and with its first write
number, so no write is lost or doubled. A caller that has the link to itself moves its own frames,
which spares two changes of thread. At other times the connection's thread does.
"""

import itertools
import math
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable

from bnserve.transport import ordering, placement, retry
from bnserve.transport.call import Answer, Call
from bnserve.transport.channels import DirectChannel, GrpcChannel
from bnserve.transport.dialer import Dialer
from bnserve.transport.endpoint import Endpoint
from bnserve.transport.link import Calls, Link
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import DeadlineExceeded, Error, FailedPrecondition, Unavailable
from bnserve_protos import v1 as pb
from bnserve_protos.wire import buffers
from bnserve_protos.wire.errors import SHARED_MEMORY_FULL
from bnserve_protos.wire.tensors import INLINE_BYTES, spec_of

_TICK_SECONDS = 0.5
_LINK_SECONDS = 60.0
"""After this a link to one of several replicas is renewed between calls, to find new ones."""
_IDLE_BUFFER_BYTES = 512 << 20
_INTERRUPTED = Unavailable("the caller was interrupted")
_RESENT = pb.Call(write=pb.WriteNumber(resent=True)).SerializeToString()
"""Appended to a serialized call, this sets that one field."""


class Connection:
    """Sends calls and resends them until answered. Threads of one process may share it."""

    def __init__(
        self, endpoint: Endpoint, timeout: float, shared_memory: bool, dialer: Dialer | None = None
    ) -> None:
        self.endpoint, self.timeout = endpoint, timeout
        self.released: deque[bytes] = deque()
        self._may_share = self._will_share = shared_memory
        self._dialer = dialer or Dialer(endpoint)
        self._pid: int | None = None
        self._pool = buffers.BufferPool(_IDLE_BUFFER_BYTES)
        self._ids, self._writer = itertools.count(1), b""
        self._backoff = retry.Backoff(endpoint)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._awaited: dict[int, Call] = {}
        self._bulky: set[int] = set()
        self._bypass: Connection | None = None
        """Carries the calls that pass a bulky one."""
        self._link: Link | None = None
        self._retired: list[Link] = []
        self._is_open = self._is_closed = False
        self._thread: threading.Thread | None = None

    @property
    def is_open(self) -> bool:
        """Whether a call would reach the server without waiting for a new link."""
        return self._is_open

    def sibling(self) -> "Connection":
        """Make a second connection to the same server, whose calls wait for none of this one's."""
        return Connection(self.endpoint, self.timeout, False, self._dialer)

    def submit(self, call: Call, deadline: float = 0.0) -> None:
        """Send `call`. Its `notify` runs, on any thread, once it has an `outcome`.

        A caller that will only wait for that can lend its thread until a monotonic `deadline`.
        """
        if (self._bulky or self._bypass) and (bypass := self._bypass_for(call)):
            bypass.submit(call, deadline)
            return
        try:
            if link := self._queue(call, will_pump=bool(deadline)):
                awaited, id = self._awaited, call.id
                self._pump(link, lambda: id in awaited, deadline)
        except KeyboardInterrupt:
            # It may have come just before or after the pumping, and left the link taken.
            with self._lock:
                if (link := self._link) and link.io_thread == threading.get_ident():
                    link.io_thread = None
                    self._detach(link, None)
            raise

    def submit_polled(self, call: Call) -> DirectChannel | None:
        """Send `call` without blocking, for an event loop.

        If this returns a channel, call `poll` whenever that is readable. Otherwise the connection's
        thread brings the outcome.
        """
        link = self._link
        is_alone = not (self._awaited or (self._bypass and self._bypass._awaited))
        if not (link and is_alone and ordering.is_small(call)):
            self.submit(call)
        elif link := self._queue(call, will_pump=isinstance(link.channel, DirectChannel)):
            direct = link.channel if isinstance(link.channel, DirectChannel) else None
            self._pump(link, bool, 0.0, is_polled=direct is not None)
            return direct
        return None

    def poll(self, channel: DirectChannel, id: int) -> bool:
        """Read what `channel` has for the call `id`. Returns False if that is another's task."""
        awaited = self._awaited
        with self._lock:
            link = self._link
            if not (link and link.channel is channel) or link.io_thread or awaited.keys() != {id}:
                self._changed.notify()
                return False
            link.io_thread = threading.get_ident()
        self._pump(link, lambda: id in awaited, 0.0, is_polled=True)
        return True

    def awaits(self, call: Call) -> bool:
        return self._awaited.get(call.id) is call

    def abandon(self, call: Call) -> None:
        """Stop waiting for `call`, and release any input that the server kept for it."""
        if self._pid != os.getpid():
            return
        if self._bypass and self._bypass.awaits(call):
            self._bypass.abandon(call)
        with self._lock:
            if self.awaits(call):
                del self._awaited[call.id]
                self._bulky.discard(call.id)
                if self._link and self._link.sending is call:
                    self._detach(self._link, None)  # Its arrays may change, and must not be sent.
        outcome = getattr(call, "outcome", None)
        if isinstance(outcome, Answer) and (kept := outcome.reply.forward.kept):
            self.released.append(kept)

    def time_out(self, call: Call) -> Error:
        """Give up on `call`, and return the error to raise."""
        if self._bypass and self._bypass.awaits(call):
            return self._bypass.time_out(call)
        address, waited = self.endpoint.address, f"{self.timeout + call.extra_seconds:g} s"
        with self._lock:
            was_open = self._is_open
            self.abandon(call)
            if self._link and not self._awaited:
                self._detach(self._link, None)  # It may be dead without knowing it.
        if was_open:
            return DeadlineExceeded(f"the server at {address} took over {waited}")
        cause = self._backoff.last_error
        return Unavailable(f"no bnserve server at {address} for {waited}: {cause}")

    def allocate(self, nbytes: int) -> Array:
        """Return bytes, in shared memory if possible, so that the server needs no copy."""
        self._require_same_process()
        link = self._link
        arena = link.arena if link else None
        shared = arena.allocate(nbytes) if arena else None
        return self._pool.take(nbytes) if shared is None else shared

    def private_copy(self, array: Array) -> Array:
        """Copy `array`, so that the caller may change it."""
        spec = spec_of(array)
        small = spec.nbytes <= INLINE_BYTES
        copy = spec.view(bytearray(spec.nbytes) if small else self.allocate(spec.nbytes))
        placement.copy(copy, array)
        return copy

    def close(self) -> None:
        if self._pid not in (None, os.getpid()):
            return
        with self._lock:
            self._is_closed = True
            self._fail_all(FailedPrecondition("the client was closed", "CLIENT_CLOSED"))
            if self._link:
                self._detach(self._link, None)
            self._changed.notify()
        if self._bypass:
            self._bypass.close()
        if self._thread and threading.current_thread() is not self._thread:
            self._thread.join(timeout=2)
        self._pool.trim(0)

    def _require_same_process(self) -> None:
        if self._pid != os.getpid() and self._pid is not None:
            raise FailedPrecondition(
                "this client was inherited through fork: connect again in the child process",
                "FORKED",
            )

    def _bypass_for(self, call: Call) -> "Connection | None":
        """Return the second connection, if `call` is to pass a bulky one or follow one that has."""
        self._require_same_process()
        with self._lock:
            passed = list(self._bypass._awaited.values()) if self._bypass else []
            if not (self._bulky or passed) or self._is_closed:
                return None
            if not ordering.should_pass(call, self._awaited.values(), passed):
                return None
            self._bypass = self._bypass or self.sibling()
            return self._bypass

    def _queue(self, call: Call, will_pump: bool) -> Link | None:
        """Number `call` and queue it. Returns the link if this thread is now to pump it."""
        self._require_same_process()
        awaited, me = self._awaited, threading.get_ident()
        with self._lock:
            if self._is_closed:
                raise FailedPrecondition("the client is closed", "CLIENT_CLOSED")
            if self._thread is None:
                self._start()
            call.id = call.message.id = id = next(self._ids)
            if call.is_write and not (write := call.message.write).writer:
                # Under the lock, so that `awaited` is in the order of the numbers.
                write.writer, write.number, write.first_sent = self._writer, id, time.time()
                write.settled = next(iter(awaited), id)
            call.body = call.message.SerializeToString()
            link, is_alone = self._link, not awaited
            awaited[id] = call
            if (call.inputs or call.inlined > INLINE_BYTES) and ordering.is_bulky(call):
                self._bulky.add(id)
            if link and (link.io_thread == me or (is_alone and self._is_due_a_renewal(link))):
                # In the first case a signal handler has broken into this thread's own call.
                self._detach(link, None)
            if link and self._is_open:
                self._enqueue(link, call)
                if link.io_thread:
                    link.channel.wake()
                    return None
                if is_alone and will_pump:
                    link.io_thread = me
                    return link
            self._changed.notify()
            return None

    def _start(self) -> None:
        self._pid, self._writer = os.getpid(), secrets.token_bytes(16)
        buffers.keep_chunks_on_the_heap()
        thread = threading.Thread(target=self._run, name="bnserve-client", daemon=True)
        thread.start()
        self._thread = thread

    def _is_due_a_renewal(self, link: Link) -> bool:
        return (
            time.monotonic() - link.created_at > _LINK_SECONDS
            and bool(link.open_reply and link.open_reply.replicated)
            and not (link.arena or link.keeps_inputs)
        )

    def _run(self) -> None:
        """Open and close links, and pump them if no caller does. This is the client's thread."""
        while self._retired or not self._is_closed:
            try:
                if link := self._claim_link():
                    self._serve(link)
            except Exception as fault:
                with self._lock:
                    self._fail_all(Error(f"the client's connection failed: {fault!r}"))
            for link in self._closable():
                link.close()
                self._retired.remove(link)
            self._pool.trim()
            if self._bypass and not self._bulky:
                self._bypass._retire_old_link()

    def _retire_old_link(self) -> None:
        with self._lock:
            link = self._link
            if link and not self._awaited and time.monotonic() - link.created_at > _LINK_SECONDS:
                self._detach(link, None)

    def _closable(self) -> list[Link]:
        return [link for link in self._retired.copy() if not link.io_thread]

    def _claim_link(self) -> Link | None:
        def is_needed() -> bool:
            if link := self._link:
                return bool(self._awaited or link.channel.is_writing) and not link.io_thread
            return bool(self._awaited) or (self._is_closed and not self._retired)

        with self._lock:
            self._changed.wait_for(lambda: is_needed() or self._closable(), _TICK_SECONDS)
            if self._closable():
                return None
            if self._awaited and not self._link:
                self._connect()
            link = self._link
            if link and not link.io_thread and (is_needed() or link.has_releases):
                link.io_thread = threading.get_ident()
                return link
            return None

    def _connect(self) -> None:
        if self._changed.wait_for(lambda: self._is_closed, self._backoff.pause):
            return
        try:
            calls = Calls(self._awaited, self.released, self._complete, self._pool)
            stream, beats = GrpcChannel(self.endpoint), self._backoff.heartbeats
            self._link = Link(stream, self._dialer, calls, self._will_share, beats)
        except Error as error:
            self._fail_all(error)

    def _serve(self, link: Link) -> None:
        if link.open_reply is not None:
            self._pump(link, lambda: self._awaited or link.channel.is_writing, math.inf)
            return
        self._pump(link, lambda: link.open_reply is None, math.inf)
        with self._lock:
            if link is self._link:
                self._is_open = True
                for call in list(self._awaited.values()):
                    self._enqueue(link, call)

    def _pump(
        self, link: Link, busy: Callable[[], object], deadline: float, is_polled: bool = False
    ) -> None:
        ending: Error | None = _INTERRUPTED
        try:
            link.pump(busy, deadline)
            ending = None
        except Error as error:
            ending = error.copy()
        finally:
            with self._lock:
                link.io_thread = None
                if ending:
                    self._detach(link, ending)
                has_work = len(self._awaited) > is_polled or link.outbox or link.sending
                if has_work or link is not self._link or link.channel.is_writing:
                    self._changed.notify()

    def _detach(self, link: Link, error: Error | None) -> None:
        """Retire a link that has ended with `error`, or that this client has no more use for."""
        if link is not self._link:
            return
        had_opened, self._link, self._is_open = self._is_open, None, False
        self._retired.append(link)
        link.cancel()
        self._changed.notify()
        if error is None:
            return
        self._will_share = self._may_share and error.reason != SHARED_MEMORY_FULL
        if had_opened and not link.has_answered:
            self._dialer.forget()
        self._backoff.note(error, link.has_answered)
        if not retry.should_reconnect(error, had_opened, link.is_refused):
            self._fail_all(error)
        elif had_opened and self._awaited:
            largest = max(self._awaited.values(), key=lambda call: call.nbytes)
            if refusal := self._backoff.body_limit_error(largest, error):
                self._complete(largest.id, refusal)

    def _enqueue(self, link: Link, call: Call) -> None:
        if call.is_write:
            if not (link.open_reply and link.open_reply.numbers_writes):
                message = "the server is older than this client, and might count a retry twice"
                self._complete(call.id, FailedPrecondition(f"{message}: upgrade it", "OLD_SERVER"))
                return
            if call.first_sent:
                call.body += _RESENT
            call.first_sent = call.message.write.first_sent
        link.outbox.append(call.id)

    def _complete(self, id: int, outcome: Answer | Error) -> None:
        with self._lock:
            call = self._awaited.pop(id, None)
            self._bulky.discard(id)
        if call:
            call.outcome = outcome
            call.notify()

    def _fail_all(self, error: Error) -> None:
        for id in list(self._awaited):
            self._complete(id, error.copy())
