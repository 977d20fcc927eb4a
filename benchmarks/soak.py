"""The fault suite at full length: prints its figures, and fails if a promise is broken.

python -m benchmarks.soak [PART ...] [--scale 0.1] [--seed 1]
"""

import argparse
import contextlib
import itertools
import logging
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

import bnserve
from benchmarks import report
from bnserve_protos import v1 as pb
from testing.clients import TRANSPORTS
from testing.faults import bad_clients, fuzzer, history, raw, suite, workload
from testing.faults.raw import MiB
from testing.postgres import Cluster, find_programs
from testing.servers import ServerProcess, wait_until

Figure = tuple[str, str, bool]
"""What was measured, its value in words, and whether the promise held."""

BUDGET = 256 * MiB
ROUND_BYTES = 64 << 10
"""Roughly what one round of the workload adds to the history."""
CHANNELS = 64
BATCH = np.random.default_rng(0).random((16, CHANNELS), np.float32)  # 4 KiB


def kills(folder: Path, scale: float, seed: int) -> Iterator[Figure]:
    with suite.make_server(folder) as server:
        yield from _checked(*suite.run([server], _scaled(200, scale), seed=seed))


def replicas(folder: Path, scale: float, seed: int) -> Iterator[Figure]:
    faults = [fault for fault in suite.FAULTS if fault != "fill"]
    with Cluster(find_programs()) as cluster:
        store = cluster.create()
        with (
            suite.make_server(folder / "one", store=store) as one,
            suite.make_server(folder / "other", store=store) as other,
        ):
            outcome = suite.run([one, other], _scaled(30, scale), faults=faults, seed=seed)
    yield from _checked(*outcome)


def _checked(recorded: history.History, tally: Counter[str]) -> Iterator[Figure]:
    found = history.violations(recorded)
    yield "Faults", ", ".join(f"{tally[fault]} × {fault}" for fault in suite.FAULTS), True
    yield "Programs that exited or got a signal", f"{len(recorded.ledgers):,}", True
    yield "Acknowledged writes", f"{tally['writes']:,}", tally["writes"] > 0
    yield "Tagged samples that had to count", f"{tally['promised']:,}", tally["promised"] > 0
    yield "Those from before a replacement", f"{tally['replaced']:,}", tally["replaced"] > 0
    yield "Lost, applied twice, stale, torn or wrong, and errors", _problems(found), not found


def frames(folder: Path, scale: float, seed: int) -> Iterator[Figure]:
    frame = np.random.default_rng(seed).integers(0, 256, (4, 84, 84), np.uint8)
    with ServerProcess(folder) as server, server.connect() as client:
        bn = client.session("agent", channels=frame.shape, convention="running")
        seconds, began, peak = _scaled(60, scale), time.monotonic(), 0
        while time.monotonic() < began + seconds:
            version = bn.forward(frame, update=True).version
            peak = max(peak, server.store_bytes())
    value = f"{report.size(peak)} at its largest, over {version:,} updates"
    yield f"The store in {seconds} s of remote updates on {frame.shape}", value, peak < 25 * MiB


def malformed(folder: Path, scale: float, seed: int) -> Iterator[Figure]:
    with ServerProcess(folder, **fuzzer.FLAGS) as server:
        found, codes = fuzzer.run(server, _scaled(100_000, scale), seed)
    yield "Messages refused", f"{fuzzer.refused(codes):,} of {codes.total():,} sent", True
    yield "Crashes, hangs, other codes and changes", _problems(found), not found


def memory(folder: Path, scale: float, seed: int) -> Iterator[Figure]:
    """The default budget is half of what an idle server leaves, so twice it must be enough."""
    for name, nbytes in (("stream", 64 * MiB), ("shared_memory", 64 * MiB), ("unary", 16 * MiB)):
        clients = _scaled(10 * BUDGET // nbytes, scale)
        with ServerProcess(folder / name, memory_budget=BUDGET) as server:
            idle = server.memory()
            outcomes = bad_clients.overload(server, TRANSPORTS[name], clients, nbytes)
            growth = server.memory("VmHWM") - idle
        yield (
            f"{clients} clients × {report.size(nbytes)}, {name}",
            f"{outcomes['right']} served, {outcomes['refused']} refused; peak of "
            f"{report.size(growth)} over the idle {report.size(idle)}",
            growth < 2 * BUDGET and outcomes["right"] > 0 and not outcomes["wrong"],
        )

    (tokens := folder / "tokens").write_text("a-token")
    with ServerProcess(folder / "flood", memory_budget=BUDGET, token_file=tokens) as server:
        idle = server.memory()
        codes = bad_clients.flood(server, 8, _scaled(120, scale), 30 * MiB)
        growth = server.memory("VmHWM") - idle
    yield (
        f"{codes.total()} messages of 30 MiB with no token",
        f"peak of {report.size(growth)} over idle",
        growth < 30 * MiB and set(codes) == {"UNAUTHENTICATED"},
    )


def crowd(folder: Path, scale: float, seed: int) -> Iterator[Figure]:
    """Two servers take turns, so that the machine's noise falls on both."""
    count = _scaled(1000, scale)
    with contextlib.ExitStack() as stack:
        quiet, crowded = (
            stack.enter_context(ServerProcess(folder / name, stall_seconds=600))
            for name in ("quiet", "crowded")
        )
        stack.enter_context(bad_clients.idle_streams(crowded, count))
        for kind in ("grpc", "tcp"):
            stack.enter_context(bad_clients.stalled_sender(crowded, kind))
            stack.enter_context(bad_clients.stalled_reader(crowded, kind))
        for transport in ("stream", "shared_memory"):
            with contextlib.ExitStack() as clients:
                sessions = [
                    clients.enter_context(TRANSPORTS[transport](server.address)).session(
                        "m", channels=CHANNELS
                    )
                    for server in (quiet, crowded)
                ]
                what = (
                    f"{transport}, beside {count:,} idle streams, and stalled senders and readers"
                )
                yield from _compared(what, [[bn] for bn in sessions], most=2)
        assert crowded.metric("bnserve_open_streams") >= count + 4


def sessions(folder: Path, scale: float, seed: int) -> Iterator[Figure]:
    count, rng = _scaled(100, scale) * 1000, random.Random(seed)
    with ServerProcess(folder / "few") as few, ServerProcess(folder / "many") as many:
        names = [_populate(few, 1, 10), _populate(many, count // 1000, 1000)]
        starts = [[_seconds(server.restart) for server in (few, many)] for _ in range(3)]
        small, large = map(statistics.median, zip(*starts, strict=True))
        yield (
            f"Start-up with {count:,} sessions",
            f"{report.duration(large)}, against {report.duration(small)} with 10",
            large <= 3,
        )
        with few.connect() as one, many.connect() as other:
            handles = [
                [client.session(*name) for name in rng.choices(listed, k=1000)]
                for client, listed in zip((one, other), names, strict=True)
            ]
            yield from _compared(f"among {count:,} sessions and not 10", handles, most=1.25)


def endurance(folder: Path, scale: float, seed: int) -> Iterator[Figure]:
    """A round a second. Receipts and history hold a fifteenth of the run, so they can level off."""
    rounds, rng, samples = _scaled(900, scale), random.Random(seed), []
    limits = {"retention_seconds": rounds / 15, "max_history_bytes": rounds * ROUND_BYTES // 15}
    with ServerProcess(folder, memory_budget=BUDGET, **limits) as server:
        began = time.monotonic()
        for done in range(1, rounds + 1):
            workload.one_round(server, rng)
            # This keeps the budget full. Otherwise memory would follow the machine's load, which
            # decides how many of the round's cancelled calls finish in time to keep their input.
            workload.keep_inputs(server, 8)
            wait_until(lambda: server.metric("bnserve_open_streams") == raw.reserved(server) == 0)
            time.sleep(max(began + done - time.monotonic(), 0))
            samples.append((server.memory(), server.descriptors(), server.store_bytes()))
        errors = [event for event in server.events() if event["level"] == "error"]
    yield "Length", f"{time.monotonic() - began:.0f} s", True
    thirds = [np.median(third, axis=0) for third in np.array_split(samples, 3)]
    columns = ("Memory", report.size), ("Descriptors", "{:.0f}".format), ("Store", report.size)
    for (name, words), levels in zip(columns, np.transpose(thirds), strict=True):
        value = " → ".join(map(words, levels))
        yield f"{name}, median of each third", value, levels[2] <= 1.05 * levels[1]
    yield "Errors logged", _problems(errors), not errors


PARTS = {
    part.__name__: part
    for part in (kills, replicas, frames, malformed, memory, crowd, sessions, endurance)
}


def _scaled(count: int, scale: float) -> int:
    return max(round(count * scale), 3)


def _problems(found: Sequence[object]) -> str:
    return "\n".join([str(len(found)), *list(dict.fromkeys(map(str, found)))[:40]])


def _seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _populate(server: ServerProcess, models: int, layers: int) -> list[tuple[str, str]]:
    settings = {"channels": {"sizes": [CHANNELS]}}
    request = pb.SetModelRequest(
        layers=[{"name": f"l{n}", "settings": settings} for n in range(layers)]
    )
    with raw.stream(server) as stream:
        for model in range(models):
            request.model.model = f"m{model}"
            assert len(stream.ask(pb.Call(set_model=request)).set_model.sessions) == layers
    return [(f"m{model}", f"l{layer}") for model in range(models) for layer in range(layers)]


def _compared(what: str, sides: list[list[bnserve.Session]], most: float) -> Iterator[Figure]:
    """Median latency on the second side's sessions against the first's, in alternating runs."""
    for name, training in (("Training", True), ("Inference", False)):
        # Every session's first inference calls cost more, as they all feed its drift score.
        for _, bn in itertools.product(range(1 if training else 20), itertools.chain(*sides)):
            bn.forward(BATCH, training=training)
        turns, times = [itertools.cycle(side) for side in sides], ([], [])
        for _, side, _ in itertools.product(range(30), range(2), range(100)):
            bn, began = next(turns[side]), time.perf_counter()
            bn.forward(BATCH, training=training)
            times[side].append(time.perf_counter() - began)
        usual, tested = map(statistics.median, times)
        value = f"{report.duration(tested)} against {report.duration(usual)}: {tested / usual:.2f}×"
        yield f"{name}, {what}", value, tested <= most * usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; or all")
    parser.add_argument("--scale", type=float, default=1.0, help="of the full counts and length")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    logging.getLogger("bnserve").setLevel(logging.ERROR)  # Clients warn of each long restart.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    print(report.hardware("grpcio"))
    broken = 0
    for name in options.parts or PARTS:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            for what, value, held in PARTS[name](Path(folder), options.scale, options.seed):
                print(f"  {what}: {value}{'' if held else '  ← BROKEN'}", flush=True)
                broken += not held
    sys.exit(f"\n{broken} of these figures break a promise" if broken else 0)


if __name__ == "__main__":
    main()
