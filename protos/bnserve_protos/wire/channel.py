"""What a client's channel and the server must agree on."""

import ipaddress
from urllib.parse import unquote

STREAM_METHOD = "/bnserve.v1.BatchNormService/Stream"
KEEPALIVE_MS = 20_000

OPTIONS: list[tuple[str, int | str]] = [
    # A fixed window bounds what a stream can queue in the other's memory, which gRPC's own
    # estimate of the bandwidth-delay product does not.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.http2.max_frame_size", 2 << 20),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]


def is_local(address: str) -> bool:
    """Whether a gRPC target, listening address or peer is a Unix socket or on loopback."""
    if address.startswith(("unix:", "unix-abstract:")):
        return True
    for scheme in ("ipv4:", "ipv6:", "dns:///", "dns:"):
        address = address.removeprefix(scheme)
    return all(
        _is_loopback(part.rpartition(":")[0] or part) for part in unquote(address).split(",")
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
