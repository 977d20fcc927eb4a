"""The listeners for direct channels, which admit a socket only on the ticket of an open stream."""

import asyncio
import contextlib
import hashlib
import secrets
import socket
import ssl
import sys
from collections.abc import Callable
from typing import NamedTuple

from bnserve_protos import v1 as pb
from bnserve_protos.wire import channel
from bnserve_protos.wire.sockets import SECRET_BYTES, UNIX_PREFIX, WOULD_BLOCK
from bnserve_server import ports
from bnserve_server.config import Config
from bnserve_server.rpc.auth import Certificates
from bnserve_server.rpc.channels import ready

Attach = Callable[[socket.socket], list[int]]
"""Hands a socket to its stream, and returns the descriptors to pass to the client."""

_TICKET_SECONDS = 5.0
_MOST_HANDSHAKES = 512
_PAUSE_SECONDS = 0.1


class _Ticket(NamedTuple):
    listener: socket.socket
    proof: bytes
    attach: Attach
    expiry: asyncio.TimerHandle


class DirectListener:
    """Issues tickets to streams, and hands each socket that presents one to its stream."""

    def __init__(self, config: Config, address: str, certificates: Certificates | None) -> None:
        """Bind the listeners. `address` is where gRPC listens."""
        self._certificates = certificates
        self._grpc_ports = {port for _, port in channel.hosts_of(address)}
        self._ticket_seconds = min(_TICKET_SECONDS, config.stall_seconds)
        self._is_configured = config.direct is not None
        self._tickets: dict[bytes, _Ticket] = {}
        self._handshakes: dict[asyncio.Task[None], None] = {}
        self._acceptors: list[asyncio.Task[None]] = []
        self._tcp = self._unix = None
        self.address: str | None = None
        """Where the TCP listener is bound, if there is one."""
        if config.direct is not None and config.direct.lower() == "off":
            return
        if config.direct is not None:
            self._tcp = ports.bind(config.direct, "--direct")
        elif self._grpc_ports and channel.is_local(address):
            self._tcp = ports.bind(f"{address.rpartition(':')[0]}:0", "--direct")
        if self._tcp:
            self.address = ports.address_of(self._tcp.getsockname())
        self._unix_name = UNIX_PREFIX + secrets.token_hex(16)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # A sandbox may forbid it, and TCP or gRPC will do.
                self._unix = ports.listen(f"\0{self._unix_name}", socket.AF_UNIX)

    def start(self) -> None:
        listeners = filter(None, (self._tcp, self._unix))
        self._acceptors = [asyncio.create_task(self._accept(one)) for one in listeners]

    async def close(self) -> None:
        tasks = [*self._acceptors, *self._handshakes]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for listener in filter(None, (self._tcp, self._unix)):
            listener.close()

    def offers(self, request: pb.OpenRequest, peer: str, attach: Attach) -> list[pb.DirectOffer]:
        """Make the offers that suit a client, best first. `withdraw` them when its stream ends."""
        if request.direct.tls != bool(self._certificates):
            return []  # A proxy adds or removes TLS, and a channel around it would be weaker.
        # A client that dialled another port has a proxy before it, which may be there for a reason.
        is_unproxied = not self._grpc_ports or not self._grpc_ports.isdisjoint(request.direct.ports)
        wants_unix = request.shared_memory or not self._grpc_ports
        offers = []
        if self._unix and wants_unix and is_unproxied and channel.is_local(peer):
            offers.append(self._issue(self._unix, attach, pb.DirectOffer(unix=self._unix_name)))
        if self._tcp and (is_unproxied or self._is_configured):
            port = self._tcp.getsockname()[1]
            offers.append(self._issue(self._tcp, attach, pb.DirectOffer(port=port)))
        return offers

    def withdraw(self, ticket: bytes) -> None:
        if issued := self._tickets.pop(_digest(ticket), None):
            issued.expiry.cancel()

    def _issue(
        self, listener: socket.socket, attach: Attach, offer: pb.DirectOffer
    ) -> pb.DirectOffer:
        offer.ticket, offer.proof = (secrets.token_bytes(SECRET_BYTES) for _ in range(2))
        expiry = asyncio.get_running_loop().call_later(
            self._ticket_seconds, self.withdraw, offer.ticket
        )
        self._tickets[_digest(offer.ticket)] = _Ticket(listener, offer.proof, attach, expiry)
        return offer

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            await ready(listener.fileno())
            try:
                for _ in range(_MOST_HANDSHAKES // 8):
                    self._start_handshake(listener, listener.accept()[0])
            except BlockingIOError:
                pass
            except OSError:  # No descriptor is free.
                await asyncio.sleep(_PAUSE_SECONDS)

    def _start_handshake(self, listener: socket.socket, sock: socket.socket) -> None:
        if not self._tickets:
            sock.close()
            return
        if len(self._handshakes) >= _MOST_HANDSHAKES:
            oldest = next(iter(self._handshakes))
            del self._handshakes[oldest]
            oldest.cancel()
        task = asyncio.create_task(self._handshake(listener, sock))
        self._handshakes[task] = None
        task.add_done_callback(lambda _: self._handshakes.pop(task, None))

    async def _handshake(self, listener: socket.socket, sock: socket.socket) -> None:
        """Read a socket's ticket, and answer with the proof or by hanging up."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_admitted:
            unless_admitted.enter_context(sock).setblocking(False)
            async with asyncio.timeout(self._ticket_seconds):
                if listener is self._tcp:
                    sock = unless_admitted.enter_context(await self._with_tls(sock))
                ticket = await _read_ticket(sock)
            issued = self._tickets.get(_digest(ticket))
            if issued and issued.listener is listener:
                self.withdraw(ticket)
                unless_admitted.pop_all()
                if descriptors := issued.attach(sock):
                    socket.send_fds(sock, [issued.proof], descriptors)
                else:
                    sock.send(issued.proof)

    async def _with_tls(self, sock: socket.socket) -> socket.socket:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._certificates is None:
            return sock
        context = self._certificates.ssl_context()
        # The first read performs the handshake.
        return context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)


async def _read_ticket(sock: socket.socket) -> bytes:
    ticket = b""
    while len(ticket) < SECRET_BYTES:
        try:
            if not (data := sock.recv(SECRET_BYTES - len(ticket))):
                break
            ticket += data
        except WOULD_BLOCK as error:
            await ready(sock.fileno(), writing=isinstance(error, ssl.SSLWantWriteError))
    return ticket


def _digest(ticket: bytes) -> bytes:
    """Hash a ticket for lookup, so that no timing depends on its own bytes."""
    return hashlib.sha256(ticket).digest()
