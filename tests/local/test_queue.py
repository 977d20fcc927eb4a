"""The write queue and the replica, under interruptions at every line and at every kind of end."""

import contextlib
import gc
import itertools
import math
import sys

import numpy as np
import pytest

import bnserve
from testing.servers import wait_until


@pytest.fixture
def bn(client, model):
    return client.session(model, channels=1, convention="running")


@contextlib.contextmanager
def at_line(number, action):
    """Call `action` before the `number`-th line of bnserve's that this thread runs."""
    lines, reached = itertools.count(), []

    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            reached.append(True)
            action()
        return trace if frame.f_globals.get("__name__", "").startswith("bnserve.") else None

    sys.settrace(trace)
    try:
        yield reached
    finally:
        sys.settrace(None)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("x", [np.ones(1), np.ones((2, 1))], ids=["sample", "batch"])
def test_a_flush_may_break_into_any_line_of_an_update_or_a_flush(bn, x):
    with bn.local(flush_every=math.inf) as near:
        for line in itertools.count():
            with at_line(line, near.flush) as reached:
                near.forward(x, update=True)
                near.flush()
            if not reached:
                break
    assert (bn.state().batches, line > 30) == (line + 1, True)


def test_ctrl_c_at_any_line_of_a_flush_loses_nothing(bn):
    with bn.local(flush_every=math.inf) as near:
        for line in itertools.count():
            near.observe([1.0])
            with contextlib.suppress(KeyboardInterrupt), at_line(line, interrupt) as reached:
                near.flush()
            if not reached:
                break
    assert (bn.state().count, line > 30) == (line + 1, True)


@pytest.mark.parametrize("dropped", ["copy", "client"])
def test_what_is_collected_is_flushed(server, bn, dropped):
    other = server.connect()
    near = other.session(bn.model).local(flush_every=math.inf).__enter__()
    near.observe([1.0])
    del near
    if dropped == "client":
        del other
    gc.collect()
    wait_until(lambda: bn.state().count == 1)


def test_a_closed_clients_copy_refuses_batches(server, bn):
    with server.connect() as other:
        near = other.session(bn.model).local().__enter__()
        near.observe([1.0])
    with pytest.raises(bnserve.FailedPrecondition, match="client is closed"):
        near.forward([1.0], update=True)
    near.__exit__()
    assert bn.state().count == 1


def test_closing_says_what_it_could_not_store_and_waits_only_if_there_is_any(start_server):
    server = start_server()
    hasty, idle = server.connect(timeout=0.3), server.connect(timeout=1000)
    bn = hasty.session("m", channels=1, convention="running")
    near, unused = bn.local().__enter__(), idle.session("m").local(flush_every=0.01).__enter__()
    server.kill()
    near.observe([1.0])
    near.observe([2.0])
    with pytest.raises(bnserve.Error, match="2 batches that may not be stored"):
        hasty.close()
    unused.__exit__()
    idle.close()


def test_a_copy_follows_its_own_clients_replacement_at_once(client, bn):
    with bn.local(flush_every=math.inf) as near:
        near.observe([100.0])
        bn.reset()
        assert near.forward([2.0], update=True).mean == 2
    assert (bn.state().count, bn.state().mean) == (1, 2)


@pytest.mark.parametrize(
    ("write", "is_kept"),
    [
        (lambda bn: bn.set(scale=[2.0], bias=[1.0]), True),
        (lambda bn: bn.configure(epsilon=0.1), True),
        (lambda bn: bn.unfreeze(), True),
        (lambda bn: bn.set(mean=[0], variance=[1], count=0), False),
        (lambda bn: bn.configure(unbiased=True), False),
        (lambda bn: (bn.freeze(), bn.unfreeze()), False),
    ],
)
def test_only_a_write_that_changes_the_statistics_discards_buffers(server, bn, write, is_kept):
    with bn.local(flush_every=math.inf) as near, server.connect() as other:
        near.observe([1.0])
        write(other.session(bn.model))
    assert bn.state().count == is_kept
