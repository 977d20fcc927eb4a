"""`bnserve serve`."""

import contextlib
import dataclasses
import gc
import inspect
import resource
import signal
from typing import Any, Literal

import typer

from bnserve_server import sizes
from bnserve_server.cli.options import declare, option
from bnserve_server.cli.output import errors_as_messages
from bnserve_server.config import Config


def serve(*, log_format: Literal["logfmt", "json"], log_level: str, **options: Any) -> None:
    """Run a server.

    SIGTERM or Ctrl-C stops it once its calls have finished.
    """
    import asyncio

    from bnserve_server import server
    from bnserve_server.observability import logs

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with server.running(Config(**options)):
            # Calls in flight set off the collector, which would walk all of Numba's objects.
            gc.freeze()
            gc.set_threshold(5000)
            await stop.wait()

    logs.to_stderr(log_format, log_level)
    # A stream on this host takes five descriptors, and the usual soft limit is 1024.
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (10240 if most == resource.RLIM_INFINITY else most, most)
        )
    with errors_as_messages():
        asyncio.run(run())


def parse_size(text: str | int) -> int:
    try:
        return sizes.parse(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _option(field: "dataclasses.Field[Any]") -> inspect.Parameter:
    settings = {"parser": parse_size, "metavar": "SIZE"} if field.metadata["size"] else {}
    return option(
        field.name,
        field.type,
        field.default,
        field.metadata["help"],
        case_sensitive=False,
        **settings,
    )


declare(
    serve,
    [
        *map(_option, dataclasses.fields(Config)),
        option(
            "log_format",
            Literal["logfmt", "json"],
            "logfmt",
            "How log lines look.",
            case_sensitive=False,
        ),
        option(
            "log_level",
            Literal["debug", "info", "warning", "error"],
            "info",
            "The least that is logged.",
            case_sensitive=False,
        ),
    ],
)
