"""`bnserve status`."""

import time
from typing import TYPE_CHECKING

import typer

from bnserve_server.cli import output

if TYPE_CHECKING:
    from bnserve import Client
    from bnserve.transport.endpoint import Endpoint

_START_SECONDS = 3.0
"""How long a port may refuse connections, which is time for `bnserve serve &` to open it."""
_PAUSE_SECONDS = 0.1


def status(client: "Client", as_json: output.Json = False) -> None:
    """Say whether a server is serving, and what it holds.

    The exit status is 0 only if the server is serving and its store answers.
    """
    endpoint, timeout = client.connection.endpoint, client.connection.timeout
    facts: dict[str, object] = {"address": endpoint.address, "status": "starting or draining"}
    if is_serving := _is_serving(endpoint, timeout):
        entries = client.models()
        models = [entry for entry in entries if entry.snapshot is None]
        facts |= {
            "status": "serving",
            "version": _version(endpoint, timeout),
            "models": len(models),
            "layers": sum(model.layers for model in models),
            "snapshots": len(entries) - len(models),
        }
    if as_json:
        output.dump(facts)
    else:
        output.facts(facts)
    raise typer.Exit(0 if is_serving else 1)


def require_server(client: "Client", timeout: float | None) -> None:
    """Wait for the client's server, and raise `Unavailable` if connections to it keep failing.

    With a `timeout`, wait that long, and until the server is serving.
    """
    from bnserve import Error, Unavailable

    seconds = _START_SECONDS if timeout is None else timeout
    deadline = time.monotonic() + seconds
    while True:
        try:
            is_serving = _is_serving(client.connection.endpoint, min(seconds, _START_SECONDS))
            if is_serving or timeout is None or time.monotonic() > deadline:
                return
        except Unavailable as error:
            if time.monotonic() > deadline or "handshake" in str(error):  # Waiting mends no TLS.
                raise
        except Error:  # The server is slow, or a proxy hides its health. The command will tell.
            return
        time.sleep(_PAUSE_SECONDS)


def _is_serving(endpoint: "Endpoint", timeout: float) -> bool:
    from grpc_health.v1.health_pb2 import HealthCheckResponse

    answer = _ask(endpoint, "/grpc.health.v1.Health/Check", timeout)
    return bool(HealthCheckResponse.FromString(answer).status == HealthCheckResponse.SERVING)


def _version(endpoint: "Endpoint", timeout: float) -> str:
    from bnserve_protos.inference.open_inference_pb2 import ServerMetadataResponse

    answer = _ask(endpoint, "/inference.GRPCInferenceService/ServerMetadata", timeout)
    return ServerMetadataResponse.FromString(answer).version


def _ask(endpoint: "Endpoint", method: str, timeout: float) -> bytes:
    """Send an empty request on a new connection. Unlike the client, do not wait for a server."""
    import grpc

    from bnserve import Unavailable
    from bnserve_protos.wire import errors

    try:
        with endpoint.channel() as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
            return call(b"", timeout=timeout, metadata=endpoint.metadata())
    except grpc.RpcError as failure:
        code, details = failure.code(), failure.details() or ""
        if code == grpc.StatusCode.UNAVAILABLE:
            cause = endpoint.explain(details)
            raise Unavailable(f"no bnserve server at {endpoint.address}: {cause}") from None
        raise errors.from_status(code.value[0], details, failure.trailing_metadata()) from None
