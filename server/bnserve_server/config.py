"""Every option of the server. Each is also a flag of `bnserve serve` and a BNSERVE_* variable.

This module imports nothing heavy, so that the command line can list the options at once.
"""

# ruff: noqa: RUF009
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

MiB, GiB = 1 << 20, 1 << 30


def _option(default: Any, text: str, *, size: bool = False, least: float = 0) -> Any:
    metadata = {"help": text, "size": size, "least": least}
    return field(default=default, metadata=metadata)


def _limit(default: Any, text: str, *, size: bool = False, least: float = 1) -> Any:
    return _option(default, text, size=size, least=least)


@dataclass(frozen=True, kw_only=True)
class Config:
    listen: str = _option("127.0.0.1:50051", "HOST:PORT or unix:PATH for gRPC.")
    direct: str | None = _option(
        None,
        "HOST:PORT for the direct channel, which is faster than gRPC, or 'off'. By default a "
        "server on loopback picks a loopback port, and any other opens none.",
    )
    http: str = _option("off", "HOST:PORT for inference over HTTP, or 'off'.")
    metrics: str = _option(
        "127.0.0.1:9464", "HOST:PORT for /metrics, /healthz and /readyz, or 'off'."
    )
    store: str | None = _option(
        None, "A SQLite file or a postgresql:// URL. By default, in your data folder."
    )
    device: Literal["auto", "cpu", "cuda"] = _option("auto", "Where kernels run.")
    threads: int | None = _option(
        None, "Kernel threads. By default, the CPUs that the process may use.", least=1
    )
    layer_labels: bool = _option(False, "Label metrics by layer as well as by model.")

    tls_cert: Path | None = _option(None, "The server's certificate chain, in PEM.")
    tls_key: Path | None = _option(None, "Its private key, in PEM.")
    tls_client_ca: Path | None = _option(
        None, "Require client certificates signed by this authority."
    )
    token_file: Path | None = _option(
        None, "Read-write tokens, one a line, each with any name=, models= and max-bytes=."
    )
    read_token_file: Path | None = _option(None, "Read-only tokens, in the same form.")
    insecure: bool = _option(
        False, "Listen beyond loopback without TLS and a token or client certificates."
    )

    memory_budget: int | None = _limit(
        None,
        "Memory for calls, kept inputs, cached state and shared memory. By default, half of what "
        "the process may use beyond its own 384 MiB.",
        size=True,
        least=MiB,
    )
    device_budget: int | None = _limit(
        None, "GPU memory. By default, half of the card's.", size=True, least=MiB
    )
    max_tensor_bytes: int = _limit(4 * GiB, "One tensor.", size=True)
    max_message_bytes: int = _limit(
        32 * MiB, "One unary message or frame.", size=True, least=4 * MiB
    )
    max_rank: int = _limit(32, "Axes of a tensor.")
    max_channels: int = _limit(1 << 24, "Channels of a session or call.")
    max_name_bytes: int = _limit(256, "A model, layer, snapshot, group or request id, in UTF-8.")
    max_sessions: int = _limit(1_000_000, "Sessions in the store.")
    max_snapshots: int = _limit(10_000, "Snapshots in the store.")
    max_stored_bytes: int = _limit(64 * GiB, "Sessions and snapshots in the store.", size=True)
    max_receipt_bytes: int = _limit(
        GiB, "What the store keeps to answer retries.", size=True, least=MiB
    )
    max_history: int = _limit(100, "Entries in the history of one model.")
    max_history_bytes: int = _limit(
        GiB, "All history, with what it keeps for undo.", size=True, least=0
    )
    max_sync_groups: int = _limit(1024, "Sync rounds that wait at once.")
    max_sync_size: int = _limit(1024, "Ranks in a sync group.")
    max_streams: int = _limit(4096, "Open streams and unary calls.")
    max_model_labels: int = _limit(100, "Models, or layers, that get a metric label of their own.")
    stall_seconds: float = _limit(
        30.0, "How long a call may wait on its client, for memory or for the database.", least=0.01
    )
    retention_seconds: float = _limit(
        600.0, "How long request ids, sync results and unary calls' kept inputs last.", least=0.01
    )
    max_staleness: float = _limit(
        1.0, "Seconds for which a replica may serve its cache while the database is away.", least=0
    )
    slow_call_seconds: float = _limit(
        1.0, "How long a call may take before it is logged as slow.", least=0
    )
    drain_seconds: float = _limit(20.0, "How long calls get to finish at shutdown.", least=0)
