"""No batch is lost when a loop, a client or a program ends, or a signal interrupts it."""

import asyncio
import contextlib
import gc
import itertools
import math
import signal
import subprocess
import sys

import numpy as np
import pytest

import bnserve
from testing.servers import wait_until

X = np.array([[9.0], [11.0]])

pytestmark = pytest.mark.quick


@pytest.fixture
def bn(client, model):
    return client.session(model, channels=1, convention="running")


def unclosed_copy(client, model):
    near = contextlib.ExitStack().enter_context(client.session(model).local(flush_every=math.inf))
    for _ in range(1000):
        near.forward([1.0], update=True)
    return near


def test_after_a_break_a_stream_has_counted_just_what_it_took(bn):
    source = (X + index for index in range(600))
    stream = bn.stream(source, training=True)
    next(stream)
    stream.close()

    assert 1 <= stream.taken == bn.state().batches < 600
    for _ in bn.stream(source, training=True):
        break
    assert len(list(bn.stream(source, training=True))) < 600
    assert (bn.state().batches, bn.state().mean.item()) == (600, pytest.approx(309.5))


def test_after_a_break_an_async_stream_has_counted_just_what_it_took(server, bn):
    async def main():
        async with bnserve.aio.connect(server.address) as client:
            stream = (await client.session(bn.model)).stream(source, training=True)
            await anext(stream)
            await stream.aclose()
            return stream.taken

    source = iter([X] * 600)
    assert 1 <= asyncio.run(main()) == bn.state().batches == 600 - len(list(source))


def test_closing_a_client_flushes_its_open_copies(server, bn):
    client = server.connect()
    near = unclosed_copy(client, bn.model)
    assert (near.state().count, bn.state().count) == (1000, 0)
    client.close()
    assert bn.state().count == 1000


def test_a_copy_that_is_collected_is_flushed(server, bn):
    unclosed_copy(server.connect(), bn.model)
    gc.collect()
    wait_until(lambda: bn.state().count == 1000, 10)


PROGRAM = """
import contextlib, math, sys
import bnserve

bn = bnserve.connect(sys.argv[1], timeout=float(sys.argv[3])).session(sys.argv[2])
near = contextlib.ExitStack().enter_context(bn.local(flush_every=math.inf))
for _ in range(1000):
    near.forward([1.0], update=True)
print(flush=True)
sys.stdin.read()
"""


def run_to_its_end(server, model, timeout, before_exit=lambda: None):
    command = [sys.executable, "-c", PROGRAM, server.address, model, str(timeout)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as program:
        program.stdout.readline()
        before_exit()
        return program.communicate(timeout=30)[1]


def test_a_normal_exit_flushes_a_copy_that_was_never_closed(server, bn):
    assert run_to_its_end(server, bn.model, timeout=60) == ""
    assert bn.state().count == 1000


def test_an_exit_that_cannot_flush_says_what_was_lost(server, bn):
    try:
        said = run_to_its_end(
            server, bn.model, 1, lambda: server.process.send_signal(signal.SIGSTOP)
        )
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert "1000 batches that may not be stored" in said


def interrupted(call, point, handler):
    """Run `call`, with `handler` at the nth place where Python could run a signal's.

    Those places are the start of a function and the return from a builtin. Returns whether `call`
    had that many.
    """
    places, reached = itertools.count(), []

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(places) == point:
            reached.append(True)
            handler()

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(profile)
            call()
        finally:
            sys.setprofile(None)
    return bool(reached)


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.timeout(60)
def test_ctrl_c_anywhere_in_a_flush_keeps_the_buffer(bn):
    with bn.local(flush_every=math.inf) as near:
        for point in itertools.count():
            near.observe([1.0])
            reached = interrupted(near.flush, point, ctrl_c)
            near.flush()
            assert bn.state().count == near.state().count == point + 1
            if not reached:
                break


@pytest.mark.timeout(60)
@pytest.mark.parametrize("call", ["forward", "observe", "flush"])
def test_a_signal_handler_can_flush_anywhere_in_a_call(bn, call):
    def handler():
        near.flush()
        assert bn.state().count >= point * (2 - (call == "flush")) + 1

    with bn.local(flush_every=math.inf) as near:
        calls = {
            "forward": lambda: near.forward([1.0], update=True),
            "observe": lambda: near.observe([1.0]),
            "flush": near.flush,
        }
        for point in itertools.count():
            near.observe([1.0])
            if not interrupted(calls[call], point, handler):
                break
    assert bn.state().count == (point + 1) * (2 - (call == "flush"))
