"""The options and the client of every command that talks to a server."""

import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from bnserve_server.cli.options import declare, option
from bnserve_server.cli.output import errors_as_messages, plain
from bnserve_server.cli.status import require_server

_TIMEOUT_SECONDS = 20.0
_OPTIONS = [
    option("address", str, "localhost:50051", "The server: HOST:PORT or unix:PATH."),
    option(
        "timeout",
        float | None,
        None,
        f"Seconds to wait for each call (default {_TIMEOUT_SECONDS:g}). If it is given, the "
        "command also waits that long for a server to start.",
    ),
    option("client_token_file", Path | None, None, "A file that holds the token to send."),
    option("tls", bool, False, "Use TLS with a publicly trusted certificate."),
    option("tls_ca", Path | None, None, "Use TLS, and trust this authority."),
    option("client_cert", Path | None, None, "Use TLS, with this client certificate."),
    option("client_key", Path | None, None, "That certificate's private key."),
    option("insecure", bool, False, "Send the token beyond this host without TLS."),
]


def remote(command: Callable[..., None], *, direct: bool) -> Callable[..., None]:
    """Wrap `command`, with the connection options in place of its first parameter, the client."""

    def run(
        *,
        address: str,
        timeout: float | None,
        client_token_file: Path | None,
        tls: bool,
        tls_ca: Path | None,
        client_cert: Path | None,
        client_key: Path | None,
        insecure: bool,
        **arguments: Any,
    ) -> None:
        import bnserve

        files = tls_ca, client_cert, client_key
        security = bnserve.TLS(*files) if tls or any(files) else None
        with (
            errors_as_messages(),
            warnings.catch_warnings(record=True) as caught,
            bnserve.connect(
                address,
                token=client_token_file,
                tls=security,
                timeout=_TIMEOUT_SECONDS if timeout is None else timeout,
                direct=direct,
                insecure=insecure,
            ) as client,
        ):
            require_server(client, timeout)
            command(client, **arguments)
        for warning in caught:
            typer.echo(f"bnserve: warning: {plain(warning.message)}", err=True)

    _, *own = inspect.signature(command).parameters.values()
    declare(run, own + _OPTIONS)
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run
