"""When to try a new link, and how soon."""

import logging
import random
import time

from bnserve.transport.call import Call
from bnserve.transport.endpoint import Endpoint
from bnserve_kernels.errors import (
    DeadlineExceeded,
    Error,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from bnserve_protos.wire.errors import SHARED_MEMORY_FULL

SILENT = "SERVER_SILENT"
"""The reason of the error with which a link ends when its heartbeat stops."""

_logger = logging.getLogger("bnserve")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_QUIET_SECONDS = 3.0
"""How long the server may be away before the client says so."""
_HEARTBEATS = 10
_MAX_RESETS = 3
_MIN_BODY_LIMIT = 64 << 10


def should_reconnect(error: Error, had_opened: bool, is_refused: bool) -> bool:
    """Whether a new link may do better. `is_refused` says that the opening call itself failed."""
    if is_refused:
        return isinstance(error, Unavailable)
    if isinstance(error, Unauthenticated):
        return had_opened  # The token was withdrawn in mid-stream, and its file may hold a new one.
    # A plain Error is a stream that was reset or cancelled.
    return (
        type(error) in (Unavailable, DeadlineExceeded, Error) or error.reason == SHARED_MEMORY_FULL
    )


class Backoff:
    """Sets the pause before each new link from how the earlier ones ended."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.last_error = "it has not answered"
        self.heartbeats = _HEARTBEATS
        """How many of the server's heartbeats the next link may miss."""
        self._address, self._explain = endpoint.address, endpoint.explain
        self._resets: dict[int, int] = {}
        self._pause = 0.0
        self._warn_at: float | None = None

    @property
    def pause(self) -> float:
        return self._pause * random.uniform(0.5, 1)

    def note(self, error: Error, had_answered: bool) -> None:
        """Record that a link ended with `error`. One that had answered is replaced at once."""
        self.last_error, now = self._explain(str(error)), time.monotonic()
        # A frame on a very slow network looks like silence too, and must get through in the end.
        self.heartbeats = 2 * self.heartbeats if error.reason == SILENT else _HEARTBEATS
        if had_answered:
            self._pause = 0.0
        elif not self._pause:
            self._pause, self._warn_at = _FIRST_PAUSE, now + _QUIET_SECONDS
        else:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            if self._warn_at and now > self._warn_at:
                _logger.warning("waiting for bnserve at %s: %s", self._address, self.last_error)
                self._warn_at = None

    def body_limit_error(self, call: Call, error: Error) -> Error | None:
        """Return the error for a large call that has met one reset of its stream after another."""
        if type(error) is not Error or call.nbytes < _MIN_BODY_LIMIT:
            return None
        self._resets = {call.id: self._resets.get(call.id, 0) + 1}
        if self._resets[call.id] < _MAX_RESETS:
            return None
        return ResourceExhausted(
            f"the stream to {self._address} was reset {_MAX_RESETS} times during a call of "
            f"{call.nbytes} bytes ({error}). A proxy may be limiting the size of a request's body: "
            "for nginx, set client_max_body_size 0",
            "PROXY_BODY_LIMIT",
        )
