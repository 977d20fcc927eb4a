"""The CPU kernels against PyTorch, oneDNN and ONNX Runtime, beside a threaded copy.

python -m benchmarks.kernels                      every cell
python -m benchmarks.kernels backward 'NHWC float(16|32)'     those that match every pattern
"""

import os
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch

import bnserve_kernels as kernels
from benchmarks import cells, report, timing
from benchmarks.cells import MIB, OPERATIONS, Tensor
from benchmarks.contenders import OURS, Contender, Problem, contenders, threaded_copy
from bnserve_kernels.arrays import FLOATS, Array
from testing import reference

ABOVE_CACHE = 64 * MIB
NEAR_THE_COPY = 0.8


@dataclass
class Result:
    operation: str
    tensor: Tensor
    ours: float
    peer: str
    peers_time: float
    copy: float

    @property
    def speedup(self) -> float:
        return self.peers_time / self.ours

    @property
    def share_of_copy(self) -> float:
        return (
            self.tensor.traffic(self.operation) / self.ours / (2 * self.tensor.nbytes / self.copy)
        )

    @property
    def is_far_from_copy(self) -> bool:
        return self.tensor.nbytes >= ABOVE_CACHE and self.share_of_copy < NEAR_THE_COPY

    def __str__(self) -> str:
        times = [report.duration(seconds) for seconds in (self.ours, self.peers_time, self.copy)]
        share = f"{self.share_of_copy:.0%} of its rate" if self.tensor.nbytes >= ABOVE_CACHE else ""
        return (
            f"{self.operation:9} {self.tensor!s:30} {report.size(self.tensor.nbytes):>8}"
            f" {times[0]:>8} {self.speedup:5.2f}× {self.peer:>12} {times[1]:>8}"
            f"  copy {times[2]:>8} {share}"
        )


def check(operation: str, problem: Problem, field: dict[str, Contender]) -> None:
    """Hold our last channel to the promised accuracy, and every peer's whole answer near ours."""
    answers = {name: entry.answer(entry.call()) for name, entry in field.items()}
    ours = answers.pop(OURS)
    x, dy = problem.x[:, -1:], problem.dy[:, -1:]
    scale, bias, mean, variance = (vector[-1:] for vector in problem.vectors(np.float64))
    if operation == "moments":
        np.testing.assert_allclose(ours[-1:], reference.moments(x).variance, rtol=1e-12)
    elif operation == "backward":
        expected = reference.backward(x, dy, mean, variance, scale=scale)
        reference.assert_within(ours[:, -1:], expected.dx, expected.tolerance)
    else:
        expected = reference.forward(x, scale=scale, bias=bias)
        reference.assert_within(ours[:, -1:], expected.y, expected.tolerance)
    ours = _sample(ours)
    for name, answer in answers.items():
        np.testing.assert_allclose(_sample(answer), ours, rtol=0.1, atol=0.1, err_msg=name)


def _sample(array: Array) -> Array:
    where = np.random.default_rng(0).integers(array.size, size=20_000)
    return array[np.unravel_index(where, array.shape)].astype(np.float64)


def measure(tensor: Tensor, operations: Sequence[str], rounds: int = 5) -> Iterator[Result]:
    problem = Problem(tensor)
    libraries, settle = contenders(problem), timing.wait_for_idle_threads
    for operation in operations:
        field = {name: offer[operation] for name, offer in libraries.items() if operation in offer}
        check(operation, problem, field)
        peers = {name: entry.call for name, entry in field.items() if name != OURS}
        # A heat saves the minutes that the slowest peers would take over the final.
        heat = timing.race(peers, rounds=1, samples=1, settle=settle)
        final = {name: peers[name] for name in heat if heat[name] < 2 * min(heat.values())}
        final |= {OURS: field[OURS].call, "copy": threaded_copy(problem)}
        times = timing.race(final, rounds=rounds, samples=2, sample_seconds=0.0015, settle=settle)
        ours, copy = times.pop(OURS), times.pop("copy")
        peer = min(times, key=times.__getitem__)
        yield Result(operation, tensor, ours, peer, times[peer], copy)


def summary(results: Sequence[Result]) -> str:
    groups: dict[str, Callable[[Tensor], bool]] = {"all": lambda _: True}
    for name in ("NCHW", "NHWC", "NC", *map(str, FLOATS)):
        groups[name] = lambda tensor, name=name: name in str(tensor).split()  # type: ignore[misc]

    def row(name: str, chosen: Sequence[Result]) -> list[object]:
        speedups = [[r.speedup for r in chosen if test(r.tensor)] for test in groups.values()]
        shares = [r.share_of_copy for r in chosen if r.tensor.nbytes >= ABOVE_CACHE]
        return [
            name,
            len(chosen),
            *(f"{timing.geometric_mean(some):.2f}×" if some else "" for some in speedups),
            f"{statistics.median(speedups[0]):.2f}×",
            f"{min(speedups[0]):.2f}×",
            f"{min(shares):.0%} to {max(shares):.0%}" if shares else "",
        ]

    rows = {name: [r for r in results if r.operation == name] for name in OPERATIONS}
    return report.table(
        ["operation", "cells", *groups, "median cell", "worst cell", "of the copy's rate"],
        [row(name, chosen) for name, chosen in (rows | {"all": list(results)}).items() if chosen],
    )


def shortfalls(results: Sequence[Result]) -> str:
    """Time again, for longer, the cells that a peer won or that were far from the copy's rate."""
    short = [r for r in results if r.speedup < 1 or r.is_far_from_copy]
    pairs = [(r, next(measure(r.tensor, [r.operation], rounds=9))) for r in short]
    lost = [(first, again) for first, again in pairs if first.speedup < 1]
    far = [(first, again) for first, again in pairs if first.is_far_from_copy]
    large = sum(r.tensor.nbytes >= ABOVE_CACHE for r in results)
    parts = [
        f"{len(lost)} of {len(results)} cells were below 1×,"
        f" and {sum(again.speedup < 1 for _, again in lost)} of those were when timed again.",
        report.table(
            ["cell", "speed-up", "timed again"],
            [
                [f"{a.operation} {a.tensor}", f"{a.speedup:.2f}×", f"{b.speedup:.2f}×"]
                for a, b in lost
            ],
        ),
        f"{large - len(far)} of the {large} cells above the cache size reached {NEAR_THE_COPY:.0%}"
        f" of the copy's rate, and {sum(not again.is_far_from_copy for _, again in far)} more did"
        " when timed again.",
        report.table(
            ["cell", "of the copy's rate", "timed again"],
            [
                [f"{a.operation} {a.tensor}", f"{a.share_of_copy:.0%}", f"{b.share_of_copy:.0%}"]
                for a, b in far
            ],
        ),
    ]
    return "\n\n".join(parts)


def draw(path: Path, results: Sequence[Result]) -> None:
    panels: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for result in results:
        series = panels.setdefault(result.operation, {}).setdefault(result.tensor.layout, [])
        series.append((result.tensor.nbytes, result.speedup))
    report.ratio_chart(path, "CPU kernels: speed-up over the fastest peer of each cell", panels)


def main() -> None:
    parser = cells.parser(__doc__)
    parser.add_argument("--min-kib", type=float, default=0)
    parser.add_argument("--max-kib", type=float, default=float("inf"))
    parser.add_argument("--chart", type=Path, default=Path("build/kernels.png"))
    arguments = parser.parse_args()
    timing.restart_with_warm_allocator()
    torch.set_num_threads(kernels.get_threads())

    results = []
    for tensor in cells.tensors(arguments.seed):
        operations = [
            operation
            for operation in OPERATIONS
            if all(re.search(pattern, f"{operation} {tensor}") for pattern in arguments.patterns)
        ]
        if operations and arguments.min_kib <= tensor.nbytes / 1024 <= arguments.max_kib:
            for result in measure(tensor, operations):
                print(result, flush=True)
                results.append(result)
    if not results:
        parser.error("no cell matches")
    print(f"\n{summary(results)}\n", flush=True)
    print(shortfalls(results), report.hardware("numba", "torch", "onnxruntime"), sep="\n\n")
    draw(arguments.chart, results)
    print(f"Chart: {arguments.chart}")


if __name__ == "__main__":
    main()
