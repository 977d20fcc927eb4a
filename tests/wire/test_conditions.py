"""Clients and servers under ordinary but awkward conditions."""

import asyncio
import codecs
import mmap
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import bnserve
import bnserve_server
from bnserve.transport import arena, connection, retry
from bnserve_protos import v1 as pb
from bnserve_protos.wire import buffers, values
from bnserve_server.rpc import admission, stream
from bnserve_server.state.sessions import Sessions
from testing.certificates import Authority
from testing.faults import bad_clients, raw
from testing.faults.proxy import Proxy
from testing.faults.raw import MiB
from testing.servers import free_port, wait_until
from tests.wire.links import X, channel_of, link_of


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_small_calls_pass_a_bulky_one_unless_they_follow_it_on_its_session(server, model):
    """The proxy holds the bulky call back, for as long as the test likes."""
    with Proxy(server) as proxy, bnserve.connect(proxy.address) as client:
        bulky, other = (client.session(model, layer, channels=2) for layer in "ab")
        small = bad_clients.ramp(32)
        with ThreadPoolExecutor() as threads, proxy.holding():
            first = threads.submit(bulky.observe, bad_clients.ramp(16 * MiB))
            wait_until(lambda: len(client.connection._awaited) == 1)
            follower = threads.submit(bulky.observe, small)
            wait_until(lambda: len(client.connection._awaited) == 2)

            assert [result.version for result in other.stream([small] * 3, training=True)] == [
                1,
                2,
                3,
            ]
            assert client.moments(X).mean == [10]
            assert not first.done()
        assert (first.result().version, follower.result().version) == (1, 2)


def test_inference_goes_on_while_a_model_of_many_layers_is_loaded_and_read(embed, monkeypatch):
    """Each layer's step on the event loop is slowed, until an inference has got past it."""
    address, steps, answered = embed().address, [], threading.Event()

    def slowed(function):
        def step(*arguments):
            if threading.current_thread().name == "bnserve-server":
                steps.append(answered.wait(0.003))
            return function(*arguments)

        return step

    layers = [{"name": str(i), "settings": {"channels": {"sizes": [1]}}} for i in range(1000)]
    requests = {
        "take_choices": pb.Call(set_model={"model": {"model": "many"}, "layers": layers}),
        "take_fields": pb.Call(set_model={"model": {"model": "many"}, "layers": layers}),
        "put_record": pb.Call(get_model={"model": {"model": "many"}}),
    }
    with (
        bnserve.connect(address) as client,
        grpc.insecure_channel(address) as channel,
        raw.RawStream(channel) as bulk,
    ):
        (bn := client.session("m", channels=1)).observe(X)
        for name, request in requests.items():
            with monkeypatch.context() as patch:
                patch.setattr(values, name, slowed(getattr(values, name)))
                steps.clear()
                answered.clear()
                bulk.send(request)
                wait_until(lambda: steps)
                bn.forward(X)
                answered.set()
                assert not bulk.replies(1)[0].HasField("failure")
                assert any(steps), name


def test_a_link_is_renewed_only_among_replicas_and_while_nothing_is_kept(server, monkeypatch):
    with server.connect(shared_memory=False) as client:
        result = client.forward(X)
        monkeypatch.setattr(connection, "_LINK_SECONDS", 0)
        link = link_of(client)

        def is_renewed():
            client.moments(X)
            return link_of(client) is not link

        link.open_reply.replicated = True
        assert not is_renewed()
        link.open_reply.replicated = False
        del result
        assert not is_renewed()
        link.open_reply.replicated = True
        assert is_renewed()


def test_a_long_round_trip_does_not_hold_grpc_to_a_small_window(server):
    """Its throughput is what it has in flight, which starts at about 4 MiB, per round trip."""
    with Proxy(server, delay=0.02) as proxy, bnserve.connect(proxy.address) as client:
        for _ in range(3):
            client.forward(bad_clients.ramp(32 * MiB), keep=False)
        assert proxy.most_in_flight["requests"] > 5 * MiB


def test_a_silent_server_is_left_for_a_new_link(server, monkeypatch):
    monkeypatch.setattr(retry, "_HEARTBEATS", 0.5)
    with Proxy(server) as proxy, bnserve.connect(proxy.address, timeout=20) as client:
        client.moments(X)
        with proxy.holding():
            assert client.moments(X).mean == [10]


def test_a_waiting_call_hears_heartbeats_and_a_drain_is_announced(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_HEARTBEAT_SECONDS", 0.05)
    rank = {"session": {"model": "m"}, "x": raw.inline(X), "sync": {"group": "g", "size": 2}}
    with bnserve_server.serve(tmp_path / "store", device="cpu") as server:
        with bnserve.connect(server.address) as client:
            client.session("m", channels=1)
        waiting = raw.RawStream(channel := raw.channel(server))
        assert waiting.ask(pb.Call(open={"heartbeat": True})).open.heartbeat_seconds == 0.05
        waiting.send(pb.Call(id=1, observe=rank))
        assert [next(waiting.rpc).heartbeat for _ in range(2)] == [True, True]
    with channel, waiting:
        assert next(f for f in waiting.rpc if not f.heartbeat).ending.reason == "SHUTTING_DOWN"


def test_a_repeated_inference_hears_heartbeats_while_the_store_is_slow(embed, monkeypatch):
    monkeypatch.setattr(stream, "_HEARTBEAT_SECONDS", 0.05)
    server, find = embed(), Sessions.find

    async def find_slowly(sessions, ref):
        await asyncio.sleep(0.5)
        return await find(sessions, ref)

    with bnserve.connect(server.address) as client:
        client.session("m", channels=1).observe(X)
    forward = {"session": {"model": "m"}, "x": raw.inline(X), "known_version": 1}
    with raw.channel(server) as channel, raw.RawStream(channel) as caller:
        caller.ask(pb.Call(open={"heartbeat": True}))
        assert caller.ask(pb.Call(id=1, forward=forward)).HasField("forward")
        monkeypatch.setattr(Sessions, "fresh", lambda sessions, ref: None)
        monkeypatch.setattr(Sessions, "find", find_slowly)
        caller.send(pb.Call(id=2, forward=forward))
        assert all(next(caller.rpc).heartbeat for _ in range(2))


def test_a_stream_that_opens_as_the_drain_begins_does_not_hold_it_up(tmp_path, monkeypatch):
    is_opening, send_headers = threading.Event(), admission.send_headers

    async def send_slowly(context):
        is_opening.set()
        await asyncio.sleep(0.3)
        await send_headers(context)

    monkeypatch.setattr(admission, "send_headers", send_slowly)
    with bnserve_server.serve(tmp_path / "store", device="cpu", drain_seconds=2) as server:
        late = raw.RawStream(channel := raw.channel(server))
        assert is_opening.wait(10)
    with channel, late:
        assert late.ending() == (grpc.StatusCode.UNAVAILABLE, "the server is shutting down")


def test_thousands_of_unary_calls_at_once_are_served(server):
    request = pb.MomentsRequest(x=raw.inline(X)).SerializeToString()
    with raw.channel(server) as channel:
        method = channel.unary_unary("/bnserve.v1.BatchNormService/Moments")
        method(request)
        futures = [method.future(request, timeout=60) for _ in range(3500)]
        assert {future.code() for future in futures} == {grpc.StatusCode.OK}


GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, time, gevent, numpy as np, bnserve
ticks = []
gevent.spawn(lambda: [ticks.append(gevent.sleep(0.01)) for _ in range(10_000)])
began = time.monotonic()
try:
    bnserve.connect(sys.argv[1], timeout=1).moments([[1.0]])
except bnserve.Unavailable:
    print(time.monotonic() - began < 10, len(ticks) > 10)
for options in {}, {"shared_memory": False}, {"direct": False}:
    with bnserve.connect(sys.argv[2], **options) as client:
        calls = [gevent.spawn(client.moments, np.full((500_000, 1), i)) for i in range(3)]
        print(sum(call.get().mean[0] for call in calls))
"""


def test_under_gevent_a_timeout_holds_and_calls_work(server):
    pytest.importorskip("gevent", reason="needs gevent")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        printed = python(GEVENT, f"127.0.0.1:{silent.getsockname()[1]}", server.address)
    assert printed == ["True", "True", "3.0", "3.0", "3.0"]


UNUSED_THEN_FORKED = """
import os, sys, bnserve
client = bnserve.connect(sys.argv[1])
for _ in range(2):
    if os.fork() == 0:
        client.session(sys.argv[2], channels=1).observe([[9.0], [11.0]])
        os._exit(0)
    print(os.wait()[1], flush=True)
print(client.session(sys.argv[2]).observe([[9.0], [11.0]]).version)
"""


def test_a_client_that_was_never_used_connects_after_a_fork(server, model):
    assert python(UNUSED_THEN_FORKED, server.address, model) == ["0", "0", "3"]


BUSY_AND_FORKING = """
import multiprocessing, sys, threading, warnings, numpy as np, bnserve
warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
address, model, forks = sys.argv[1:]
x, stop, steps = np.ones((20_000, 1)), threading.Event(), []

def train(options):
    with bnserve.connect(address, **options) as client:
        bn = client.session(model, "parent", channels=1)
        while not stop.is_set():
            bn.backward(bn.forward(x, training=True), x)
            steps.append(None)

def act(number):
    if number % 4:
        with bnserve.connect(address) as client:
            client.session(model, "child").observe(x)

idle = bnserve.connect(address)
bn = idle.session(model, "child", channels=1)
threads = [threading.Thread(target=train, args=(o,), daemon=True) for o in ({}, {"direct": False})]
[thread.start() for thread in threads]
for number in range(int(forks)):
    if number % 2:
        bn.state()
    child = multiprocessing.get_context("fork").Process(target=act, args=(number,))
    child.start()
    child.join()
    assert child.exitcode == 0, child.exitcode
stop.set()
[thread.join() for thread in threads]
print(bn.state().batches, idle.session(model, "parent").state().batches == len(steps) > 0)
"""


def test_a_parent_with_idle_and_busy_clients_may_fork(server, model):
    assert python(BUSY_AND_FORKING, server.address, model, 16) == ["12", "True"]


def test_shared_memory_needs_no_names_that_some_pythons_lack(embed, monkeypatch):
    for name in ("os.memfd_create", "os.eventfd", "fcntl.F_GET_SEALS", "fcntl.F_ADD_SEALS"):
        monkeypatch.delattr(name, raising=False)
    with bnserve.connect(embed().address) as client:
        assert channel_of(client) == "shared memory"
        assert client.moments(bad_clients.ramp(MiB)).mean.tolist() == [10, 10]


def test_a_failed_opening_call_gives_the_servers_error_at_once(embed, monkeypatch):
    openings = []

    def fail(*_):
        openings.append(None)
        raise RuntimeError

    monkeypatch.setattr(stream.Stream, "_open", fail)
    with bnserve.connect(embed().address) as client, pytest.raises(bnserve.Error, match="internal"):
        client.moments(X)
    assert len(openings) == 1


def test_a_refused_madvise_is_no_error(server, monkeypatch):
    monkeypatch.setattr(mmap, "MADV_REMOVE", 12345)
    monkeypatch.setattr(buffers, "IDLE_SECONDS", 0)
    trims, trim = [], arena.Arena.trim
    monkeypatch.setattr(arena.Arena, "trim", lambda self: trims.append(trim(self)) or trims[-1])
    with server.connect() as client:
        client.moments(bad_clients.ramp(MiB))
        link = link_of(client)
        assert [client.moments(X).mean[0] for _ in range(3)] == [10] * 3
        assert (0 in trims, link_of(client)) == (True, link)


@pytest.mark.parametrize("scheme", ["grpc", "grpcs", "HTTP", "tcp"])
def test_a_url_is_refused_at_once(scheme):
    with pytest.raises(bnserve.InvalidArgument, match="address: expected HOST:PORT"):
        bnserve.connect(f"{scheme}://127.0.0.1:1")


def test_a_list_of_loopback_addresses_does_not_go_to_the_http_proxy(server, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    with bnserve.connect(f"ipv4:///{server.address},{server.address}", timeout=5) as client:
        assert channel_of(client) == "shared memory"


@pytest.mark.parametrize("part", ["ca", "cert", "key"])
def test_an_empty_pem_file_is_named(tmp_path, part):
    authority = Authority(tmp_path, "authority")
    tls = bnserve.TLS(authority.ca, *authority.issue("client"))
    getattr(tls, part).write_text("")
    with pytest.raises(bnserve.InvalidArgument, match=getattr(tls, part).name):
        bnserve.connect("127.0.0.1:1", tls=tls)


def test_pem_files_may_have_a_byte_order_mark_and_crlf(embed, tmp_path):
    authority = Authority(tmp_path, "authority")
    (cert, key), own = authority.issue("server"), authority.issue("client")
    for file in (authority.ca, cert, key, *own):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    server = embed(tls_cert=cert, tls_key=key, tls_client_ca=authority.ca)
    tls = bnserve.TLS(authority.ca, *own)
    with bnserve.connect(server.address, tls=tls, shared_memory=False, timeout=5) as client:
        assert channel_of(client) == "direct"


def test_a_client_that_leaves_out_tls_is_told_of_it(embed, tmp_path):
    cert, key = Authority(tmp_path, "ours").issue("server")
    with (
        bnserve.connect(embed(tls_cert=cert, tls_key=key).address, timeout=0.5) as client,
        pytest.raises(bnserve.Unavailable, match="when the server needs TLS"),
    ):
        client.moments(X)


def test_a_slow_close_says_what_it_is_waiting_for(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("bnserve.queue._QUIET_SECONDS", 0.05)
    with bnserve_server.serve(tmp_path / "store", device="cpu") as server:
        client = bnserve.connect(server.address)
        near = client.session("m", channels=1, averaging="pooled").local(flush_every=60).__enter__()
    near.observe(X), near.observe(X)
    client.connection.timeout = 0.5
    with pytest.raises(bnserve.Unavailable, match="2 batches"):
        client.close()
    assert f"to store 2 batches at {server.address}, which Ctrl-C would lose" in caplog.text


def test_a_very_long_timeout_does_not_spoil_a_synced_call(server, model):
    with server.connect(timeout=100_000) as client:
        bn = client.session(model, channels=1)
        assert bn.forward(X, training=True, sync=bnserve.Sync("g", 0, 0, 1)).updated


@pytest.mark.parametrize("shared_memory", [False, True])
def test_async_calls_may_be_cancelled_at_any_moment(server, model, shared_memory):
    x = bad_clients.ramp(3 * MiB)

    async def main():
        async with bnserve.aio.connect(server.address, shared_memory=shared_memory) as client:
            bn = await client.session(model, channels=2, averaging="pooled")
            for step in range(30):
                own = x.copy()
                task = asyncio.create_task(bn.forward(own, training=True, keep=False, out=own))
                await asyncio.sleep(0)
                time.sleep(step * 1e-4)
                task.cancel()
                await asyncio.wait([task])
                own[:] = 1000
                assert [m.mean for m in await asyncio.gather(*map(client.moments, [X, X]))] == [
                    10,
                    10,
                ]
            await bn.observe(x)
            return await bn.state()

    assert asyncio.run(main()).mean == pytest.approx([10, 10])
