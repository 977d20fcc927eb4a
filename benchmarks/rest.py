"""Inference over HTTP against NVIDIA Triton's, with tritonclient's HTTP client for both.

Each call goes from an ordinary array to an ordinary array. The servers take turns in each cell.
With one client the ratio is of median latencies, and with eight it is of throughputs.
"""

import argparse
import contextlib
import itertools
import math
import subprocess
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks import report
from benchmarks.remote import load
from benchmarks.service import SHAPES, Contender, Runs
from testing.servers import ServerProcess

FORMS = {"binary": SHAPES[:4], "JSON": SHAPES[:2]}
"""The shapes that fit the default limit on a message in each form."""
HEADER = "Form", "Clients", "Size", "bnserve: median, p99, rate", "Triton", "Ratio"


def measure(form: str, address: str, options: argparse.Namespace) -> Iterator[list[object]]:
    command = [options.triton, "-m", "benchmarks.remote.rest", form]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        contenders = [
            Contender(stack.enter_context(subprocess.Popen(one, **pipes)), trains=False)
            for one in ([*command, address], command)
        ]
        for clients, shape in itertools.product((1, 8), FORMS[form]):
            order = {"shape": shape, "clients": clients, "seconds": options.seconds}
            ours, theirs = Runs(), Runs()
            for _ in range(options.rounds):
                for contender, runs in zip(contenders, (ours, theirs), strict=True):
                    contender.run(runs, training=False, **order)
            ratio = ours.speed(clients) / theirs.speed(clients)
            yield [form, clients, report.size(4 * math.prod(shape)), ours, theirs, f"{ratio:.2f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--triton", required=True, help="the Python of an environment with nvidia-pytriton"
    )
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each server's turn")
    options = parser.parse_args()
    print(report.hardware("aiohttp"))
    with (
        tempfile.TemporaryDirectory() as folder,
        ServerProcess(folder, http="127.0.0.1:0") as server,
    ):
        with server.connect() as client:
            for channels in {shape[1] for shape in SHAPES}:
                bn = client.session("bench", str(channels), channels=channels)
                bn.set(mean=np.full(channels, load.MEAN), variance=np.full(channels, load.VARIANCE))
        rows = [
            row for form in options.forms for row in measure(form, server.http_address, options)
        ]
    print(report.table(HEADER, rows))


if __name__ == "__main__":
    main()
