"""Results that stay in shared memory must behave as ordinary arrays do."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import bnserve
from bnserve.transport import arena
from testing.faults.raw import MiB
from tests.wire.links import link_of

ROWS = MiB // 8
UNIT = {"mean": [0.0], "variance": [1.0], "epsilon": 0.0}


def filled(client, value, rows=ROWS):
    """Return a result whose every element is `value`."""
    return client.forward(np.full((rows, 1), float(value)), **UNIT).y


def is_shared(client, array):
    return np.shares_memory(array, link_of(client).arena.bytes)


@pytest.fixture(autouse=True)
def no_earlier_results(monkeypatch):
    monkeypatch.setattr(arena, "_results", set())


def test_results_keep_their_values_through_later_calls_and_a_close(server):
    rng, held = np.random.default_rng(0), {}
    with server.connect() as client:
        for value in range(200):
            held[value] = filled(client, value, rng.integers(1, 2 * ROWS))
            if rng.random() < 0.6:
                del held[rng.choice(list(held))]
        assert sum(is_shared(client, y) for y in held.values()) in range(25, 33)
    assert len(held) > 50
    for value, y in held.items():
        y += 1
        assert (y == value + 1).all()


def test_a_dropped_result_makes_room_for_the_next(server):
    with server.connect() as client:
        places = {filled(client, value).ctypes.data for value in range(100)}
        assert places == {link_of(client).arena.bytes.ctypes.data}


def test_results_take_only_a_small_part_of_the_servers_budget(embed):
    with bnserve.connect(embed(memory_budget=32 * MiB).address) as client:
        held = [filled(client, value) for value in range(40)]
        assert [is_shared(client, y) for y in held] == [True] * 4 + [False] * 36


def test_the_server_never_works_in_a_result_that_is_passed_back(server):
    with server.connect() as client:
        y, own = filled(client, 1), client.empty((ROWS, 1))
        assert is_shared(client, y)
        offset_of = link_of(client).arena.offset_of
        assert (offset_of(y), offset_of(y[9:]), offset_of(own)) == (None, None, MiB)
        assert (client.forward(y, **UNIT, bias=[2.0], out=y).y == 3).all()


def test_a_result_that_outlives_its_client_holds_only_its_own_pages(server):
    with server.connect() as client:
        y = filled(client, 1)
        filled(client, 2, 16 * ROWS)
        descriptor = os.dup(link_of(client).arena._shared._fd)
        assert os.fstat(descriptor).st_blocks * 512 == 17 * MiB
    gc.collect()
    assert (os.fstat(descriptor).st_blocks * 512, y.min(), y.max()) == (MiB, 1, 1)
    os.close(descriptor)


FORKED = """
import os, sys, warnings, numpy as np, bnserve
warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
client = bnserve.connect(sys.argv[1])
def filled(value):
    return client.forward(np.full((1 << 17, 1), value), mean=[0.0], variance=[1.0], epsilon=0.0).y
changed, dropped, childs = map(filled, (1.0, 2.0, 3.0))
wait, go = os.pipe()
if not (child := os.fork()):
    os.read(wait, 1)
    childs[:] = -1
    print(*np.unique(changed), *np.unique(dropped), flush=True)
    os._exit(0)
changed[:] = -1
del dropped
later = [filled(9.0) for _ in range(3)]
os.write(go, b"!")
os.waitpid(child, 0)
print(*np.unique(childs), *np.unique(later))
"""


def test_after_a_fork_each_process_has_its_own_copy_of_a_result(server):
    command = [sys.executable, "-c", FORKED, server.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.stderr) == (["1.0", "2.0", "3.0", "9.0"], "")
