"""The table of methods, which unary calls and streams share."""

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
    diff_models,
    forward,
    listings,
    merge_models,
    models,
    moments,
    observe_many,
    open_inference,
    sessions,
)
from bnserve_server.observability.logs import log
from bnserve_server.services import Services

BATCH_NORM, SESSIONS = "bnserve.v1.BatchNormService", "bnserve.v1.SessionService"
_INFERENCE = "inference.GRPCInferenceService"


@dataclass(frozen=True, slots=True)
class Method:
    """One RPC: its name, its messages and its handler."""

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


def _method(
    service: str,
    name: str,
    handler: Callable[..., Awaitable[Later]],
    writes: Callable[[Any], bool] = lambda _: False,
) -> Method:
    messages = oip if service == _INFERENCE else pb
    request, response = getattr(messages, f"{name}Request"), getattr(messages, f"{name}Response")
    return Method(service, name, request, response, handler, writes)


def _always(request: Message) -> bool:
    return True


METHODS = {
    "forward": _method(BATCH_NORM, "Forward", forward.forward, forward.writes),
    "backward": _method(BATCH_NORM, "Backward", backward.backward, backward.writes),
    "moments": _method(BATCH_NORM, "Moments", moments.moments),
    "moments_backward": _method(BATCH_NORM, "MomentsBackward", moments.moments_backward),
    # It asks for the right to write only if the session is absent.
    "create_session": _method(SESSIONS, "CreateSession", sessions.create_session),
    "get_session": _method(SESSIONS, "GetSession", sessions.get_session),
    "list_sessions": _method(SESSIONS, "ListSessions", listings.list_sessions),
    "update_session": _method(SESSIONS, "UpdateSession", sessions.update_session, _always),
    "delete_session": _method(SESSIONS, "DeleteSession", sessions.delete_session, _always),
    "observe": _method(SESSIONS, "Observe", moments.observe, _always),
    "observe_many": _method(SESSIONS, "ObserveMany", observe_many.observe_many, _always),
    "merge": _method(SESSIONS, "Merge", moments.merge, _always),
    "get_model": _method(SESSIONS, "GetModel", models.get_model),
    "list_models": _method(SESSIONS, "ListModels", listings.list_models),
    "set_model": _method(SESSIONS, "SetModel", models.set_model, _always),
    "copy_model": _method(SESSIONS, "CopyModel", models.copy_model, _always),
    "delete_model": _method(SESSIONS, "DeleteModel", models.delete_model, _always),
    "update_model": _method(SESSIONS, "UpdateModel", models.update_model, _always),
    "merge_models": _method(SESSIONS, "MergeModels", merge_models.merge_models, _always),
    "diff_models": _method(SESSIONS, "DiffModels", diff_models.diff_models),
}
"""bnserve's own methods, by the name of their field in a stream's Call."""

OPEN_INFERENCE = [
    _method(_INFERENCE, "ServerLive", open_inference.server_live),
    _method(_INFERENCE, "ServerReady", open_inference.server_ready),
    _method(_INFERENCE, "ServerMetadata", open_inference.server_metadata),
    _method(_INFERENCE, "ModelReady", open_inference.model_ready),
    _method(_INFERENCE, "ModelMetadata", open_inference.model_metadata),
    _method(_INFERENCE, "ModelInfer", open_inference.model_infer),
]
"""The methods of the Open Inference Protocol, which are unary only."""


def report_failure(cause: Exception, method: str, request: Message | None = None) -> Error:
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
