"""A server's address, and the client's credentials. Files are read anew for each link."""

import json
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from bnserve_kernels.errors import InvalidArgument, invalid
from bnserve_protos.wire import channel, tokens

File = str | os.PathLike[str]

_HUNG_UP = re.compile("failed to connect.*(Socket closed|reset by peer)")
_URL = re.compile(r"(?!(dns|ipv4|ipv6|unix|unix-abstract|xds):)[a-z][a-z0-9+.-]*://", re.IGNORECASE)
"""An address such as grpc://HOST:PORT, which gRPC would look up as if it were all a name."""
_OPTIONS = [
    *channel.OPTIONS,
    *channel.fixed_window(64 << 20),  # A client gets only the bytes that it has asked for.
    ("grpc.max_receive_message_length", -1),
    # Each connection resolves the name afresh and takes a replica at random.
    ("grpc.use_local_subchannel_pool", 1),
    (
        "grpc.service_config",
        json.dumps({"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": True}}]}),
    ),
    ("grpc.enable_retries", 0),
]


@dataclass(frozen=True)
class TLS:
    """The PEM files for TLS. With no `ca`, the server needs a publicly trusted certificate."""

    ca: File | None = None
    cert: File | None = None
    """This client's certificate, for a server that asks for one."""
    key: File | None = None

    def ssl_context(self) -> ssl.SSLContext:
        """Load the files for a direct channel. Raises an error that names a bad one."""
        if (self.cert is None) != (self.key is None):
            raise InvalidArgument("tls: pass cert and key together")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.ca is not None:
                files = f"the authority {self.ca}"
                context.load_verify_locations(self.ca)
            if self.cert is not None:
                files = f"the certificate {self.cert} and its key {self.key}"
                context.load_cert_chain(self.cert, self.key, password="")
        except (OSError, TypeError, ValueError) as error:
            raise invalid("tls", "the paths of PEM files", f"{files}: {error}") from None
        return context

    def grpc_credentials(self) -> grpc.ChannelCredentials:
        self.ssl_context()  # gRPC aborts the process on some bad files.
        files = (self.ca, self.key, self.cert)
        return grpc.ssl_channel_credentials(
            *(None if file is None else channel.pem(Path(file).read_bytes()) for file in files)
        )


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str | os.PathLike[str] | None = field(repr=False)
    tls: TLS | None
    insecure: bool
    direct: bool = True
    """Whether to try the server's direct channel."""

    def __post_init__(self) -> None:
        if not isinstance(self.address, str) or _URL.match(self.address):
            raise invalid("address", "HOST:PORT or unix:PATH", repr(self.address))
        if self.token is not None and not (
            self.tls or self.insecure or channel.is_local(self.address)
        ):
            raise InvalidArgument(
                f"the token would travel to {self.address} in the clear: use tls, or allow it "
                "with insecure"
            )
        self.metadata()
        if self.tls:
            self.tls.ssl_context()

    def metadata(self) -> tuple[tuple[str, str], ...]:
        if (given := self.token) is None:
            return ()
        try:
            file = given.encode() if isinstance(given, str) else Path(given).read_bytes()
            token, *_ = tokens.tokens_in(file) or [""]
        except (OSError, TypeError, ValueError) as error:
            raise invalid("token", "a token, or the Path of a file of them", error) from None
        if not token:
            raise InvalidArgument("token: it is empty, or its file holds no token")
        return (("authorization", f"Bearer {token}"),)

    def explain(self, cause: str) -> str:
        """Put gRPC's account of a failed connection in plain words, where the cause is common."""
        if "Connection refused" in cause:
            return "the connection was refused"
        if not self.tls and _HUNG_UP.search(cause):
            return f"the connection was closed at once, as when the server needs TLS ({cause})"
        return cause

    def channel(self) -> grpc.Channel:
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not channel.is_local(self.address)))]
        if self.tls:
            return grpc.secure_channel(self.address, self.tls.grpc_credentials(), options)
        return grpc.insecure_channel(self.address, options)
