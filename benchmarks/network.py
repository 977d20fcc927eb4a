"""What a network costs: a long round trip, a proxy, and a direct port that is out of reach."""

import contextlib
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import bnserve
from benchmarks import report
from testing.faults.proxy import Proxy
from testing.servers import ServerProcess, free_port

SMALL, LARGE = np.ones((16, 64), np.float32), np.ones((64, 64, 4096), np.float32)


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def first_and_later(server: ServerProcess, port: str, **options: bool) -> list[str]:
    """Time a new client's calls through a proxy, whose direct port is "closed" or "silent"."""
    with Proxy(server, direct=True) as proxy, contextlib.ExitStack() as stack:
        place = proxy.block_direct()
        if port == "silent":
            stack.enter_context(socket.create_server(place))
        client = stack.enter_context(bnserve.connect(proxy.address, **options))
        first, *later = (seconds(lambda: client.moments(SMALL)) for _ in range(300))
    return [report.duration(first), report.duration(statistics.median(later))]


def far_away(server: ServerProcess, direct: bool) -> str:
    """Time a Forward over a round trip of 40 ms, once gRPC has found its window."""
    with (
        Proxy(server, direct=True, delay=0.02) as proxy,
        bnserve.connect(proxy.address, direct=direct) as client,
    ):
        times = [seconds(lambda: client.forward(LARGE, keep=False)) for _ in range(5)]
    return f"{LARGE.nbytes / 2**20 / statistics.median(times[2:]):.0f} MiB/s"


def main() -> None:
    print(report.hardware("grpcio"), "\n")
    Path("build").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir="build") as folder,
        ServerProcess(folder, direct=f"127.0.0.1:{free_port()}") as server,
    ):
        first_and_later(server, "closed", direct=False)
        rows = [
            ["Never tried", *first_and_later(server, "closed", direct=False)],
            ["Closed", *first_and_later(server, "closed")],
            ["Silent", *first_and_later(server, "silent")],
        ]
        print(report.table(("Direct port", "First call", "Later calls"), rows), "\n")
        rates = [far_away(server, direct) for direct in (False, True)]
        print(report.table(("Round trip", "gRPC", "Direct TCP"), [["40 ms", *rates]]))


if __name__ == "__main__":
    main()
