"""Every error that bnserve raises, in process or across the wire.

Error
├── InvalidArgument      the call is wrong whatever the server holds; also a ValueError
├── NotFound             no such session, model or snapshot
├── Conflict             the call contradicts what is stored
├── FailedPrecondition   the call is fine, but something else must happen first
├── ResourceExhausted    a limit or a memory budget stands in the way
├── Unavailable          the server or its store cannot be reached
├── DeadlineExceeded     the call ran out of time
├── Unauthenticated      no valid token
└── PermissionDenied     the token is read-only
"""

from typing import Self


class Error(Exception):
    """The base of all bnserve's errors. `reason` names the cause, for programs to test."""

    reason = "INTERNAL"

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        if reason:
            self.reason = reason

    def copy(self) -> Self:
        """Copy the error without its traceback, which would hold on to its frames' tensors."""
        return type(self)(str(self), self.reason)


class InvalidArgument(Error, ValueError):
    reason = "INVALID_ARGUMENT"


class NotFound(Error):
    reason = "NOT_FOUND"


class Conflict(Error):
    reason = "CONFLICT"


class FailedPrecondition(Error):
    reason = "FAILED_PRECONDITION"


class ResourceExhausted(Error):
    reason = "RESOURCE_EXHAUSTED"


class Unavailable(Error):
    reason = "UNAVAILABLE"


class DeadlineExceeded(Error):
    reason = "DEADLINE_EXCEEDED"


class Unauthenticated(Error):
    reason = "UNAUTHENTICATED"


class PermissionDenied(Error):
    reason = "PERMISSION_DENIED"


def invalid(name: str, expected: str, got: object) -> InvalidArgument:
    """Make the error for a bad argument from its name, what was expected and what came."""
    return InvalidArgument(f"{name}: expected {expected}, got {str(got)[:200]}")
