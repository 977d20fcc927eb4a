"""The one table between bnserve's errors and gRPC's status codes."""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from bnserve_kernels import errors
from bnserve_kernels.errors import Error
from bnserve_protos import v1 as pb

INPUT_GONE = "INPUT_GONE"
"""The server dropped its copy of an input to make room. The call must be sent again, whole."""
SHARED_MEMORY_FULL = "SHARED_MEMORY_FULL"
"""The server ended a stream to get back its shared memory. The next must use the socket."""

_CODES: dict[type[Error], grpc.StatusCode] = {
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Conflict: grpc.StatusCode.ABORTED,
    errors.FailedPrecondition: grpc.StatusCode.FAILED_PRECONDITION,
    errors.ResourceExhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.DeadlineExceeded: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDenied: grpc.StatusCode.PERMISSION_DENIED,
    Error: grpc.StatusCode.INTERNAL,
}
_KINDS = {code.value[0]: kind for kind, code in _CODES.items()}
_STATUS_CHARACTERS = 400
"""A status travels twice in the trailers, escaped, and gRPC refuses trailers above 8 KiB."""


def code_of(error: Error) -> grpc.StatusCode:
    return next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)


def to_failure(error: Error) -> pb.Failure:
    return pb.Failure(code=code_of(error).value[0], message=str(error), reason=error.reason)


def from_failure(failure: pb.Failure) -> Error:
    return _KINDS.get(failure.code, Error)(failure.message, failure.reason)


def to_status(error: Error) -> Any:
    """Return the gRPC status for `error`, with its reason in a google.rpc.ErrorInfo."""
    status = status_pb2.Status(
        code=code_of(error).value[0], message=str(error)[:_STATUS_CHARACTERS]
    )
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain="bnserve"))
    return rpc_status.to_status(status)


def from_status(code: int, message: str, trailers: Any) -> Error:
    """Return the error of an RPC that ended with a status other than OK."""
    info = error_details_pb2.ErrorInfo()
    status = status_pb2.Status.FromString(
        dict(tuple(trailers or ())).get("grpc-status-details-bin", b"")
    )
    for detail in status.details:
        detail.Unpack(info)
    return _KINDS.get(code, Error)(message or f"gRPC status {code}", info.reason)
