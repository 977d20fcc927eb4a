"""`bnserve serve`."""

import contextlib
import dataclasses
import gc
import inspect
import logging
import resource
import signal
from typing import Any, Literal

import typer

from bnserve_server import sizes
from bnserve_server.cli.options import check_variables, declare, option
from bnserve_server.cli.output import errors_as_messages
from bnserve_server.config import Config


def serve(
    context: typer.Context, *, log_format: Literal["logfmt", "json"], log_level: str, **options: Any
) -> None:
    """Run a server.

    SIGTERM or Ctrl-C stops it once its calls have finished. SIGHUP reloads its tokens and
    certificates.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is something to reload.
    with errors_as_messages():
        check_variables(context)

    import asyncio

    import uvloop

    from bnserve_server import server
    from bnserve_server.observability import logs

    def reload(running: server.Server) -> None:
        logs.log(logging.INFO, "reloading")
        running.reload()

    async def run() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop.set)
        async with server.running(Config(**options)) as running:
            loop.add_signal_handler(signal.SIGHUP, reload, running)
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
        uvloop.run(run())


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
        inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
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
