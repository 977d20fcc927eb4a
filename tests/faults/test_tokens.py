"""Every RPC with no token, a wrong one and a read-only one; token files; and where secrets go."""

import uuid

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

import bnserve
from bnserve_protos import v1 as pb
from bnserve_protos.wire.channel import STREAM_METHOD
from bnserve_protos.wire.tokens import tokens_in
from bnserve_server.callers import Caller, Scope
from bnserve_server.config import Config
from bnserve_server.rpc.auth import Credentials, Tokens
from testing.faults import bad_clients, mutations, raw
from testing.faults.raw import MiB
from testing.faults.rpcs import INFERENCE, METHODS
from testing.servers import ServerProcess, cli, wait_until

Code = grpc.StatusCode
WRITER, READER, STRANGER = "secret-of-the-writer", "secret-of-the-reader", "secret-of-a-stranger"
HEALTH = "/grpc.health.v1.Health/Check"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
GUARDED = [method.path for method in METHODS + INFERENCE]
GUARDED += [STREAM_METHOD, REFLECTION, "/grpc.health.v1.Health/Watch"]
EXAMPLES = mutations.examples("id")
READS = {"moments", "moments_backward", "get_session", "list_sessions", "get_model", "list_models"}
READS |= {"diff_models", "get_drift", "get_history"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "write").write_text(f"# The trainers\n{WRITER}\n")
    (folder / "read").write_text(f"{READER}\n")
    files = {"token_file": folder / "write", "read_token_file": folder / "read"}
    with ServerProcess(folder, log_level="debug", memory_budget="256MiB", **files) as server:
        with server.connect(token=WRITER) as client:
            client.session(mutations.TARGET, channels=3).set(mean=np.ones(3), variance=np.ones(3))
        yield server


@pytest.fixture(scope="module")
def channel(server):
    with raw.channel(server) as channel:
        yield channel


def bearing(token):
    return [("authorization", f"Bearer {token}")]


def is_admitted(channel, token):
    return unary(channel, pb.ListModelsRequest(), bearing(token)) == Code.OK


def unary(channel, request, metadata):
    [path] = [method.path for method in METHODS + INFERENCE if method.request is request.DESCRIPTOR]
    return channel.unary_unary(path).future(request.SerializeToString(), metadata=metadata).code()


def needs_to_write(field, request):
    if field in ("forward", "backward"):
        return "session" in request
    return field not in READS and field != "create_session"  # Its session exists.


@pytest.mark.parametrize(
    "metadata",
    [[], bearing(STRANGER), bearing(WRITER[:-1]), bearing(""), [("authorization", WRITER)]],
    ids=["none", "wrong", "cut short", "empty", "no scheme"],
)
def test_every_rpc_is_refused_before_a_message_is_read(channel, metadata):
    for path in GUARDED:
        with raw.RawStream(channel, path=path, metadata=metadata, timeout=30) as silent:
            assert silent.ending()[0] == Code.UNAUTHENTICATED, path


def test_the_examples_cover_every_method():
    requests = {getattr(pb.Call(**example), *example).DESCRIPTOR for example in EXAMPLES}
    assert requests == {method.request for method in METHODS}


@pytest.mark.parametrize("kind", ["unary", *raw.CHANNELS])
def test_a_read_only_token_reads_everything_and_writes_nothing(server, channel, kind):
    absent = {"session": {"model": "absent"}, "settings": {"channels": {"sizes": [1]}}}
    kept = {"x": raw.inline([[1.0]]), "keep": True}
    cases = [(example, needs_to_write(*next(iter(example.items())))) for example in EXAMPLES]
    cases += [({"create_session": absent}, True), ({"forward": kept}, True)]
    with raw.RawStream(channel, kind, metadata=bearing(READER)) as stream:
        for example, writes in cases:
            call, expected = pb.Call(**example), Code.PERMISSION_DENIED if writes else Code.OK
            if kind == "unary":
                assert unary(channel, getattr(call, *example), bearing(READER)) == expected, call
            else:
                assert stream.ask(call).failure.code == expected.value[0], call
    with server.connect(token=READER) as client:
        assert client.session(mutations.TARGET).forward(np.ones((1, 3))).version == 1


def test_a_read_only_token_opens_reflection_health_and_open_inference(channel):
    def first_answer(path, request):
        method = channel.unary_stream(path, type(request).SerializeToString)
        return next(method(request, metadata=bearing(READER)))

    listing = first_answer(REFLECTION, reflection_pb2.ServerReflectionRequest(list_services=""))
    health = first_answer(GUARDED[-1], health_pb2.HealthCheckRequest())
    assert b"bnserve.v1.SessionService" in listing
    assert health_pb2.HealthCheckResponse.FromString(health).status == 1  # SERVING
    for request in mutations.inference_examples():
        assert unary(channel, request, bearing(READER)) == Code.OK


@pytest.mark.parametrize("metadata", [[], bearing(STRANGER), bearing(READER)])
def test_probes_learn_the_overall_health_with_any_token_or_none(channel, metadata):
    answer = channel.unary_unary(HEALTH)(b"", metadata=metadata)
    assert health_pb2.HealthCheckResponse.FromString(answer).status == 1  # SERVING


def test_a_flood_with_no_token_is_never_taken_in(server):
    before = server.memory("VmHWM")
    assert bad_clients.flood(server, 4, 8, 30 * MiB) == {"UNAUTHENTICATED": 32}
    assert server.memory("VmHWM") - before < 30 * MiB


def test_the_command_line_sends_its_token(server):
    refused = cli("ls", "--address", server.address)
    listed = cli("ls", "--address", server.address, "--client-token-file", server.folder / "read")
    assert refused.returncode == 1
    assert "needs a valid token" in refused.stderr
    assert mutations.TARGET in listed.stdout


@pytest.mark.parametrize("shared_memory", [False, True])
def test_tokens_rotate_with_no_restart_and_no_failed_call(server, channel, tmp_path, shared_memory):
    tokens, own = server.options["token_file"], tmp_path / "token"
    old, new = (f"secret-{uuid.uuid4()}" for _ in range(2))
    tokens.write_text(f"{WRITER}\n{old}\n")
    own.write_text(old)
    wait_until(lambda: is_admitted(channel, old))
    with (
        server.connect(token=own, shared_memory=shared_memory) as rotated,
        server.connect(token=old, shared_memory=shared_memory) as left_behind,
    ):
        assert rotated.models() == left_behind.models()
        own.write_text(new)
        tokens.write_text(f"{WRITER}\n{new}\n")
        wait_until(lambda: is_admitted(channel, new))

        assert rotated.models()
        with pytest.raises(bnserve.Unauthenticated):
            left_behind.models()


def test_a_bad_token_file_leaves_the_former_tokens_in_force(server, channel):
    server.options["token_file"].write_text(f"{WRITER}\ntwo secret-words\n")
    wait_until(lambda: is_admitted(channel, WRITER) and server.events("kept the former tokens"))
    assert "line 2" in server.events("kept the former tokens")[0]["cause"]
    assert is_admitted(channel, WRITER)


def test_errors_are_logged_with_their_request_id_and_no_secret_shows_anywhere(server):
    shown, hostile = [], "id\n\x1b[2J"
    for token in (STRANGER, READER, WRITER):
        with server.connect(token=token) as client, pytest.raises(bnserve.Error) as refusal:
            shown += repr(client), repr(client.connection.endpoint)
            client.session(mutations.TARGET).set(variance=[-1.0] * 3, request_id=hostile)
        shown.append(repr(refusal.value))
    with pytest.raises(bnserve.InvalidArgument, match=r"^token") as refusal:
        server.connect(token="secret with spaces")
    shown += repr(refusal.value), server.log.read_text(), server.scrape()

    failures = [event for event in server.events("call failed") if event["request_id"] == hostile]
    assert [event["code"] for event in failures] == ["PERMISSION_DENIED", "INVALID_ARGUMENT"]
    assert not [text for text in shown if "secret" in text or "\x1b" in text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["a\nb", "a\r\nb\r\n", "\n # née c\n\ta \n\nb\xa0\n"])
def test_a_token_file_may_come_from_any_editor(text, encoding):
    assert tokens_in(text.encode(encoding)) == ["a", "b"]


def caller_of(file, token, subject=""):
    return Tokens(Config(token_file=file)).check(Credentials.of(f"Bearer {token}", subject))


@pytest.mark.parametrize(
    "line",
    [
        "secret name=Zoë models=a/*,b max-bytes=2KiB",
        '\ufeff secret\tMAX_BYTES="2 kib"\xa0Models=b, a/*   name="Zoë"\r\n',
        "secret name=Zoë models=a/*,b max-bytes=2048\n" * 2,
    ],
)
def test_a_tokens_options_may_be_typed_in_any_usual_way(tmp_path, line):
    (file := tmp_path / "tokens").write_bytes(line.encode())
    assert caller_of(file, "secret") == Caller("Zoë", True, Scope(frozenset("b"), ("a/",)), 2048)


@pytest.mark.parametrize("token", ["YWJj==", "it's", 'a"b', "a#b", "a,b", "a\\b", "rename=x"])
def test_a_bare_token_reaches_every_model_under_its_certificates_name_or_its_place(tmp_path, token):
    (file := tmp_path / "tokens").write_text(f"named name=ann\n{token}\n")
    assert caller_of(file, token) == Caller("tokens:2")
    assert caller_of(file, token, "CN=bob").name == "CN=bob"
    assert caller_of(file, "named", "CN=bob").name == "ann"


@pytest.mark.parametrize(
    "line",
    [
        "secret".encode("utf-16"),
        "secret".encode("utf-16-le"),
        "secret name=Zoë".encode("cp1252"),
        b"secret # b",
        b"two secrets",
        b"models=a",
        b"name=a models=a",
        b"secret,models=a",
        b"secret name=a,models=a",
        b'secret name="a models=a"',
        b'secret name="a',
        b"secret model=a",
        b"secret models=",
        b"secret models = a",
        b"secret models=a,,b",
        b"secret models=a models=b",
        b"secret models=*/a",
        pytest.param(b"secret models=" + b"a," * 256 + b"a", id="257 models"),
        b"secret max-bytes=lots",
        b"secret\nsecret models=a",
    ],
)
def test_a_token_file_is_refused_and_never_misread(tmp_path, line):
    (file := tmp_path / "tokens").write_bytes(line)
    with pytest.raises(bnserve.FailedPrecondition, match=r"tokens, line [12] ") as refusal:
        Tokens(Config(token_file=file))
    assert "secret" not in str(refusal.value)
