"""The table of methods, which unary calls and streams share."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from bnserve_protos import v1 as pb
from bnserve_protos.inference import open_inference_pb2 as oip
from bnserve_server.callers import EVERY_MODEL
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import (
    backward,
    diff_models,
    drift,
    forward,
    history,
    listings,
    merge_models,
    models,
    moments,
    observe_many,
    open_inference,
    sessions,
)
from bnserve_server.observability import records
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
    models: Callable[[Any], Sequence[str]]
    """The models that a request names, all of which must be in the caller's scope."""
    writes: Callable[[Any], bool]
    """Whether a request needs a read-write token."""
    id_field: str
    """The field of a request that holds its caller's id for it, if there is one."""

    def start(
        self, services: Services, call: CallContext, request: Any, response: Any
    ) -> Awaitable[Later]:
        """Note what the call is about, check the caller's rights, and run the handler."""
        caller, models = call.caller, self.models(request)
        id = self.id_field and getattr(request, self.id_field)
        records.current().set_request(models[0] if models else "", id)
        if not caller.writable and self.writes(request):
            caller.require_write()
        if caller.scope is not EVERY_MODEL:
            for model in models:
                caller.require_model(model)
        return self.handler(services, call, request, response)


def _method(
    service: str,
    name: str,
    handler: Callable[..., Awaitable[Later]],
    models: Callable[[Any], Sequence[str]],
    writes: Callable[[Any], bool] = lambda _: False,
) -> Method:
    messages = oip if service == _INFERENCE else pb
    request, response = getattr(messages, f"{name}Request"), getattr(messages, f"{name}Response")
    ids = [field for field in ("request_id", "id") if field in request.DESCRIPTOR.fields_by_name]
    return Method(service, name, request, response, handler, models, writes, ids[0] if ids else "")


def _always(request: Message) -> bool:
    return True


def _no_model(request: Message) -> Sequence[str]:
    return ()


def _by_handler(request: Message) -> Sequence[str]:
    """Leave the scope to the handler, as only that can split an Open Inference name."""
    return ()


def _session(request: Any) -> Sequence[str]:
    return (request.session.model,)


def _any_session(request: pb.ForwardRequest | pb.BackwardRequest) -> Sequence[str]:
    return (request.session.model,) if request.HasField("session") else ()


def _name(request: Any) -> Sequence[str]:
    return (request.model,)


def _ref(request: Any) -> Sequence[str]:
    return (request.model.model,)


def _listed(request: pb.ListSessionsRequest | pb.ListModelsRequest) -> Sequence[str]:
    """Name the one model to list, if any. A listing of all leaves out what is not in scope."""
    model = request.model if isinstance(request.model, str) else request.model.model
    return (model,) if model else ()


def _copied(request: pb.CopyModelRequest) -> Sequence[str]:
    return request.target.model, request.source.model


def _merged(request: pb.MergeModelsRequest) -> Sequence[str]:
    return request.model, *(source.model for source in request.sources)


def _compared(request: pb.DiffModelsRequest) -> Sequence[str]:
    return request.model.model, request.other.model


METHODS = {
    "forward": _method(BATCH_NORM, "Forward", forward.forward, _any_session, forward.writes),
    "backward": _method(BATCH_NORM, "Backward", backward.backward, _any_session, backward.writes),
    "moments": _method(BATCH_NORM, "Moments", moments.moments, _no_model),
    "moments_backward": _method(BATCH_NORM, "MomentsBackward", moments.moments_backward, _no_model),
    # It asks for the right to write only if the session is absent.
    "create_session": _method(SESSIONS, "CreateSession", sessions.create_session, _session),
    "get_session": _method(SESSIONS, "GetSession", sessions.get_session, _session),
    "list_sessions": _method(SESSIONS, "ListSessions", listings.list_sessions, _listed),
    "update_session": _method(
        SESSIONS, "UpdateSession", sessions.update_session, _session, _always
    ),
    "delete_session": _method(
        SESSIONS, "DeleteSession", sessions.delete_session, _session, _always
    ),
    "observe": _method(SESSIONS, "Observe", moments.observe, _session, _always),
    "observe_many": _method(SESSIONS, "ObserveMany", observe_many.observe_many, _name, _always),
    "merge": _method(SESSIONS, "Merge", moments.merge, _session, _always),
    "get_model": _method(SESSIONS, "GetModel", models.get_model, _ref),
    "list_models": _method(SESSIONS, "ListModels", listings.list_models, _listed),
    "set_model": _method(SESSIONS, "SetModel", models.set_model, _ref, _always),
    "copy_model": _method(SESSIONS, "CopyModel", models.copy_model, _copied, _always),
    "delete_model": _method(SESSIONS, "DeleteModel", models.delete_model, _ref, _always),
    "update_model": _method(SESSIONS, "UpdateModel", models.update_model, _name, _always),
    "merge_models": _method(SESSIONS, "MergeModels", merge_models.merge_models, _merged, _always),
    "get_history": _method(SESSIONS, "GetHistory", history.get_history, _name),
    "undo": _method(SESSIONS, "Undo", history.undo, _name, _always),
    "diff_models": _method(SESSIONS, "DiffModels", diff_models.diff_models, _compared),
    "get_drift": _method(SESSIONS, "GetDrift", drift.get_drift, _name),
}
"""bnserve's own methods, by the name of their field in a stream's Call."""

OPEN_INFERENCE = [
    _method(_INFERENCE, "ServerLive", open_inference.server_live, _no_model),
    _method(_INFERENCE, "ServerReady", open_inference.server_ready, _no_model),
    _method(_INFERENCE, "ServerMetadata", open_inference.server_metadata, _no_model),
    _method(_INFERENCE, "ModelReady", open_inference.model_ready, _by_handler),
    _method(_INFERENCE, "ModelMetadata", open_inference.model_metadata, _by_handler),
    _method(_INFERENCE, "ModelConfig", open_inference.model_config, _by_handler),
    _method(_INFERENCE, "ModelInfer", open_inference.model_infer, _by_handler),
]
"""The methods of the Open Inference Protocol, which are unary only."""
