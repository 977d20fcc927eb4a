"""Where a server is, and how to prove who we are. Files are read anew for each connection."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from bnserve_kernels.errors import InvalidArgument, invalid
from bnserve_protos.wire import channel, tokens

File = str | os.PathLike[str]

_OPTIONS = [
    *channel.OPTIONS,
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
    """PEM files. With no `ca`, the server must have a publicly trusted certificate."""

    ca: File | None = None
    cert: File | None = None
    """This client's certificate, for a server that asks for one."""
    key: File | None = None


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str | os.PathLike[str] | None = field(repr=False)
    tls: TLS | None
    insecure: bool

    def __post_init__(self) -> None:
        if not isinstance(self.address, str) or self.address.startswith(("http://", "https://")):
            raise invalid("address", "HOST:PORT or unix:PATH", repr(self.address))
        if self.token is not None and not (
            self.tls or self.insecure or channel.is_local(self.address)
        ):
            raise InvalidArgument(
                f"the token would travel to {self.address} in the clear: use tls, or allow it "
                "with insecure"
            )
        self.metadata()
        self._credentials()

    def metadata(self) -> tuple[tuple[str, str], ...]:
        if self.token is None:
            return ()
        try:
            file = (
                self.token.encode()
                if isinstance(self.token, str)
                else Path(self.token).read_bytes()
            )
            token, *_ = tokens.tokens_in(file) or [""]
        except (OSError, TypeError, ValueError) as error:
            raise invalid("token", "a token, or the Path of a file of them", error) from None
        if not token:
            raise invalid("token", "a token, or the Path of a file of them", "an empty one")
        return (("authorization", f"Bearer {token}"),)

    def channel(self) -> grpc.Channel:
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not channel.is_local(self.address)))]
        if credentials := self._credentials():
            return grpc.secure_channel(self.address, credentials, options)
        return grpc.insecure_channel(self.address, options)

    def _credentials(self) -> grpc.ChannelCredentials | None:
        if self.tls is None:
            return None
        if (self.tls.cert is None) != (self.tls.key is None):
            raise invalid("tls", "both cert and key, or neither", "only one")
        try:
            files = (self.tls.ca, self.tls.key, self.tls.cert)
            ca, key, cert = (None if file is None else Path(file).read_bytes() for file in files)
        except (OSError, TypeError) as error:
            raise invalid("tls", "the paths of PEM files", error) from None
        return grpc.ssl_channel_credentials(ca, key, cert)
