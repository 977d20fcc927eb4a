"""TLS and client certificates, and the guards that keep plain text on this host."""

import asyncio

import grpc
import pytest

import bnserve
import bnserve_server
from bnserve import TLS
from bnserve_protos.wire.channel import is_local
from bnserve_server.rpc.auth import subject_of
from testing.certificates import Authority
from testing.servers import ServerProcess, cli, wait_until

X = [[9.0], [11.0]]
ELSEWHERE = [
    "0.0.0.0:1",
    "[::]:1",
    ":1",
    "192.0.2.1:1",
    "localhost.invalid:1",
    "127.0.0.1.invalid:1",
]
ELSEWHERE += ["ipv4:127.0.0.1:1,192.0.2.1:1", "dns://192.0.2.1/localhost:1"]
"""Only ever parsed: no test binds or dials one."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tls")


@pytest.fixture(scope="module")
def authority(folder):
    return Authority(folder, "authority")


@pytest.fixture(scope="module")
def server(folder, authority):
    cert, key = authority.issue("server")
    with ServerProcess(folder, tls_cert=cert, tls_key=key, tls_client_ca=authority.ca) as server:
        yield server


@pytest.fixture
def trusted(authority):
    return TLS(authority.ca, *authority.issue("client"))


@pytest.fixture
def no_binding(monkeypatch):
    """Every attempt to bind fails, so a server that passes the guard still listens nowhere."""

    def refuse(*_):
        raise RuntimeError

    for method in ("add_insecure_port", "add_secure_port"):
        monkeypatch.setattr(grpc.aio._server.Server, method, refuse)


def is_served(server, tls):
    with server.connect(tls=tls, timeout=0.3) as client:
        try:
            return client.moments(X).mean == [10]
        except (bnserve.Unavailable, bnserve.DeadlineExceeded):
            return False


def test_a_certificates_subject_is_its_callers_name(server, authority, model):
    tls = TLS(authority.ca, *authority.issue("zoe", r"CN=Zoë,O=Acme\, Inc.,C=DE"))
    with server.connect(tls=tls) as client:
        client.session(model, channels=1).reset()
        [entry] = client.model(model).history()

    parts = ("countryName", "DE"), ("organizationName", "Acme, Inc."), ("commonName", "Zoë")
    as_http_sees_it = subject_of({"subject": tuple((part,) for part in parts)})
    assert entry.caller == as_http_sees_it == r"CN=Zo\C3\AB,O=Acme\, Inc.,C=DE"


def test_both_clients_and_the_command_line_show_their_certificate(server, trusted):
    async def observe():
        async with bnserve.aio.connect(server.address, tls=trusted, shared_memory=False) as client:
            return await (await client.session("over-tls")).observe(X)

    with server.connect(tls=trusted) as client:
        client.session("over-tls", channels=1).observe(X)
    assert asyncio.run(observe()).version == 2
    files = "--tls-ca", trusted.ca, "--client-cert", trusted.cert, "--client-key", trusted.key
    assert "over-tls" in cli("ls", "--address", server.address, *files).stdout


def test_nobody_else_is_served(server, trusted, tmp_path):
    stranger = Authority(tmp_path, "stranger")
    assert not is_served(server, None)
    assert not is_served(server, TLS(trusted.ca))
    assert not is_served(server, TLS(trusted.ca, *stranger.issue("client")))
    assert not is_served(server, TLS(stranger.ca, trusted.cert, trusted.key))
    wait_until(lambda: is_served(server, trusted))


def test_certificates_are_replaced_with_no_restart(server, authority, trusted, folder):
    with server.connect(tls=trusted) as early:
        early.moments(X)
        (folder / "server.key").write_text("half a file")
        kept = "kept the former TLS certificate, key or client authority"
        wait_until(lambda: is_served(server, trusted) and server.events(kept))
        wait_until(lambda: is_served(server, trusted))

        successor = Authority(folder, "successor")
        successor.issue("server")
        wait_until(lambda: is_served(server, TLS(successor.ca, trusted.cert, trusted.key)))
        assert not is_served(server, trusted)
        assert early.moments(X).mean == [10]

    authority.issue("server")
    wait_until(lambda: is_served(server, trusted))
    assert "PRIVATE KEY" not in server.log.read_text()


def test_a_key_that_is_not_the_certificates_stops_the_start(tmp_path):
    authority = Authority(tmp_path, "authority")
    files = {"tls_cert": authority.issue("one")[0], "tls_key": authority.issue("other")[1]}
    with pytest.raises(
        bnserve.FailedPrecondition, match=r"TLS certificate.*\.key, as PEM.*mismatch"
    ):
        bnserve_server.serve(tmp_path / "store", **files).__enter__()


@pytest.mark.parametrize("address", ELSEWHERE)
def test_an_address_that_is_not_surely_loopback_is_not_local(address):
    assert not is_local(address)


@pytest.mark.parametrize("address", ["127.0.0.1:1", "[::1]:1", "LocalHost:1", "unix:/run/bn"])
def test_loopback_and_unix_sockets_are_local(address):
    assert is_local(address)


@pytest.mark.parametrize(
    ("given", "allowed"),
    [
        ([], False),
        (["token_file"], False),
        (["tls_cert", "tls_key"], False),
        (["tls_cert", "tls_key", "token_file"], True),
        (["tls_cert", "tls_key", "tls_client_ca"], True),
        (["insecure"], True),
    ],
)
def test_listening_beyond_loopback_needs_tls_and_proof(no_binding, tmp_path, given, allowed):
    authority, tokens = Authority(tmp_path, "authority"), tmp_path / "tokens"
    tokens.write_text("a")
    options = dict(zip(["tls_cert", "tls_key"], authority.issue("server"), strict=True))
    options |= {"token_file": tokens, "tls_client_ca": authority.ca, "insecure": True}
    chosen = {name: options[name] for name in given}

    message = "cannot listen" if allowed else r"not loopback, so it needs TLS.*--insecure"
    with pytest.raises(bnserve.FailedPrecondition, match=message):
        bnserve_server.serve(tmp_path / "store", listen="0.0.0.0:0", **chosen).__enter__()


def test_a_token_leaves_this_host_in_the_clear_only_if_asked():
    """A client dials with its first call, and none is made."""
    for connect in (bnserve.connect, bnserve.aio.connect):
        with pytest.raises(bnserve.InvalidArgument, match="in the clear"):
            connect("far.invalid:1", token="a")
    bnserve.connect("far.invalid:1", token="a", insecure=True).close()
    bnserve.connect("far.invalid:1", token="a", tls=True).close()
