"""A server's life: open the store, bind, warm the kernels, serve, drain."""

import asyncio
import contextlib
import importlib.metadata
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from bnserve_protos.wire import buffers
from bnserve_server import limits
from bnserve_server.config import Config
from bnserve_server.observability import monitoring
from bnserve_server.observability.logs import log
from bnserve_server.rpc.listener import Listener
from bnserve_server.services import Services
from bnserve_server.store import open_database


@dataclass(frozen=True)
class Server:
    address: str
    """Where gRPC is served, with the port that was bound."""
    metrics_address: str | None
    store: str
    http_address: str | None
    reload: Callable[[], None]
    """Reads the token and TLS files now. Call it on the server's event loop."""


@contextlib.asynccontextmanager
async def running(config: Config) -> AsyncIterator[Server]:
    """Yield once the server is SERVING, and drain it on the way out."""
    limits.check_options(config)
    buffers.keep_chunks_on_the_heap()
    security: dict[str, Any] = {
        "tls": "mutual" if config.tls_client_ca else "on" if config.tls_cert else "off",
        "tokens": "on" if config.token_file or config.read_token_file else "off",
    }
    log(logging.INFO, "starting", **security)
    async with contextlib.AsyncExitStack() as stack:
        database = await asyncio.to_thread(open_database, config.store)
        stack.callback(database.close)
        reader = None
        if database.shared:
            reader = await asyncio.to_thread(open_database, config.store)
            stack.callback(reader.close)
        services = Services(config, database, reader)
        stack.push_async_callback(services.close)
        listener = Listener(services)
        await listener.start()
        metrics_address = None
        try:
            if config.metrics.lower() != "off":
                monitor = monitoring.serving(
                    config.metrics, services.metrics, lambda: listener.is_serving
                )
                metrics_address = stack.enter_context(monitor)
        finally:
            # Pushed last so as to run first: /readyz must still answer during the drain.
            stack.push_async_callback(listener.drain)
        log(logging.INFO, "warming the kernels", store=database.location)
        await asyncio.to_thread(services.executor.warm)

        device = services.executor.device
        version = importlib.metadata.version("bnserve")
        services.metrics.build[version, device, database.kind] = 1
        stack.callback(asyncio.create_task(services.housekeep()).cancel)
        listener.open()
        log(
            logging.INFO,
            "serving",
            address=listener.address,
            direct=listener.direct_address or "off",
            http=listener.http_address or "off",
            metrics=metrics_address or "off",
            **security,
            store=database.location,
            device=device,
            memory_budget=services.budget.total,
            version=version,
        )
        yield Server(
            listener.address,
            metrics_address,
            database.location,
            listener.http_address,
            listener.reload,
        )
        log(logging.INFO, "draining")
    log(logging.INFO, "stopped")
