"""The async client: the same calls, with `await`."""

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from typing import Self, Unpack

from bnserve.calls import arrays, backups, backward, forward, models, sessions
from bnserve.calls.forward import StreamOptions, batch_options
from bnserve.calls.requests import after_nets
from bnserve.drivers.streams import AsyncStream
from bnserve.drivers.tasks import awaitable, run
from bnserve.handles import ClientHandle, ConnectOptions, ModelHandle, SessionHandle
from bnserve.local import handle, tensors
from bnserve.local.handle import LocalHandle
from bnserve.results import Result
from bnserve_kernels.arrays import TensorLike
from bnserve_kernels.conventions import Channels, Convention, Overrides

__all__ = ["Client", "Local", "Model", "Session", "connect"]


def connect(address: str = "localhost:50051", **options: Unpack[ConnectOptions]) -> "Client":
    """Return a client of HOST:PORT or unix:PATH. It connects with its first call."""
    return Client(address, **options)


class Session(SessionHandle):
    """One layer's settings and running statistics, on the server."""

    forward = awaitable(after_nets(forward.session_forward))
    backward = awaitable(backward.backward)
    observe = awaitable(sessions.observe)
    state = awaitable(sessions.state)
    set = awaitable(sessions.set_state)
    configure = awaitable(sessions.configure)
    freeze = awaitable(sessions.freeze)
    unfreeze = awaitable(sessions.unfreeze)
    reset = awaitable(sessions.reset)
    delete = awaitable(sessions.delete)

    def stream(
        self,
        batches: Iterable[TensorLike] | AsyncIterable[TensorLike],
        **options: Unpack[StreamOptions],
    ) -> AsyncStream:
        """Run `forward` on each batch, pipelined and in order.

        It reads up to 256 batches or 32 MiB ahead. Every batch that it has taken counts, also if
        the loop ends early, and after `aclose()`, `.taken` says how many those are.
        """
        source, index = self._after_nets(batches), itertools.count()
        plans = (forward.streamed_forward(self, next(index), x, **options) async for x in source)
        return AsyncStream(self.connection, plans)

    def local(self, *, flush_every: float = 1.0, pinned: bool = False) -> "Local":
        """Return a copy of the session that computes here, for an `async with` block.

        Pooled batches are buffered, and the copy is flushed and refreshed every `flush_every`
        seconds. A `pinned` copy stays as the session is now, and changes nothing.
        """
        return Local(self, flush_every, pinned)

    async def _after_nets(
        self, batches: Iterable[TensorLike] | AsyncIterable[TensorLike]
    ) -> AsyncIterator[TensorLike]:
        await run(self.connection, self.client.queue.flush_nets(self.model))
        async for x in _asynchronous(batches):
            yield x


class Local(LocalHandle):
    """A session's copy in this process, safe to share between tasks."""

    forward = awaitable(tensors.forward)
    backward = awaitable(tensors.backward)
    observe = awaitable(tensors.observe)
    state = awaitable(handle.state)
    flush = awaitable(handle.flush)
    set = awaitable(handle.flushed(sessions.set_state))
    configure = awaitable(handle.flushed(sessions.configure))
    freeze = awaitable(handle.flushed(sessions.freeze))
    unfreeze = awaitable(handle.flushed(sessions.unfreeze))
    reset = awaitable(handle.flushed(sessions.reset))
    delete = awaitable(handle.delete)

    async def stream(
        self,
        batches: Iterable[TensorLike] | AsyncIterable[TensorLike],
        **options: Unpack[StreamOptions],
    ) -> AsyncIterator[Result]:
        """Run `forward` on each batch in turn."""
        index = itertools.count()
        async for x in _asynchronous(batches):
            yield await self.forward(x, **batch_options(next(index), options))

    async def __aenter__(self) -> Self:
        await run(self.connection, self.opening())
        return self

    async def __aexit__(self, *_: object) -> None:
        await run(self.connection, self.closing())


class Model(ModelHandle):
    """A handle on all the layers of one model."""

    load = awaitable(models.load)
    save = awaitable(models.save)
    states = awaitable(models.states)
    layers = awaitable(models.layers)
    snapshot = awaitable(models.snapshot)
    snapshots = awaitable(models.snapshots)
    restore = awaitable(models.restore)
    copy = awaitable(models.copy)
    merge = awaitable(models.merge)
    diff = awaitable(models.diff)
    history = awaitable(models.history)
    undo = awaitable(models.undo)
    reset = awaitable(models.reset)
    freeze = awaitable(models.freeze)
    unfreeze = awaitable(models.unfreeze)
    delete = awaitable(models.delete)


class Client(ClientHandle):
    """A connection to a server, safe to share between tasks."""

    forward = awaitable(forward.forward)
    gradients = awaitable(backward.gradients)
    backward = awaitable(backward.backward)
    moments_backward = awaitable(arrays.moments_backward)
    moments = awaitable(arrays.moments)
    empty = awaitable(arrays.empty)
    sessions = awaitable(models.all_sessions)
    models = awaitable(models.all_models)
    backup = awaitable(backups.backup)
    recover = awaitable(backups.recover)

    async def session(
        self,
        model: str,
        layer: str = "default",
        *,
        channels: Channels | None = None,
        convention: Convention | None = None,
        **overrides: Unpack[Overrides],
    ) -> Session:
        """Open a session, creating it if `channels` is given. Contradicting one is a Conflict."""
        plan = sessions.open_session(self, model, layer, channels, convention, overrides)
        return Session(self, await run(self.connection, plan))

    def model(self, name: str) -> Model:
        return Model(self, name)

    async def close(self) -> None:
        """Flush every local copy and disconnect. Raises if buffered batches could not be stored."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _asynchronous(
    batches: Iterable[TensorLike] | AsyncIterable[TensorLike],
) -> AsyncIterator[TensorLike]:
    if isinstance(batches, AsyncIterable):
        async for x in batches:
            yield x
    elif isinstance(batches, Sequence):
        for x in batches:
            yield x
    else:
        # A plain iterator may block, and would stop the loop with it.
        iterator, end = iter(batches), object()
        while (x := await asyncio.to_thread(next, iterator, end)) is not end:
            yield x
