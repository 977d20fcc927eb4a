"""What one call costs a replica and its PostgreSQL, and what that comes to for 100 replicas.

python -m benchmarks.sizing
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import bnserve
from benchmarks import report
from testing.postgres import Cluster, find_programs, query
from testing.servers import ServerProcess

REPLICAS = 100
LOAD = 0.6
"""Of one core, which is where the autoscaler holds a replica."""
CHANNELS = 64
LAYERS = 200
_REFRESH = "Refresh of a cached session, with its call"

Work = Callable[[], int]
"""Makes some calls, and says how many."""


class Cost(NamedTuple):
    """Seconds, but for `log`, which is bytes of PostgreSQL's write-ahead log."""

    wall: float
    replica: float
    database: float
    log: float
    drift: float
    commit: float


class Meter:
    def __init__(self, server: ServerProcess, url: str, seconds: float) -> None:
        self._server, self._url, self._seconds = server, url, seconds
        backends = "SELECT pid FROM pg_stat_activity WHERE application_name = 'bnserve'"
        self._backends = [pid for (pid,) in query(url, backends)]

    def per_call(self, work: Work) -> Cost:
        """Warm for a second, which also gets past a session's first drift samples."""
        self._repeat(work, 1.0)
        before = self._read()
        calls = self._repeat(work, self._seconds)
        return Cost(*(np.subtract(self._read(), before) / calls))

    def _repeat(self, work: Work, seconds: float) -> int:
        calls, deadline = 0, time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            calls += work()
        return calls

    def _read(self) -> Cost:
        [(log,)] = query(self._url, "SELECT pg_current_wal_lsn() - '0/0'")
        return Cost(
            time.perf_counter(),
            _cpu_seconds(self._server.pid),
            sum(map(_cpu_seconds, self._backends)),
            float(log),
            self._server.metric("bnserve_drift_seconds_total"),
            self._server.metric("bnserve_phase_seconds_sum", phase="commit"),
        )


def _cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def _workloads(client: bnserve.Client) -> Iterator[tuple[str, Work]]:
    layers = [client.session("net", str(index), channels=CHANNELS) for index in range(LAYERS)]
    small, medium, large = (
        np.random.default_rng(0).normal(size=(16, CHANNELS, width)).astype(np.float32)
        for width in (1, 32, 768)
    )
    for layer in layers:
        layer.observe(small)
    bn = layers[0]

    def single(call: Callable[[], object]) -> Work:
        return lambda: len([call()])

    def streamed(training: bool) -> Work:
        return lambda: len([*bn.stream([small] * 500, training=training)])

    def refresh() -> int:
        """After a second, a cached session is read from the store again. This includes the call."""
        time.sleep(1.0)
        return len([layer.state() for layer in layers])

    yield "Inference, 4 KiB, streamed", streamed(training=False)
    for x in (small, medium, large):
        yield f"Inference, {report.size(x.nbytes)}", single(lambda x=x: bn.forward(x))
    yield "Update, 4 KiB, streamed", streamed(training=True)
    yield "Update, 4 KiB", single(lambda: bn.forward(small, training=True, keep=False))
    yield (
        "Training step, 3 MiB",
        single(lambda: bn.backward(bn.forward(large, training=True), large)),
    )
    yield _REFRESH, refresh


def _print(costs: dict[str, Cost]) -> None:
    header = ["Call", "Replica CPU", "PostgreSQL CPU", "Log", "Drift's share"]
    header += [f"Calls/s, {REPLICAS} replicas", "PostgreSQL cores", "Log/s"]
    rows = []
    for name, cost in costs.items():
        rate = REPLICAS * LOAD / cost.replica
        row = [name, report.duration(cost.replica)]
        if name.startswith("Inference"):
            row += ["", "", f"{cost.drift / cost.replica:.1%}", _rounded(rate), "", ""]
        elif cost.commit:
            row += [report.duration(cost.database), report.size(cost.log), "", _rounded(rate)]
            row += [f"{rate * cost.database:.1f}", report.size(rate * cost.log)]
        else:
            row += [report.duration(cost.database), *[""] * 5]
        rows.append(row)
    print(report.table(header, rows))

    commit, refresh = costs["Update, 4 KiB"].commit, costs[_REFRESH]
    print(
        f"\nA transaction takes {report.duration(commit)}, so one model gets about "
        f"{_rounded(1 / commit)} a second from all replicas together, and a sync round over "
        f"{REPLICAS} replicas takes about {report.duration(REPLICAS * commit)}.\n"
        f"1,000 busy sessions take {1000 * refresh.replica:.0%} of a core on each replica, and "
        f"{1000 * REPLICAS * refresh.database:.1f} of PostgreSQL's cores for {REPLICAS} replicas."
    )


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.2g}'):,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each kind of call")
    seconds = parser.parse_args().seconds
    programs = find_programs() or sys.exit("needs PostgreSQL's initdb")
    with Cluster(programs) as cluster, tempfile.TemporaryDirectory() as folder:
        url = cluster.create()
        # Request ids expire within the run, so that deleting them is in the cost.
        with (
            ServerProcess(folder, store=url, retention_seconds=1) as server,
            server.connect(shared_memory=False) as client,
        ):
            meter, idle = Meter(server, url, seconds), server.memory()
            costs = {name: meter.per_call(work) for name, work in _workloads(client)}
    print(
        report.hardware("grpcio", "psycopg"),
        f"An idle replica takes {report.size(idle)}.\n",
        sep="\n",
    )
    _print(costs)


if __name__ == "__main__":
    main()
