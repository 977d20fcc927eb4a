"""The call context: how a handler reserves memory and moves tensors, on any transport."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from time import perf_counter
from typing import TypeVar

from bnserve_kernels.arrays import Array
from bnserve_protos import v1 as pb
from bnserve_protos.wire.tensors import INLINE, Reader, Spec, Writer
from bnserve_server.budget import Budget
from bnserve_server.callers import Caller
from bnserve_server.kept_inputs import input_gone
from bnserve_server.observability import records
from bnserve_server.observability.metrics import Metrics

T = TypeVar("T")
Later = Callable[[], Awaitable[None]] | None
"""The part of a handler that waits for its commit, if any. It runs after the write is queued."""

_TURN_SECONDS = 0.002


class CallContext(Reader):
    """The context of a call whose tensors are all inline. `StreamCall` extends it."""

    __slots__ = (
        "_budget",
        "_metrics",
        "_reserved",
        "_timeout",
        "caller",
        "kept_handles",
        "writer",
    )

    def __init__(self, budget: Budget, metrics: Metrics, caller: Caller, timeout: float) -> None:
        self.attachments = ()
        self.writer: Writer = INLINE
        self.caller = caller
        self.kept_handles: set[bytes] | None = None
        """The handles of the inputs that the call's stream keeps. None in a unary call."""
        self._budget, self._metrics, self._timeout = budget, metrics, timeout
        self._reserved = 0

    @property
    def number(self) -> pb.WriteNumber | None:
        """The number that the client gave this write, if it gave one."""
        return None

    @property
    def method(self) -> str:
        """The method that a client's `number` was given to."""
        return ""

    @property
    def is_waiting_for_ranks(self) -> bool:
        return self._budget.holds(self)

    async def reserve(self, nbytes: int) -> None:
        if not self._budget.try_reserve(nbytes):
            with records.phase(records.QUEUE):
                await self._budget.reserve(nbytes, self._timeout, self._window())
        self._reserved += nbytes

    def release(self, nbytes: int | None = None) -> None:
        """Give back part of the reservation, or all of it."""
        if nbytes is None:
            self.attachments = ()
        nbytes = self._reserved if nbytes is None else min(nbytes, self._reserved)
        self._reserved -= nbytes
        self._budget.release(nbytes)

    async def admit(
        self, scratch: int = 0, output: Spec | None = None, overwritable: pb.Tensor | None = None
    ) -> None:
        """Reserve memory for the inputs, `scratch` bytes and the output, before any is allocated.

        `overwritable` is an input of the output's shape and dtype, whose memory the output may use.
        """
        # The array, its copy in the message, and the serialized message.
        await self.reserve(scratch + (3 * output.nbytes if output else 0))

    async def admit_reply(self, nbytes: int) -> None:
        """Reserve what it takes to send `nbytes` that are already in memory."""
        await self.reserve(3 * nbytes)

    async def receive(self) -> None:
        """Receive the call's input tensors."""

    def attach(self, raw: Array) -> None:
        """Make `raw` the only attachment, for a handler that translates another protocol."""
        self.attachments = [raw]

    def is_shared(self, message: pb.Tensor) -> bool:
        """Say whether the tensor lies in memory that the client can change."""
        return False

    def writes_over(self, message: pb.Tensor) -> bool:
        """Say whether the client has asked for the output in a place that overlaps this input."""
        return False

    def output(self, spec: Spec) -> Array | None:
        """Return the array to write y or dx into, or None if the kernel may allocate it."""
        return None

    def _window(self) -> int:
        """Return how much more of the client's data may be queued while the call waits."""
        return 0

    async def paced(self, items: Iterable[T]) -> AsyncIterator[T]:
        """Yield `items`, and now and then let other calls have the event loop."""
        turn_ends = perf_counter() + _TURN_SECONDS
        for item in items:
            yield item
            if perf_counter() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = perf_counter() + _TURN_SECONDS

    async def committed(self, write: asyncio.Future[T]) -> T:
        """Wait for a queued write, and time that as the commit phase."""
        with records.phase(records.COMMIT):
            return await write

    @contextlib.contextmanager
    def waiting_for_ranks(self) -> Iterator[None]:
        """Make the call's memory evictable while it waits, so that the other ranks can get in.

        An evicted call ends by asking for its input again. The retry finds its round finished.
        """
        nbytes, evicted = self._reserved, False

        def evict() -> None:
            nonlocal evicted
            self._metrics.evictions["waiting_rank",] += 1
            self.attachments, evicted = (), True

        self.release(nbytes)
        self._budget.hold(self, nbytes, evict)
        try:
            with records.phase(records.SYNC):
                yield
        except BaseException:
            self._budget.drop(self)
            raise
        self._reserved = self._budget.pin(self)
        if evicted:
            raise input_gone(self._metrics)
