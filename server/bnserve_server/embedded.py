"""A server inside another program, on a thread of its own."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from bnserve_server.config import Config

if TYPE_CHECKING:
    from bnserve_server.server import Server


@contextlib.contextmanager
def serve(
    store: str | os.PathLike[str] | None = None,
    *,
    listen: str = "127.0.0.1:0",
    metrics: str | None = None,
    **options: Any,
) -> Iterator["Server"]:
    """Serve for the length of a `with` block, by default on a free port and with no metrics port.

    `options` are the other flags of `bnserve serve`, with underscores.
    """
    from bnserve_kernels.errors import FailedPrecondition
    from bnserve_server.server import running

    loop, pid = _loop()
    if pid != os.getpid():
        raise FailedPrecondition(
            "a server cannot start in the fork of a process that has had one", "FORKED"
        )
    location = None if store is None else os.fspath(store)
    server = running(Config(store=location, listen=listen, metrics=metrics or "off", **options))
    started = asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result()
    try:
        yield started
    finally:
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()


@functools.cache
def _loop() -> tuple[asyncio.AbstractEventLoop, int]:
    """Return the loop that all embedded servers share, as several would race for gRPC's poller."""
    import uvloop

    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name="bnserve-server", daemon=True).start()
    return loop, os.getpid()
