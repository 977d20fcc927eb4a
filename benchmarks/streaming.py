"""`stream()` against one call at a time, and what a remote call costs beside a local one."""

import tempfile
from collections import deque
from pathlib import Path

import numpy as np

import bnserve
import bnserve_kernels
from benchmarks import report
from benchmarks.timing import race
from testing.servers import ServerProcess

BATCHES = 500


def streaming(clients: dict[str, bnserve.Client]) -> None:
    x, rows = np.random.default_rng(0).normal(size=(16, 64)).astype(np.float32), []
    for transport, client in clients.items():
        bn = client.session("streaming", channels=64)
        for training in (True, False):

            def singly(bn: bnserve.Session = bn, training: bool = training) -> None:
                for _ in range(BATCHES):
                    bn.forward(x, training=training)

            def streamed(bn: bnserve.Session = bn, training: bool = training) -> None:
                deque(bn.stream((x for _ in range(4 * BATCHES)), training=training), maxlen=0)

            seconds = race({"singly": singly, "streamed": streamed}, samples=1)
            one, many = seconds["singly"] / BATCHES, seconds["streamed"] / (4 * BATCHES)
            call = "training" if training else "inference"
            rows.append(
                (transport, call, f"{1 / one:.0f}/s", f"{1 / many:.0f}/s", f"{one / many:.1f}×")
            )
    print(report.table(("4 KiB batches", "Call", "One at a time", "stream()", "Ratio"), rows), "\n")


def remote_and_local(clients: dict[str, bnserve.Client]) -> None:
    rows = [_costs(clients, shape) for shape in ((16, 64), (4, 64, 56, 56), (128, 64, 57, 56))]
    print(report.table(("Inference", *list(rows[0])[1:]), (row.values() for row in rows)))


def _costs(clients: dict[str, bnserve.Client], shape: tuple[int, ...]) -> dict[str, str]:
    x, ones = np.ones(shape, np.float32), np.ones(64)
    near, far, by_grpc = (client.session("costs", channels=64) for client in clients.values())
    near.set(mean=ones, variance=ones)
    shared_x, shared_y = (near.client.empty(shape) for _ in "xy")
    shared_x[:] = x
    seconds = race(
        {
            "In process": lambda: bnserve_kernels.forward(x, mean=ones, variance=ones),
            "One host, no copy": lambda: near.forward(shared_x, out=shared_y),
            "One host": lambda: near.forward(x),
            "Direct TCP": lambda: far.forward(x),
            "gRPC": lambda: by_grpc.forward(x),
        },
        sample_seconds=0.05,
    )
    return {"size": report.size(x.nbytes)} | {
        name: report.duration(s) for name, s in seconds.items()
    }


def main() -> None:
    print(report.hardware("grpcio"), "\n")
    Path("build").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir="build") as folder,
        ServerProcess(folder) as server,
        server.connect() as near,
        server.connect(shared_memory=False) as far,
        server.connect(direct=False) as by_grpc,
    ):
        clients = {"One host": near, "Direct TCP": far, "gRPC": by_grpc}
        streaming(clients)
        remote_and_local(clients)


if __name__ == "__main__":
    main()
