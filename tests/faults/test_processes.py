"""Servers and clients that are stopped, killed or forked."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from testing.faults import bad_clients, raw, workload
from testing.faults.raw import MiB
from testing.servers import ServerProcess, wait_until

BOTH_TRANSPORTS = pytest.mark.parametrize("shared", [False, True], ids=["socket", "shared memory"])

WAITING_RANK = """
import sys, numpy as np, bnserve
address, model, shared = sys.argv[1:]
bn = bnserve.connect(address, shared_memory=shared == "True").session(model)
bn.forward(np.ones((1 << 21, 2), np.float32), training=True, sync=bnserve.Sync("g", 0, 0, 2))
"""
TRAINER = """
import sys, numpy as np, bnserve
address, model, shared = sys.argv[1:]
bn = bnserve.connect(address, shared_memory=shared == "True").session(model)
x = np.resize(np.float32([[9], [9], [11], [11]]), (1 << 21, 2))
results = list(bn.stream([x] * 40, training=True))
input()
"""
FORKER = """
import os, signal, sys, numpy as np, bnserve, bnserve_kernels
address, model = sys.argv[1:]
x = np.resize(np.float32([[9], [11]]), (1 << 16, 1))
client = bnserve.connect(address, timeout=20)
bn = client.session(model, channels=1)
result = bn.forward(x, training=True)
bnserve_kernels.moments(x)

if (child := os.fork()) == 0:
    signal.alarm(60)
    for call in (bn.state, lambda: bn.backward(result, x), lambda: list(bn.stream([x]))):
        try:
            call()
        except bnserve.FailedPrecondition as error:
            print(error.reason)
    client.close()
    print(bnserve_kernels.moments(x).mean[0])
    with bnserve.connect(address, timeout=20) as own:
        print(len(list(own.session(model).stream([x] * 50, training=True))), flush=True)
    os._exit(0)

for _ in range(50):
    bn.backward(bn.forward(x, training=True), x)
status = os.waitpid(child, 0)[1]
print(status, bn.state().batches)
"""


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("own")) as server:
        yield server


def commits(server):
    return server.metric("bnserve_phase_seconds_count", phase="commit")


def own_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def footprint(server):
    maps = Path(f"/proc/{server.pid}/maps").read_text()
    return {
        "descriptors": server.descriptors(),
        "segments": maps.count("memfd:bnserve"),
        "reserved": raw.reserved(server),
        "kept": server.metric("bnserve_kept_inputs"),
        "streams": server.metric("bnserve_open_streams"),
    }


def test_sigterm_lets_calls_finish_and_takes_no_new_ones(start_server):
    server, x = start_server(), bad_clients.ramp(8 * MiB).tobytes()
    with server.connect() as client, raw.channel(server) as channel:
        bn = client.session("m", channels=2)
        with bad_clients.stalled_sender(server, session={"model": "m"}, training=True) as in_flight:
            wait_until(lambda: raw.reserved(server) >= 8 * MiB)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.events("draining"))
            late = channel.unary_unary("/bnserve.v1.SessionService/ListModels")
            wait_until(lambda: late.future(b"").code() == grpc.StatusCode.UNAVAILABLE)

            in_flight.send_chunks(x[4 * MiB :])
            assert in_flight.replies(1)[0].forward.update.version == 1
        assert server.process.wait(60) == 0
        assert not Path(f"{server.options['store']}-wal").exists()

        server.start()
        assert bn.state().mean == pytest.approx([1, 1])


@BOTH_TRANSPORTS
@pytest.mark.parametrize("script", [TRAINER, WAITING_RANK], ids=["training", "waiting"])
def test_a_killed_client_leaves_nothing_behind(own_server, model, script, shared):
    with own_server.connect(shared_memory=False) as client:
        bn = client.session(model, channels=2, averaging="pooled")
        wait_until(lambda: own_server.metric("bnserve_open_streams") == 1)
        before, earlier = footprint(own_server), commits(own_server)
        arguments = own_server.address, model, str(shared)
        with subprocess.Popen(
            [sys.executable, "-c", script, *arguments], stdin=subprocess.PIPE
        ) as doomed:
            try:
                wait_until(lambda: commits(own_server) > earlier + 3 * (script is TRAINER))
            finally:
                doomed.kill()

        wait_until(lambda: all(now <= before[name] for name, now in footprint(own_server).items()))
        state = bn.state()
    assert state.count == state.version << 21
    assert state.mean == pytest.approx([10 * (script is TRAINER)] * 2)
    assert [event for event in own_server.events() if event["level"] == "error"] == []


def test_cancelled_calls_leave_nothing_behind(own_server):
    chance = random.Random(0)
    wait_until(lambda: own_server.metric("bnserve_open_streams") == 0)
    before = footprint(own_server)
    for _ in range(8):
        workload.one_round(own_server, chance)
    before["kept"] += 8 * 5  # Those of unary calls stay until they expire.
    wait_until(lambda: all(now <= before[name] for name, now in footprint(own_server).items()))
    assert [event for event in own_server.events() if event["level"] == "error"] == []


def test_a_server_killed_mid_call_costs_its_clients_nothing(own_server, model):
    x, before = bad_clients.ramp(16 * MiB), own_descriptors()

    def train(shared):
        with own_server.connect(shared_memory=shared) as client:
            bn = client.session(model, str(shared), channels=2, epsilon=0)
            own, steps = client.empty(x.shape), 0
            while steps < 3 or own_server.pid == first or own_server.process.poll() is not None:
                own[:] = x
                result = bn.forward(own, training=True, out=own)
                np.testing.assert_array_equal(own, x - 10)
                assert bn.backward(result, own).dscale.tolist() == [len(x)] * 2
                steps += 1
            return steps, bn.state().batches

    first, updates = own_server.pid, own_server.metric("bnserve_updates_total")
    with ThreadPoolExecutor() as threads:
        outcomes = threads.map(train, [False, True])
        wait_until(lambda: own_server.metric("bnserve_updates_total") > updates + 4)
        own_server.restart()
        assert all(steps == counted for steps, counted in outcomes)
    wait_until(lambda: own_descriptors() <= before + 4)


def test_a_forked_child_is_refused_its_parents_client_and_can_make_its_own(server, model):
    command = [sys.executable, "-c", FORKER, server.address, model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["FORKED"] * 3 + ["10.0", "50", "0", "101"], done.stderr


def test_a_server_starts_where_no_cache_can_be_written(start_server):
    # Nobody can make a folder below a device, whereas root could write to a read-only one.
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], f"{os.devnull}/home")
    server = start_server(env=nowhere | {"PYTHONDONTWRITEBYTECODE": "1"})
    with server.connect() as client:
        assert client.forward([[9.0], [11.0]], epsilon=0).y.tolist() == [[-1], [1]]
