"""Taking up a server's offer of a direct channel."""

import contextlib
import hmac
import logging
import socket
import time
from collections.abc import Iterator, Sequence
from typing import Any

from bnserve.transport.endpoint import Endpoint
from bnserve_protos import v1 as pb
from bnserve_protos.wire import channel
from bnserve_protos.wire.shared_memory import Attached
from bnserve_protos.wire.sockets import UNIX_PREFIX

_logger = logging.getLogger("bnserve")

_TCP_SECONDS = 0.4
_UNIX_SECONDS = 5.0
"""Longer, as a Unix socket that is out of reach fails at once, and the server may be busy."""
_REDIAL_SECONDS = 600.0
"""How long a server's direct channel is not tried again once it has proved out of reach."""

Dialled = tuple[socket.socket, Attached | None]


class Dialer:
    """Dials direct channels for all the connections of one client."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._hosts = channel.hosts_of(endpoint.address)
        self._failed_at: float | None = None

    def request(self) -> pb.DirectRequest | None:
        """Return how to ask for a direct channel, or None if none should be tried."""
        failed_at = self._failed_at
        if not self._endpoint.direct or (
            failed_at and time.monotonic() - failed_at < _REDIAL_SECONDS
        ):
            return None
        ports = [port for _, port in self._hosts]
        return pb.DirectRequest(ports=ports, tls=self._endpoint.tls is not None)

    def dial(self, offers: Sequence[pb.DirectOffer]) -> Dialled | None:
        """Return the first socket that reaches the server, and the shared memory that it passed."""
        cause: object = "the offer is not for this address"
        for offer in offers:
            deadline = time.monotonic() + (_UNIX_SECONDS if offer.unix else _TCP_SECONDS)
            for family, place, host in self._addresses(offer):
                try:
                    return self._redeem(offer, family, place, host, deadline)
                except OSError as error:
                    cause = error
        if offers:
            self._failed_at = time.monotonic()
            _logger.info("staying on gRPC, as the direct channel is out of reach: %s", cause)
        return None

    def forget(self) -> None:
        """Try again with the next link, since the last failure may have been the server's end."""
        self._failed_at = None

    def _addresses(self, offer: pb.DirectOffer) -> Iterator[tuple[int, Any, str]]:
        """Yield (family, socket address, host). An offer can name no other host."""
        if offer.unix.startswith(UNIX_PREFIX) and channel.is_local(self._endpoint.address):
            yield socket.AF_UNIX, f"\0{offer.unix}", ""
        for host in dict.fromkeys(host for host, _ in self._hosts) if offer.port else ():
            with contextlib.suppress(OSError, UnicodeError):
                for family, *_, place in socket.getaddrinfo(
                    host, offer.port, 0, socket.SOCK_STREAM
                ):
                    yield family, place, host

    def _redeem(
        self, offer: pb.DirectOffer, family: int, place: Any, host: str, deadline: float
    ) -> Dialled:
        with contextlib.ExitStack() as on_failure:
            sock = on_failure.enter_context(socket.socket(family))
            _with_deadline(sock, deadline).connect(place)
            if host:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if host and self._endpoint.tls:
                context = self._endpoint.tls.ssl_context()
                if self._endpoint.tls.ca is None:
                    context.load_default_certs()
                sock = context.wrap_socket(_with_deadline(sock, deadline), server_hostname=host)
                on_failure.enter_context(sock)
            _with_deadline(sock, deadline).sendall(offer.ticket)
            if host:
                proof, memory = sock.recv(len(offer.proof)), None
            else:
                proof, memory = _receive_with_memory(sock, len(offer.proof))
            if not (proof and hmac.compare_digest(proof, offer.proof)):
                raise OSError("what answers there is not the server that made the offer")
            on_failure.pop_all()
        return sock, memory


def _with_deadline(sock: socket.socket, deadline: float) -> socket.socket:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    sock.settimeout(seconds)
    return sock


def _receive_with_memory(sock: socket.socket, nbytes: int) -> tuple[bytes, Attached | None]:
    data, descriptors, *_ = socket.recv_fds(sock, nbytes, 1)
    for fd in descriptors:
        with contextlib.suppress(OSError):  # The socket alone will do.
            return data, Attached(fd)
    return data, None
