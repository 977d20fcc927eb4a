"""When to try a new link, and how soon."""

import logging
import random
import time

from bnserve_kernels.errors import DeadlineExceeded, Error, Unauthenticated, Unavailable
from bnserve_protos.wire.errors import SHARED_MEMORY_FULL

_logger = logging.getLogger("bnserve")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_QUIET_SECONDS = 3.0
"""How long the server may be away before the client says so."""


def is_passing(error: Error, had_opened: bool) -> bool:
    """Whether a new link may do better. A plain `Error` is a stream that was reset or cancelled."""
    if isinstance(error, Unauthenticated):
        return had_opened  # The token was withdrawn in mid-stream, and its file may hold a new one.
    return (
        type(error) in (Unavailable, DeadlineExceeded, Error) or error.reason == SHARED_MEMORY_FULL
    )


class Backoff:
    def __init__(self, address: str) -> None:
        self.trouble = "it has not answered"
        self._address = address
        self._pause = 0.0
        self._warn_at: float | None = None

    @property
    def pause(self) -> float:
        return self._pause * random.uniform(0.5, 1)

    def note(self, error: Error, had_answered: bool) -> None:
        """A link has ended with `error`. One that had answered calls is replaced at once."""
        self.trouble, now = str(error), time.monotonic()
        if had_answered:
            self._pause = 0.0
        elif not self._pause:
            self._pause, self._warn_at = _FIRST_PAUSE, now + _QUIET_SECONDS
        else:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            if self._warn_at and now > self._warn_at:
                _logger.warning("waiting for bnserve at %s: %s", self._address, error)
                self._warn_at = None
