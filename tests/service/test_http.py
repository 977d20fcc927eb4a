"""The Open Inference Protocol's REST form, through curl, NVIDIA's client and plain sockets."""

import contextlib
import copy
import http.client
import json
import random
import signal
import socket
import ssl
import subprocess

import ml_dtypes
import numpy as np
import pytest

import bnserve
import bnserve_server
from testing import reference
from testing.certificates import Authority
from testing.servers import ServerProcess, wait_until

triton = pytest.importorskip("tritonclient.http")
from tritonclient.utils import np_to_triton_dtype  # noqa: E402

STATE = {"mean": [1, 2, 3], "variance": [4, 5, 6], "scale": [2, -1, 0.5], "bias": [0, 1, -1]}
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
TENSOR = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [3, 2, 3]}
BODY = json.dumps({"inputs": [TENSOR]}).encode()
INFER = "/v2/models/net/bn1/infer"
JSON_LENGTH = "Inference-Header-Content-Length"
JSON_DTYPES = [
    "float32",
    "float64",
    "bool",
    *(f"{u}int{8 << n}" for u in ("", "u") for n in range(4)),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """An open server, whose limits a test can reach."""
    limits = {"memory_budget": "256MiB", "max_message_bytes": "16MiB", "stall_seconds": 2}
    with ServerProcess(tmp_path_factory.mktemp("http"), http="127.0.0.1:0", **limits) as process:
        with process.connect() as client:
            for layer in ("bn1", "config", "é ?%"):
                client.session("net", layer, channels=3).set(**STATE)
            client.session("net", "untrained", channels=3)
        yield process
        wait_until(lambda: process.metric("bnserve_memory_used_bytes", use="calls") == 0)
        assert process.stop() == 0
        assert [event for event in process.events() if event["level"] == "error"] == []


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(server.http_address) as connected:
        yield connected


def infer(stock, x, name="net/bn1", *, binary_x=True, binary_y=True, **options):
    tensor = triton.InferInput("x", list(x.shape), np_to_triton_dtype(x.dtype))
    tensor.set_data_from_numpy(x, binary_data=binary_x)
    outputs = None if binary_y else [triton.InferRequestedOutput("y", binary_data=False)]
    return stock.infer(name, [tensor], outputs=outputs, **options)


def assert_normalized(y, x):
    expected = reference.forward(x, **STATE)
    assert y.dtype == reference.output_dtype(x)
    reference.assert_within(y, expected.y, expected.tolerance)


def ask(server, path=INFER, body=BODY, headers=(), context=None):
    """POST a body, or GET without one, and return the status and the JSON of the response."""
    connection = http.client.HTTPConnection(server.http_address, timeout=30)
    if context:
        connection = http.client.HTTPSConnection(server.http_address, timeout=30, context=context)
    with contextlib.closing(connection):
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        response = connection.getresponse()
        return parsed(response)


def parsed(response):
    body = response.read()
    return response.status, json.loads(body[: int(response.getheader(JSON_LENGTH, len(body)))])


def begin(server, nbytes, headers="", context=None):
    """Send the headers of an inference, and return the socket."""
    host, _, port = server.http_address.rpartition(":")
    sock = socket.create_connection((host, int(port)), timeout=30)
    sock = context.wrap_socket(sock, server_hostname=host) if context else sock
    head = f"POST {INFER} HTTP/1.1\r\nHost: test\r\nContent-Length: {nbytes}\r\n{headers}\r\n"
    sock.sendall(head.encode())
    return sock


def answer_on(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return parsed(response)


def binary(x, **request):
    """Return the body and the headers that send x in binary."""
    parameters = {"binary_data_size": x.nbytes}
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": parameters}
    text = json.dumps({"inputs": [tensor]} | request).encode()
    return text + x.tobytes(), {JSON_LENGTH: len(text)}


@pytest.mark.parametrize(
    ("rows", "flags"),
    [(2, []), (2, ["--http1.0"]), (2, ["-H", "Transfer-Encoding: chunked"]), (6000, [])],
)
def test_curl_gets_the_right_answer(server, program, tmp_path, rows, flags):
    x = np.random.default_rng(0).normal(size=(rows, 3, 4)).astype(np.float32)
    request = {"id": "7", "inputs": [TENSOR | {"shape": x.shape, "data": x.tolist()}]}
    file = tmp_path / "request.json"
    file.write_text(json.dumps(request) + "\n", encoding="utf-8-sig", newline="\r\n")
    # Over 1 MiB, curl waits for leave to send the body.
    flags = [*flags, "-sS", "--noproxy", "*", "--expect100-timeout", "60", "--data-binary"]
    printed = subprocess.check_output(
        [program("curl"), *flags, f"@{file}", server.http_address + INFER]
    )
    answer = json.loads(printed)
    [y] = answer.pop("outputs")
    assert_normalized(np.float32(y.pop("data")).reshape(x.shape), x)
    assert y == {"name": "y", "datatype": "FP32", "shape": [rows, 3, 4]}
    assert answer == {
        "model_name": "net/bn1",
        "model_version": "1",
        "id": "7",
        "parameters": {"session_version": 1},
    }


@pytest.mark.parametrize("dtype", [*JSON_DTYPES, np.float16, ml_dtypes.bfloat16], ids=str)
def test_every_dtype_is_normalized_alike_in_binary_and_in_json(stock, dtype):
    x = X.astype(dtype)
    if x.dtype.kind in "iu":
        x.flat[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    y = infer(stock, x).as_numpy("y")
    assert_normalized(y, x)
    as_json = infer(stock, x, binary_x=dtype not in JSON_DTYPES, binary_y=False)
    assert as_json.get_output("y")["data"] == y.astype(float).ravel().tolist()


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (1, 3, 1, 1), (9, 3, 224, 224)])
def test_any_shape_with_the_right_channels_will_do(stock, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert_normalized(infer(stock, x, model_version="1").as_numpy("y"), x)


def test_what_is_not_finite_travels_in_json(stock):
    x = np.float32([[np.nan, np.inf, np.inf]])
    y = infer(stock, x, binary_x=False, binary_y=False).as_numpy("y")
    np.testing.assert_array_equal(y, [[np.nan, -np.inf, np.inf]])


def test_the_server_and_its_models_describe_themselves(stock):
    assert (stock.is_server_live(), stock.is_server_ready()) == (True, True)
    assert stock.get_server_metadata()["version"] == bnserve.__version__
    ready = [stock.is_model_ready(f"net/{layer}") for layer in ("bn1", "untrained", "absent")]
    assert ready == [True, False, False]
    x = {"name": "x", "datatype": "FP32", "shape": [-1, 3]}
    assert stock.get_model_metadata("net/bn1", "1")["inputs"] == [x]
    config = stock.get_model_config("net/bn1")
    assert (config["name"], config["max_batch_size"]) == ("net/bn1", 0)
    assert config["output"] == [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1, 3]}]


def test_head_gets_no_body_and_leaves_the_connection_usable(server):
    with contextlib.closing(http.client.HTTPConnection(server.http_address)) as connection:
        for verb, body in (("HEAD", b""), ("GET", b'{"live":true}')):
            connection.request(verb, "/v2/health/live")
            response = connection.getresponse()
            assert (response.status, response.read()) == (200, body)


def test_any_name_can_be_written_in_a_path(server, stock):
    assert_normalized(infer(stock, X, "net/é ?%").as_numpy("y"), X)
    assert_normalized(infer(stock, X, "net/config").as_numpy("y"), X)
    assert ask(server, "/v2/models/net%2Fconfig", None)[1]["name"] == "net/config"


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1", None, 404, "no path '/v1'"),
        (INFER, None, 405, "expected POST"),
        ("/v2/models/net/absent/infer", BODY, 404, "no session"),
        ("/v2/models/%ff%00/infer", BODY, 400, "without NUL"),
        ("/v2/models/net/bn1/versions/2/infer", BODY, 404, "only version"),
        ("/v2/models/net/untrained/infer", BODY, 400, "no running statistics"),
        (INFER, b"", 400, "the body: expected a JSON object"),
        (INFER, b"[]", 400, "got an array"),
        pytest.param(INFER, b"[" * 100_000, 400, "a JSON object", id="deep"),
        (INFER, b"{}", 400, "inputs: expected one, named 'x'"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(server, path, body, status, words):
    got, answer = ask(server, path, body)
    assert got == status
    assert words in answer["error"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shape": None}, "x.shape: expected an array, got none"),
        ({"shape": [1.5, 3]}, "x.shape"),
        ({"datatype": "BYTES"}, "x.datatype: expected one of"),
        ({"datatype": "FP16"}, "FP16 must be sent in binary"),
        ({"data": [1, 2]}, "expected 3 elements"),
        ({"data": [1, "2", 3]}, "x.data"),
        ({"data": [1, None, 3]}, "x.data"),
        ({"data": [[1], [2], [3]]}, "one of the shape (1, 3)"),
        ({"datatype": "INT32", "data": [1, 2.5, 3]}, "x.data, as INT32"),
        ({"datatype": "INT8", "data": [1, 128, 3]}, "fit INT8"),
        ({"parameters": {"binary_data_size": 12}}, "binary_data_size: expected 0"),
        ({"parameters": {"shared_memory_region": "r"}}, "extensions"),
    ],
)
def test_a_bad_tensor_is_told_what_is_wrong(server, change, words):
    status, answer = ask(server, body=json.dumps({"inputs": [TENSOR | change]}))
    assert (status, answer["reason"]) == (400, "INVALID_ARGUMENT")
    assert words in answer["error"]


@pytest.mark.parametrize(
    "header",
    [*((JSON_LENGTH, length) for length in ("-1", "999", "²")), ("Content-Encoding", "gzip")],
)
def test_a_bad_header_is_named(server, header):
    status, answer = ask(server, headers=[header])
    assert (status, answer["error"].partition(":")[0]) == (400, header[0])


def test_no_value_in_any_place_is_an_internal_error(server):
    rng = random.Random(0)
    odd = [None, True, -1, 10**400, 0.5, "", "\ud800", [], [[]], [[1], 2], [{}], {}, {"\ud800": 1}]
    parameters = {"binary_data": False, "binary_data_size": 0}
    y = {"name": "y", "parameters": parameters}
    valid = {
        "id": "",
        "parameters": {},
        "inputs": [TENSOR | {"parameters": parameters}],
        "outputs": [y],
    }
    statuses = set()
    for _ in range(400):
        request = child = copy.deepcopy(valid)
        while child is request or (isinstance(child, dict | list) and child and rng.random() < 0.8):
            parent = child
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            child = parent[key]
        parent[key] = rng.choice(odd)
        statuses.add(ask(server, body=json.dumps(request))[0])
    assert statuses == {200, 400}


def test_limits_and_the_memory_budget_hold(server):
    with begin(server, 17 << 20) as sock:
        status, answer = answer_on(sock)
    assert (status, answer["reason"]) == (413, "MAX_MESSAGE_BYTES")
    assert ask(server, body=iter([bytes(1 << 20)] * 17))[0] == 413
    # Neither is large as it comes, but each would be as Python's floats.
    long_json = BODY + b" " * (8 << 20), {}
    for body, headers in (long_json, binary(np.zeros((1 << 20, 3), np.float32))):
        status, answer = ask(server, INFER, body, headers)
        assert (status, answer["reason"]) == (429, "MEMORY_BUDGET")


def test_a_stalled_client_stalls_only_itself(server):
    body, headers = binary(
        np.zeros((1 << 20, 3), np.float32), parameters={"binary_data_output": True}
    )
    with (
        begin(server, 0, "Unfinished: ") as silent,
        begin(server, len(BODY)) as mute,
        begin(server, len(body), f"{JSON_LENGTH}: {headers[JSON_LENGTH]}\r\n") as deaf,
    ):
        deaf.sendall(body)
        assert ask(server)[0] == 200
        status, answer = answer_on(mute)
        assert (status, answer["reason"]) == (408, "STALLED")
        assert silent.recv(1) == b""
        stalled = {"grpc_type": "http", "grpc_code": "DeadlineExceeded"}
        wait_until(lambda: server.metric("grpc_server_handled_total", **stalled) == 2)
        assert server.metric("bnserve_memory_used_bytes", use="calls") == 0


def test_the_port_is_closed_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr("bnserve_server.ports.bind", lambda *_: pytest.fail("a port was opened"))
    with bnserve_server.serve(tmp_path / "store", direct="off") as embedded:
        assert embedded.http_address is None
    with (
        pytest.raises(bnserve.FailedPrecondition, match="not loopback"),
        bnserve_server.serve(tmp_path / "store", direct="off", http="0.0.0.0:0"),
    ):
        pass


def test_tls_tokens_metrics_and_the_drain_are_those_of_grpc(start_server, tmp_path):
    authority, tokens = Authority(tmp_path, "authority"), tmp_path / "tokens"
    (cert, key), identity = authority.issue("server"), authority.issue("client")
    tokens.write_text("all\nsome models=other\n")
    server = start_server(
        http="127.0.0.1:0",
        token_file=tokens,
        tls_cert=cert,
        tls_key=key,
        tls_client_ca=authority.ca,
    )
    with server.connect(token="all", tls=bnserve.TLS(authority.ca, *identity)) as client:
        client.session("net", "bn1", channels=3).set(**STATE)

    context = ssl.create_default_context(cafile=authority.ca)
    for unproven in (None, context):
        with pytest.raises(OSError):
            ask(server, context=unproven)
    context.load_cert_chain(*identity)
    for token, status in (("all", 200), ("some", 403), ("wrong", 401)):
        for path, body in ((INFER, BODY), ("/v2/models/net/bn1/config", None)):
            assert (
                ask(server, path, body, {"Authorization": f"Bearer {token}"}, context)[0] == status
            )
    with begin(server, 1000, context=context) as sock:
        assert answer_on(sock)[0] == 401  # With no wait for the body.
    calls = {"grpc_type": "http", "grpc_method": "ModelInfer"}
    for code, count in (("OK", 1), ("PermissionDenied", 1), ("Unauthenticated", 2)):
        assert server.metric("grpc_server_handled_total", grpc_code=code, **calls) == count
    assert server.metric(
        "bnserve_transferred_bytes_total", transport="http", direction="received"
    ) == 2 * len(BODY)
    assert "CN=client" in [event.get("caller") for event in server.events("call failed")]

    renewed = authority.issue("server")[0].read_text()
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.events("reloaded the TLS certificate, key or client authority"))
    with begin(server, len(BODY), "Authorization: Bearer all\r\n", context) as sock:
        assert sock.getpeercert(binary_form=True) == ssl.PEM_cert_to_DER_cert(renewed)
        wait_until(lambda: server.metric("grpc_server_started_total", **calls) == 5)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.events("draining"))
        sock.sendall(BODY)
        assert answer_on(sock)[1]["outputs"][0]["data"] == pytest.approx([2, 1, -1], abs=1e-4)
        assert server.process.wait(15) == 0
    assert [event for event in server.events() if event["level"] == "error"] == []
