"""The direct channel: who gets it, its tickets, its TLS and its framing."""

import contextlib
import os
import random
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import bnserve
import bnserve_kernels
from bnserve.transport import dialer
from bnserve_protos import v1 as pb
from bnserve_protos.wire.sockets import HEADER, FrameSocket
from bnserve_server.config import Config
from bnserve_server.rpc.direct import DirectListener
from testing.certificates import Authority
from testing.clients import TRANSPORTS
from testing.faults import bad_clients, mutations, raw
from testing.faults.proxy import Proxy
from testing.faults.raw import MiB
from testing.servers import wait_until
from tests.wire.links import X, channel_of, link_of

Code = grpc.StatusCode


def answer_to(offer, ticket):
    with raw.dial(offer) as sock, contextlib.suppress(ConnectionError):
        sock.sendall(ticket)
        return sock.recv(64)
    return b""


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "shared memory"), ({"shared_memory": False}, "direct"), ({"direct": False}, "grpc")],
)
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "ipv4:///127.0.0.1"])
def test_a_client_takes_the_best_channel_that_it_may(server, host, options, expected):
    with bnserve.connect(f"{host}:{server.address.rpartition(':')[2]}", **options) as client:
        assert channel_of(client) == expected


def test_off_means_grpc_alone(embed):
    with bnserve.connect(embed(direct="OFF").address) as client:
        assert channel_of(client) == "grpc"


def test_a_server_on_a_unix_socket_opens_no_port(embed, tmp_path):
    with bnserve.connect(embed(listen=f"unix:{tmp_path}/s").address, shared_memory=False) as client:
        assert channel_of(client) == "direct"
        assert [bool(offer.unix) for offer in link_of(client).open_reply.direct] == [True]


@pytest.fixture
def binds(monkeypatch):
    """The places that direct listeners try to bind, none of which they get."""
    places = []

    def refuse(place, _):
        places.append(place)
        raise OSError

    monkeypatch.setattr("bnserve_server.ports.listen", refuse)
    return places


def test_a_server_beyond_loopback_opens_no_port_unless_one_is_named(binds):
    assert DirectListener(Config(), "192.0.2.1:50051", None).address is None
    assert [place[:9] for place in binds] == ["\0bnserve-"]


@pytest.mark.parametrize(
    ("direct", "message"),
    [("0.0.0.0:0", "not loopback"), ("127.0.0.1", "HOST:PORT"), ("127.0.0.1:70000", "HOST:PORT")],
)
def test_a_bad_or_unguarded_direct_address_stops_the_start(embed, binds, direct, message):
    with pytest.raises(bnserve.Error, match=message):
        embed(direct=direct)


def test_a_direct_port_that_is_taken_stops_the_start(embed, named):
    with pytest.raises(bnserve.FailedPrecondition, match=r"cannot listen on .* \(--direct\)"):
        embed(direct=named.options["direct"])


def test_a_proxy_on_this_host_is_not_bypassed(server):
    with Proxy(server) as proxy, bnserve.connect(proxy.address) as client:
        assert channel_of(client) == "grpc"
        assert not link_of(client).open_reply.direct


@pytest.mark.parametrize("port", ["closed", "silent", "another service"])
def test_a_port_out_of_reach_is_tried_once(named, monkeypatch, port):
    """The proxy's address has the gRPC port relayed, and at the direct port a stand-in."""
    tries, redeem = [], dialer.Dialer._redeem

    def counted(*arguments):
        tries.append(arguments[-1] - time.monotonic())
        return redeem(*arguments)

    monkeypatch.setattr(dialer.Dialer, "_redeem", counted)
    with Proxy(named, direct=True) as proxy, contextlib.ExitStack() as stack:
        place = proxy.block_direct()
        if port != "closed":
            stand_in = stack.enter_context(socket.create_server(place))
        client = stack.enter_context(bnserve.connect(proxy.address))
        if port == "another service":
            greeter = stack.enter_context(ThreadPoolExecutor(1))
            greeter.submit(lambda: stack.enter_context(stand_in.accept()[0]).send(bytes(32)))
        for _ in range(2):
            assert channel_of(client) == "grpc"
            proxy.cut()
    assert len(tries) == 1
    assert tries[0] < 0.5


def test_an_offer_cannot_send_a_client_elsewhere():
    """Nothing is dialled: these are the places that it would try."""

    def places(address, **offer):
        endpoint = bnserve.connect(address).connection.endpoint
        return [
            place for _, place, _ in dialer.Dialer(endpoint)._addresses(pb.DirectOffer(**offer))
        ]

    assert places("192.0.2.1:1", port=7) == [("192.0.2.1", 7)]
    assert places("192.0.2.1:1", unix="bnserve-a") == []
    assert places("127.0.0.1:1", unix="another-service") == []


@pytest.mark.parametrize("kind", ["unix", "tcp"])
def test_a_wrong_used_or_late_ticket_gets_nothing(named, kind):
    with raw.stream(named) as stream:
        offers = stream.offers()
        offer, other = offers[kind], offers["tcp" if kind == "unix" else "unix"]
        for wrong in (os.urandom(32), offer.proof, other.ticket):
            assert answer_to(offer, wrong) == b""
        assert answer_to(offer, offer.ticket) == offer.proof
        assert answer_to(offer, offer.ticket) == b""
        assert answer_to(other, other.ticket[:31]) == b""  # It waits until the tickets are late.
        with raw.stream(named) as fresh:
            fresh.offers()
            assert answer_to(other, other.ticket) == b""


def test_a_ticket_and_its_socket_end_with_their_stream(named):
    with raw.stream(named) as stream:
        unix, tcp = stream.offers().values()
        sock = raw.dial(tcp)
        sock.sendall(tcp.ticket)
        assert sock.recv(64) == tcp.proof
    with sock, raw.stream(named) as fresh:
        assert sock.recv(64) == b""
        fresh.offers()
        assert answer_to(unix, unix.ticket) == b""


def test_silent_sockets_keep_no_client_out_and_leave_nothing(named):
    before = named.descriptors()
    with raw.stream(named) as stream, contextlib.ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(raw.dial(stream.offers()["tcp"]))
        assert named.descriptors() < before + 550
        with named.connect(shared_memory=False) as client:
            assert client.moments(X).mean == [10]
        wait_until(lambda: named.descriptors() < before + 10)


def test_a_withdrawn_token_ends_the_direct_channel(embed, tmp_path):
    (tokens := tmp_path / "tokens").write_text("old")
    with bnserve.connect(embed(token_file=tokens).address, token="old") as client:
        assert channel_of(client) == "shared memory"
        tokens.write_text("new")
        with pytest.raises(bnserve.Unauthenticated):
            wait_until(lambda: not client.moments(X))


def test_tls_has_the_same_checks_on_the_direct_channel(embed, tmp_path):
    authority, stranger = Authority(tmp_path, "authority"), Authority(tmp_path, "stranger")
    cert, key = authority.issue("server")
    server = embed(tls_cert=cert, tls_key=key, tls_client_ca=authority.ca)
    trusted = bnserve.TLS(authority.ca, *authority.issue("client"))
    x = np.random.default_rng(0).random((700_001, 3), np.float32)
    with bnserve.connect(server.address, tls=trusted, shared_memory=False) as client:
        assert channel_of(client) == "direct"
        for rows in (len(x), 5000, 1400):
            expected = bnserve_kernels.forward(x[:rows]).y
            np.testing.assert_array_equal(client.forward(x[:rows]).y, expected)
        endpoint = client.connection.endpoint

    def is_admitted(tls, host="127.0.0.1"):
        with endpoint.channel() as channel, raw.RawStream(channel) as stream:
            request = {"ports": [server.address.rpartition(":")[2]], "tls": True}
            [offer] = stream.ask(pb.Call(open={"direct": request})).open.direct
            other = bnserve.connect(f"{host}:1", tls=tls).connection.endpoint
            dialled = dialer.Dialer(other).dial([offer])
            return bool(dialled) and not dialled[0].close() and type(dialled[0]) is ssl.SSLSocket

    assert is_admitted(trusted)
    assert not is_admitted(None)
    assert not is_admitted(trusted, "localhost")  # The certificate names only the address.
    assert not is_admitted(bnserve.TLS(authority.ca))
    assert not is_admitted(bnserve.TLS(authority.ca, *stranger.issue("intruder")))
    assert not is_admitted(bnserve.TLS(stranger.ca, trusted.cert, trusted.key))


def test_a_client_whose_tls_ends_at_a_proxy_is_offered_nothing(named):
    with raw.stream(named) as stream:
        opening = pb.Call(open={"shared_memory": True, "direct": {"tls": True}})
        assert not stream.ask(opening).open.direct


@pytest.mark.parametrize("training", [True, False])
def test_a_cut_or_a_lost_reply_on_the_direct_channel_costs_nothing(named, model, training):
    x = bad_clients.ramp(12 * MiB)
    expected = x - 7
    with Proxy(named, direct=True) as proxy, bnserve.connect(proxy.address) as client:
        bn = client.session(model, channels=2, epsilon=0)
        bn.set(mean=[10, 10], variance=[1, 1], bias=[3, 3])
        for cut in (MiB, 12 * MiB - 1):
            proxy.cut_after(cut)
            np.testing.assert_array_equal(bn.forward(x, training=training).y, expected)
        assert (proxy.faults["cut"], bn.state().batches) == (2, 2 * training)
        assert link_of(client).open_reply.direct


def test_frames_survive_any_splitting():
    chance = random.Random(0)
    sizes = [0, 0, 1, 7, 8, 9, 500, 20_000, 70_000]
    sent = [[chance.randbytes(chance.choice(sizes)) for _ in "ab"] for _ in range(200)]
    data = b"".join(HEADER.pack(*map(len, frame)) + b"".join(frame) for frame in sent)
    near, far = socket.socketpair()
    reader, position = FrameSocket(far), 0

    def trickle():
        nonlocal position
        position += near.send(data[position : position + chance.choice(sizes)])

    with near, far:
        for message, chunk in sent:
            while (got := reader.read_message()) is None:
                trickle()
                reader.fill()
            assert (got, reader.chunk_left) == (message, len(chunk))
            if chance.random() < 0.7:
                place = memoryview(bytearray(len(chunk)))
                while not reader.read_chunk(place):
                    trickle()
                assert place == chunk


def test_garbled_framing_ends_at_most_its_own_stream(named, model):
    chance, x = random.Random(0), bad_clients.ramp(40_000)
    with named.connect(shared_memory=False) as client, raw.channel(named) as channel:
        bn = client.session(model, channels=2, epsilon=0)
        bn.set(mean=[10, 10], variance=[1, 1])
        call = raw.chunked_forward(x.shape, session={"model": model}, known_version=1)
        whole = pb.StreamRequest(calls=[call], chunk=x.tobytes())
        halves = (
            pb.StreamRequest(calls=[call], chunk=bytes(8)),
            pb.StreamRequest(chunk=bytes(39_992)),
        )
        good = [raw.framed(frame.SerializeToString()) for frame in (whole, whole, *halves, whole)]
        codes = set()
        for _ in range(150):
            frames = list(good)
            at, end = chance.randrange(len(frames)), chance.choice([8, 8, 100])
            frames[at] = mutations.mutate_bytes(frames[at][:end], chance) + frames[at][end:]
            with raw.RawStream(channel, chance.choice(["unix", "tcp"]), timeout=20) as stream:
                stream.send_unframed(b"".join(frames))
                stream.hang_up()
                codes.add(stream.ending()[0])
        assert codes == {Code.OK, Code.INVALID_ARGUMENT, Code.RESOURCE_EXHAUSTED}
        np.testing.assert_array_equal(bn.forward(x).y, x - 10)
    wait_until(lambda: raw.reserved(named) == 0)


def test_half_a_frame_is_a_stall(named):
    with raw.stream(named, "tcp") as stream:
        stream.send_unframed(HEADER.pack(100, 0) + bytes(50))
        assert stream.ending()[0] == Code.DEADLINE_EXCEEDED


@pytest.mark.parametrize("transport", ["stream", "direct", "shared_memory"])
def test_a_repeated_inference_keeps_its_bits_and_sees_every_write(server, client, model, transport):
    chance = np.random.default_rng(0)
    with TRANSPORTS[transport](server.address) as other:
        for layer, (shape, axes, dtype) in enumerate(
            [((3, 5), 1, "f4"), ((9, 5, 999), 1, "f2"), ((2000, 2, 3), (1, 2), "f8")]
        ):
            channels = shape[1:] if axes != 1 else shape[1:2]
            writer = client.session(model, str(layer), channels=channels, axes=axes)
            reader = other.session(model, str(layer))
            for _ in range(2):
                names = "mean", "variance", "scale", "bias"
                state = {name: chance.random(channels) for name in names}
                writer.set(**state)
                for x in chance.random((4, *shape)).astype(dtype):
                    expected = bnserve_kernels.forward(x, axes=axes, **state).y
                    np.testing.assert_array_equal(reader.forward(x).y, expected, strict=True)
            writer.delete()
            with pytest.raises(bnserve.NotFound):
                reader.forward(x)
