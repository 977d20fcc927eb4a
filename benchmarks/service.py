"""The service against NVIDIA Triton and PyTorch RPC, over TCP and on one host.

Each call goes from an ordinary array to an ordinary array. The contenders take turns in each cell.
With one client the ratio is of median latencies, and with eight it is of throughputs.
All keep malloc's defaults: if none gave memory back, together they would need over 24 GiB.
"""

import argparse
import contextlib
import itertools
import json
import math
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.timing import geometric_mean

SHAPES = [(1, 16, 8, 8), (8, 64, 8, 8), (4, 64, 56, 56), (32, 64, 56, 56), (128, 64, 57, 56)]
TRANSPORTS = {
    "tcp": {"direct": "Over TCP", "stream": "Over TCP, through gRPC alone"},
    "host": {"shared_memory": "On one host"},
}
"""For each way that the peers connect, our own channels that are timed beside them."""
HEADER = (
    "Call",
    "Clients",
    "Size",
    "bnserve: median, p99, rate",
    "Fastest peer",
    "Its figures",
    "Ratio",
)


@dataclass
class Runs:
    latencies: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return float(np.median(self.rates))

    def speed(self, clients: int) -> float:
        return 1 / float(np.median(self.latencies)) if clients == 1 else self.rate

    def __str__(self) -> str:
        median, p99 = map(report.duration, np.percentile(self.latencies, [50, 99]))
        return f"{median}, {p99}, {self.rate:.{0 if self.rate > 20 else 1}f}/s"


class Contender:
    def __init__(self, process: subprocess.Popen[str], trains: bool) -> None:
        self._process, self.trains = process, trains
        self._answer()

    def run(self, runs: Runs, **order: object) -> None:
        print(json.dumps(order), file=self._process.stdin, flush=True)
        answer = self._answer()
        runs.latencies += answer["latencies"]
        runs.rates.append(len(answer["latencies"]) / answer["seconds"])

    def _answer(self) -> dict:
        return json.loads(
            self._process.stdout.readline() or sys.exit(f"{self._process.args} failed")
        )


@contextlib.contextmanager
def contenders(transport: str, triton_python: str | None) -> Iterator[dict[str, Contender]]:
    """Only ours, without an environment for Triton."""
    commands = {ours: (sys.executable, "ours", ours) for ours in TRANSPORTS[transport]}
    if triton_python:
        commands["PyTorch RPC"] = (sys.executable, "torch_rpc", transport)
        commands["Triton"] = (triton_python, "triton", transport, "unary")
        commands["Triton, stream"] = (triton_python, "triton", transport, "stream")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                subprocess.Popen([python, "-m", f"benchmarks.remote.{module}", *rest], **pipes)
            )
            for name, (python, module, *rest) in commands.items()
        }
        yield {
            name: Contender(process, "Triton" not in name) for name, process in processes.items()
        }


def measure(transport: str, options: argparse.Namespace) -> dict[str, dict[str, report.Points]]:
    """Print a table for each of our channels, and return their ratios by title and kind of cell."""
    titles = TRANSPORTS[transport]
    rows = {title: [] for title in titles.values()}
    ratios = {title: defaultdict(list) for title in titles.values()}
    cells = itertools.product(options.operations, options.clients, options.sizes)
    with contenders(transport, options.triton) as everyone:
        for operation, clients, size in cells:
            shape, training = SHAPES[size], operation == "training"
            runs = {name: Runs() for name, one in everyone.items() if one.trains or not training}
            for _, name in itertools.product(range(options.rounds), runs):
                everyone[name].run(
                    runs[name],
                    shape=shape,
                    training=training,
                    clients=clients,
                    seconds=options.seconds,
                )
            nbytes, kind = (
                4 * math.prod(shape),
                f"{operation}, {clients} client{'s' * (clients > 1)}",
            )
            for title, ours in [(title, runs.pop(name)) for name, title in titles.items()]:
                rows[title].append([operation, clients, report.size(nbytes), ours, "", "", ""])
                if runs:
                    peer = max(runs, key=lambda name: runs[name].speed(clients))
                    ratio = ours.speed(clients) / runs[peer].speed(clients)
                    rows[title][-1][4:] = peer, runs[peer], f"{ratio:.2f}×"
                    ratios[title][kind].append((nbytes, ratio))
    for title in rows:
        print(f"\n{title}\n\n{report.table(HEADER, rows[title])}", flush=True)
        if every := [ratio for points in ratios[title].values() for _, ratio in points]:
            print(f"\nGeometric mean {geometric_mean(every):.2f}×, lowest {min(every):.2f}×")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--triton", help="the Python of an environment with nvidia-pytriton")
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=list(TRANSPORTS))
    operations = ["inference", "training"]
    parser.add_argument("--operations", nargs="+", choices=operations, default=operations)
    parser.add_argument("--clients", nargs="+", type=int, choices=range(1, 9), default=[1, 8])
    sizes = range(len(SHAPES))
    parser.add_argument("--sizes", nargs="+", type=int, choices=sizes, default=sizes)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each contender's turn")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    Path("build").mkdir(exist_ok=True)
    print(report.hardware("grpcio", "torch"))
    panels = {}
    for transport in options.transports:
        panels |= measure(transport, options)
    if options.chart:
        report.ratio_chart(options.chart, "The service: speed over the fastest peer", panels)


if __name__ == "__main__":
    main()
