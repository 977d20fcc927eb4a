"""The one table of methods, and what happens around each on every transport."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from bnserve_kernels.errors import Error, ResourceExhausted
from bnserve_protos import v1 as pb
from bnserve_protos.inference import open_inference_pb2 as oip
from bnserve_protos.wire.errors import INPUT_GONE, code_of
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import (
    backward,
    forward,
    listings,
    models,
    moments,
    observe_many,
    open_inference,
    sessions,
)
from bnserve_server.observability.logs import log
from bnserve_server.services import Services

BATCH_NORM, SESSIONS = "bnserve.v1.BatchNormService", "bnserve.v1.SessionService"


@dataclass(frozen=True, slots=True)
class Method:
    service: str
    name: str
    request: type[Message]
    response: type[Message]
    handler: Callable[[Services, CallContext, Any, Any], Awaitable[Later]]
    writes: Callable[[Any], bool]
    """Whether a request needs a read-write token."""

    def start(
        self, services: Services, call: CallContext, request: Any, response: Any
    ) -> Awaitable[Later]:
        if not call.writable and self.writes(request):
            call.require_write()
        return self.handler(services, call, request, response)


def always(request: Message) -> bool:
    return True


def never(request: Message) -> bool:
    return False


def _method(
    service: str,
    field: str,
    handler: Callable[..., Awaitable[Later]],
    writes: Callable[[Any], bool],
) -> Method:
    name = field.title().replace("_", "")
    request, response = getattr(pb, f"{name}Request"), getattr(pb, f"{name}Response")
    return Method(service, name, request, response, handler, writes)


METHODS = {
    field: _method(service, field, handler, writes)
    for service, field, handler, writes in (
        (BATCH_NORM, "forward", forward.forward, forward.writes),
        (BATCH_NORM, "backward", backward.backward, backward.writes),
        (BATCH_NORM, "moments", moments.moments, never),
        (BATCH_NORM, "moments_backward", moments.moments_backward, never),
        # It asks for the right to write only if the session is absent.
        (SESSIONS, "create_session", sessions.create_session, never),
        (SESSIONS, "get_session", sessions.get_session, never),
        (SESSIONS, "list_sessions", listings.list_sessions, never),
        (SESSIONS, "update_session", sessions.update_session, always),
        (SESSIONS, "delete_session", sessions.delete_session, always),
        (SESSIONS, "observe", moments.observe, always),
        (SESSIONS, "observe_many", observe_many.observe_many, always),
        (SESSIONS, "merge", moments.merge, always),
        (SESSIONS, "get_model", models.get_model, never),
        (SESSIONS, "list_models", listings.list_models, never),
        (SESSIONS, "set_model", models.set_model, always),
        (SESSIONS, "copy_model", models.copy_model, always),
        (SESSIONS, "delete_model", models.delete_model, always),
    )
}
"""By the name of their field in a stream's Call."""

OPEN_INFERENCE = [
    Method(
        "inference.GRPCInferenceService",
        name,
        getattr(oip, f"{name}Request"),
        getattr(oip, f"{name}Response"),
        handler,
        never,
    )
    for name, handler in (
        ("ServerLive", open_inference.server_live),
        ("ServerReady", open_inference.server_ready),
        ("ServerMetadata", open_inference.server_metadata),
        ("ModelReady", open_inference.model_ready),
        ("ModelMetadata", open_inference.model_metadata),
        ("ModelInfer", open_inference.model_infer),
    )
]
"""The methods of the Open Inference Protocol, which are unary only."""


def reported(cause: Exception, method: str, request: Message | None = None) -> Error:
    """Log why a call failed, and return the error that its caller gets."""
    if isinstance(cause, Error):
        error, fault = cause, None
    elif isinstance(cause, MemoryError):
        error, fault = ResourceExhausted("the server is out of memory", "OUT_OF_MEMORY"), None
    else:
        error, fault = Error("the server met an internal error, and has logged it"), cause
    log(
        logging.ERROR if fault else logging.DEBUG if error.reason == INPUT_GONE else logging.INFO,
        "call failed",
        fault,
        method=method,
        request_id=getattr(request, "request_id", "")[:256],
        code=code_of(error).name,
        reason=error.reason,
        message=str(error),
    )
    return error
