"""The gRPC options and address parsing that client and server share."""

import codecs
import ipaddress
import re
from urllib.parse import unquote

STREAM_METHOD = "/bnserve.v1.BatchNormService/Stream"
KEEPALIVE_MS = 20_000

OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]

_SCHEME = re.compile(r"^(ipv4|ipv6|dns):(///)?")
_DEFAULT_PORT = "443"


def fixed_window(nbytes: int) -> list[tuple[str, int | str]]:
    """Return the options that let a peer send so much ahead, whatever the network is like."""
    return [
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", nbytes),
        ("grpc.http2.max_frame_size", 2 << 20),
    ]


def is_unix(address: str) -> bool:
    return address.startswith(("unix:", "unix-abstract:"))


def hosts_of(address: str) -> list[tuple[str, str]]:
    """List the (host, port) pairs of a gRPC target, listening address or peer."""
    if is_unix(address):
        return []
    pairs = []
    for part in unquote(_SCHEME.sub("", address)).split(","):
        host, colon, port = part.rpartition(":")
        if not colon or part.endswith("]"):
            host, port = part, _DEFAULT_PORT
        pairs.append((host.strip("[]"), port))
    return pairs


def is_local(address: str) -> bool:
    """Whether a gRPC target, listening address or peer is a Unix socket or on loopback."""
    return all(_is_loopback(host) for host, _ in hosts_of(address))


def pem(file: bytes) -> bytes:
    """Return a PEM file's contents as gRPC takes them, which is without a byte order mark."""
    return file.replace(codecs.BOM_UTF8, b"")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
