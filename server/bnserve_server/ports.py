"""Listening sockets for the ports that gRPC does not bind itself."""

import socket

from bnserve_kernels.errors import FailedPrecondition, invalid
from bnserve_protos.wire import channel


def bind(address: str, flag: str) -> socket.socket:
    """Listen on the HOST:PORT that `flag` gave. `[::]` is all of IPv4, and of IPv6 if it is on."""
    places = channel.hosts_of(address)
    if len(places) != 1 or not address.rpartition(":")[2].isdecimal() or int(places[0][1]) > 65535:
        raise invalid(flag, "HOST:PORT or off", repr(address))
    [(host, port)] = places
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    try:
        # IPv4 first: a name such as localhost may also stand for an IPv6 address that is not up.
        family, *_, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        return listen(place, family)
    except (OSError, UnicodeError) as error:
        raise FailedPrecondition(f"cannot listen on {address} ({flag}): {error}") from None


def listen(place: object, family: socket.AddressFamily) -> socket.socket:
    """Return a non-blocking socket that listens at a socket address of `family`."""
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    listener = socket.create_server(place, family=family, backlog=1024, dualstack_ipv6=both)  # type: ignore[arg-type]
    listener.setblocking(False)
    return listener


def address_of(place: tuple[str, int]) -> str:
    """Write a TCP socket address as HOST:PORT."""
    host, port = place[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
