"""Secrets in files, which may be replaced while the server runs."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from bnserve_kernels.errors import FailedPrecondition
from bnserve_server.observability.logs import log

T = TypeVar("T")

_LOOK_SECONDS = 1.0


class Watched(Generic[T]):
    """What `parse` makes of some files. A bad file stops a start, and is passed over later."""

    def __init__(self, what: str, paths: Sequence[Path | None], parse: Callable[..., T]) -> None:
        self._what, self._paths, self._parse = what, paths, parse
        try:
            self._contents = self._read()
            self._value = parse(*self._contents)
        except (OSError, ValueError) as error:
            raise FailedPrecondition(f"cannot load the {what}: {error}") from None
        self._next_look = time.monotonic() + _LOOK_SECONDS

    def current(self) -> T:
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            self._reload()
        return self._value

    def _reload(self) -> None:
        try:
            if (contents := self._read()) != self._contents:
                self._contents = contents
                self._value = self._parse(*contents)
                log(logging.INFO, f"reloaded the {self._what}")
        except (OSError, ValueError) as error:
            log(logging.ERROR, f"kept the former {self._what}", cause=error)

    def _read(self) -> list[bytes | None]:
        return [Path(path).read_bytes() if path else None for path in self._paths]
