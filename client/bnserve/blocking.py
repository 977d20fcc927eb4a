"""The blocking client. Each method runs a plan from `calls/` or `local/`, and waits for it."""

from collections.abc import Iterable, Iterator
from typing import Self, Unpack

from bnserve.calls import arrays, backups, backward, forward, models, sessions
from bnserve.calls.forward import StreamOptions, batch_options
from bnserve.calls.requests import after_nets
from bnserve.drivers.streams import Stream
from bnserve.drivers.threads import blocking, run
from bnserve.handles import ClientHandle, ConnectOptions, ModelHandle, SessionHandle
from bnserve.local import handle, tensors
from bnserve.local.handle import LocalHandle
from bnserve.results import Result
from bnserve_kernels.arrays import TensorLike
from bnserve_kernels.conventions import Channels, Convention, Overrides


def connect(address: str = "localhost:50051", **options: Unpack[ConnectOptions]) -> "Client":
    """Return a client of HOST:PORT or unix:PATH. It connects with its first call."""
    return Client(address, **options)


class Session(SessionHandle):
    """One layer's settings and running statistics, on the server."""

    forward = blocking(after_nets(forward.session_forward))
    backward = blocking(backward.backward)
    observe = blocking(sessions.observe)
    state = blocking(sessions.state)
    set = blocking(sessions.set_state)
    configure = blocking(sessions.configure)
    freeze = blocking(sessions.freeze)
    unfreeze = blocking(sessions.unfreeze)
    reset = blocking(sessions.reset)
    delete = blocking(sessions.delete)

    def stream(self, batches: Iterable[TensorLike], **options: Unpack[StreamOptions]) -> Stream:
        """Run `forward` on each batch, pipelined and in order.

        It reads up to 256 batches or 32 MiB ahead. Every batch that it has taken counts, also if
        the loop ends early, and `.taken` says how many those are.
        """
        run(self.connection, self.client.queue.flush_nets(self.model))
        plans = (forward.streamed_forward(self, i, x, **options) for i, x in enumerate(batches))
        return Stream(self.connection, plans)

    def local(self, *, flush_every: float = 1.0, pinned: bool = False) -> "Local":
        """Return a copy of the session that computes here, for a `with` block.

        Pooled batches are buffered, and the copy is flushed and refreshed every `flush_every`
        seconds. A `pinned` copy stays as the session is now, and changes nothing.
        """
        return Local(self, flush_every, pinned)


class Local(LocalHandle):
    """A session's copy in this process, safe to share between threads."""

    forward = tensors.with_fast_path(blocking(tensors.forward))
    backward = blocking(tensors.backward)
    observe = blocking(tensors.observe)
    state = blocking(handle.state)
    flush = blocking(handle.flush)
    set = blocking(handle.flushed(sessions.set_state))
    configure = blocking(handle.flushed(sessions.configure))
    freeze = blocking(handle.flushed(sessions.freeze))
    unfreeze = blocking(handle.flushed(sessions.unfreeze))
    reset = blocking(handle.flushed(sessions.reset))
    delete = blocking(handle.delete)

    def stream(
        self, batches: Iterable[TensorLike], **options: Unpack[StreamOptions]
    ) -> Iterator[Result]:
        """Run `forward` on each batch in turn."""
        for index, x in enumerate(batches):
            yield self.forward(x, **batch_options(index, options))

    def __enter__(self) -> Self:
        run(self.connection, self.opening())
        return self

    def __exit__(self, *_: object) -> None:
        run(self.connection, self.closing())


class Model(ModelHandle):
    """A handle on all the layers of one model."""

    load = blocking(models.load)
    save = blocking(models.save)
    states = blocking(models.states)
    layers = blocking(models.layers)
    snapshot = blocking(models.snapshot)
    snapshots = blocking(models.snapshots)
    restore = blocking(models.restore)
    copy = blocking(models.copy)
    merge = blocking(models.merge)
    diff = blocking(models.diff)
    history = blocking(models.history)
    undo = blocking(models.undo)
    reset = blocking(models.reset)
    freeze = blocking(models.freeze)
    unfreeze = blocking(models.unfreeze)
    delete = blocking(models.delete)


class Client(ClientHandle):
    """A connection to a server, safe to share between threads."""

    forward = blocking(forward.forward)
    gradients = blocking(backward.gradients)
    backward = blocking(backward.backward)
    moments_backward = blocking(arrays.moments_backward)
    moments = blocking(arrays.moments)
    empty = blocking(arrays.empty)
    sessions = blocking(models.all_sessions)
    models = blocking(models.all_models)
    backup = blocking(backups.backup)
    recover = blocking(backups.recover)

    def session(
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
        return Session(self, run(self.connection, plan))

    def model(self, name: str) -> Model:
        return Model(self, name)

    def close(self) -> None:
        """Flush every local copy and disconnect. Raises if buffered batches could not be stored."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
