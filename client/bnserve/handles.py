"""What the blocking and async clients, sessions and models are, apart from how they wait."""

import itertools
import os
import secrets
import weakref
from typing import TYPE_CHECKING, TypedDict

from bnserve.transport.call import Call
from bnserve.transport.connection import Connection
from bnserve.transport.endpoint import TLS, Endpoint
from bnserve_kernels import checks
from bnserve_kernels.conventions import Settings
from bnserve_kernels.errors import invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values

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
    insecure: bool
    """Allow a token to leave this host without TLS."""


class ClientHandle:
    def __init__(
        self,
        address: str,
        *,
        token: str | os.PathLike[str] | None = None,
        tls: TLS | bool | None = None,
        timeout: float = 60.0,
        shared_memory: bool = True,
        insecure: bool = False,
    ) -> None:
        if not isinstance(tls, TLS | bool | None):
            raise invalid("tls", "True, or a bnserve.TLS", type(tls).__name__)
        endpoint = Endpoint(address, token, TLS() if tls is True else tls or None, insecure)
        self.connection = Connection(
            endpoint, checks.number("timeout", timeout, 1e6), shared_memory
        )
        self.written: dict[str, int] = {}
        """The last version that this client wrote, by session id."""
        self._close = weakref.finalize(self, self.connection.close)
        # Ids that sort in the order of use keep the store's index compact.
        self._request_ids = map(f"{secrets.token_hex(12)}-{{:010x}}".format, itertools.count())

    def __repr__(self) -> str:
        return f"<bnserve client of {self.connection.endpoint.address}>"

    def identify(self, call: Call, request_id: str | None) -> str:
        """Mark `call` as a write, and return its request id."""
        call.is_write = True
        return next(self._request_ids) if request_id is None else text("request_id", request_id)

    def wrote(self, id: str, version: int) -> None:
        self.written[id] = max(version, self.written.get(id, 0))


class SessionHandle:
    def __init__(self, client: ClientHandle, summary: pb.Session) -> None:
        self.client, self.connection = client, client.connection
        self.model, self.layer, self.id = summary.model, summary.layer, summary.id
        self.settings: Settings = values.take_settings(summary.settings)
        """As this handle last saw them."""
        self.last_inference: Inference | None = None
        self._ref = pb.SessionRef(model=self.model, layer=self.layer, id=self.id)
        client.wrote(self.id, summary.state.version)

    def __repr__(self) -> str:
        return f"<bnserve session {self.model!r}/{self.layer!r}>"

    def refer(self, ref: pb.SessionRef) -> None:
        ref.CopyFrom(self._ref)
        ref.min_version = self.client.written[self.id]


class ModelHandle:
    def __init__(self, client: ClientHandle, name: str) -> None:
        self.client, self.connection = client, client.connection
        self.name = text("model", name)

    def __repr__(self) -> str:
        return f"<bnserve model {self.name!r}>"


def text(name: str, value: str) -> str:
    """A name as protobuf can carry it. Empty ones have meanings of their own on the wire."""
    if not isinstance(value, str) or not value or value.encode(errors="replace").decode() != value:
        raise invalid(name, "text that is not empty", ascii(value))
    return value
