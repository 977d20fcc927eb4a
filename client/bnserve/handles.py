"""The state of clients, sessions and models, shared by the blocking and async classes."""

import os
import weakref
from typing import TYPE_CHECKING, TypedDict

from bnserve.queue import WriteQueue
from bnserve.transport.connection import Connection
from bnserve.transport.endpoint import TLS, Endpoint
from bnserve_kernels import checks
from bnserve_kernels.errors import invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record

if TYPE_CHECKING:
    from bnserve.results import Inference


class ConnectOptions(TypedDict, total=False):
    token: str | os.PathLike[str] | None
    """A token, or the Path of a file that holds one."""
    tls: TLS | bool | None
    timeout: float
    """Seconds for each call, reconnecting included. The default is 60."""
    shared_memory: bool
    """Whether to use it with a server on this host. The default is True."""
    direct: bool
    """Whether to try the direct channel, which shared memory needs. The default is True."""
    insecure: bool
    """Allow a token to leave this host without TLS."""


class Written(dict[str, int]):
    """The newest version and epoch that a client has seen of each session, by id."""

    def __init__(self) -> None:
        self.epochs: dict[str, int] = {}

    def note(self, id: str, version: int, epoch: int = 0) -> None:
        self[id] = max(version, self.get(id, 0))
        if epoch:
            self.epochs[id] = max(epoch, self.epochs.get(id, 0))

    def ref(self, session: "SessionHandle | Record", *, fresh: bool = False) -> pb.SessionRef:
        """Return a reference that no replica answers from before this client's last write.

        With `fresh`, none answers from its cache at all.
        """
        known = checks.MAX_COUNT if fresh else self.get(session.id, 0)
        return pb.SessionRef(
            model=session.model, layer=session.layer, id=session.id, min_version=known
        )


class ClientHandle:
    def __init__(
        self,
        address: str,
        *,
        token: str | os.PathLike[str] | None = None,
        tls: TLS | bool | None = None,
        timeout: float = 60.0,
        shared_memory: bool = True,
        direct: bool = True,
        insecure: bool = False,
    ) -> None:
        if not isinstance(tls, TLS | bool | None):
            raise invalid("tls", "True, or a bnserve.TLS", type(tls).__name__)
        endpoint = Endpoint(address, token, TLS() if tls is True else tls or None, insecure, direct)
        self.connection = Connection(
            endpoint, checks.number("timeout", timeout, 1e6), shared_memory
        )
        self.written = Written()
        self.queue = WriteQueue(self.connection)
        self._finalizer = weakref.finalize(self, _release, self.queue, self.connection)

    def __repr__(self) -> str:
        return f"<bnserve client of {self.connection.endpoint.address}>"

    def _close(self) -> None:
        try:
            self.queue.close()
        finally:
            self._finalizer()


class SessionHandle:
    def __init__(self, client: ClientHandle, summary: pb.Session) -> None:
        self.client, self.connection = client, client.connection
        self.model, self.layer, self.id = summary.model, summary.layer, summary.id
        self.last_inference: Inference | None = None
        self._ref = pb.SessionRef(model=self.model, layer=self.layer, id=self.id)
        self.remember(summary)

    def __repr__(self) -> str:
        return f"<bnserve session {self.model!r}/{self.layer!r}>"

    def remember(self, summary: pb.Session) -> None:
        self.settings = values.take_settings(summary.settings)
        self.client.written.note(self.id, summary.state.version, summary.epoch)

    def put_ref(self, ref: pb.SessionRef) -> None:
        ref.CopyFrom(self._ref)
        ref.min_version = self.client.written[self.id]


class ModelHandle:
    def __init__(self, client: ClientHandle, name: str) -> None:
        self.client, self.connection = client, client.connection
        self.name = text("model", name)

    def __repr__(self) -> str:
        return f"<bnserve model {self.name!r}>"


def _release(queue: WriteQueue, connection: Connection) -> None:
    queue.begin_closing()
    connection.close()


def text(name: str, value: str) -> str:
    """Check that a name is non-empty UTF-8. Empty ones have their own meanings on the wire."""
    if not isinstance(value, str) or not value or value.encode(errors="replace").decode() != value:
        raise invalid(name, "a non-empty Unicode string", ascii(value))
    return value
