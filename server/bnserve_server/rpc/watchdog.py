"""Noticing a client that has stopped in the middle of something."""

import asyncio
import time
from collections.abc import Callable

from bnserve_kernels.errors import DeadlineExceeded, Error


class Watchdog:
    """Ends a stream whose client keeps one `with` block waiting for too long.

    One timer serves many blocks, since setting one for each frame would slow small calls. Of
    nested blocks, the outermost counts.
    """

    def __init__(self, seconds: float, complaint: str, end: Callable[[Error], None]) -> None:
        self._seconds, self._complaint, self._end = seconds, complaint, end
        self._depth, self._since = 0, 0.0
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._since = time.monotonic()
            if self._timer is None:
                self._look()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _look(self) -> None:
        self._timer = None
        if not self._depth:
            return
        if (left := self._since + self._seconds - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._look)
        else:
            self._end(
                DeadlineExceeded(f"the client {self._complaint} for {self._seconds:g} s", "STALLED")
            )
