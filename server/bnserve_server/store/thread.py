"""The thread on which a database connection runs its transactions."""

import asyncio
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class DatabaseThread:
    """Runs functions in order for the event loop, more cheaply than `run_in_executor`."""

    def __init__(self, name: str) -> None:
        self._work = queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None]()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def run(self, function: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._work.put((function, future))
        return future

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while work := self._work.get():
            _complete(*work)
            del work


def _complete(function: Callable[[], T], future: asyncio.Future[T]) -> None:
    try:
        result = function()
    except Exception as error:
        future.get_loop().call_soon_threadsafe(future.set_exception, error)
    else:
        future.get_loop().call_soon_threadsafe(future.set_result, result)
