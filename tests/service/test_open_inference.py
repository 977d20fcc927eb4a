"""The Open Inference Protocol, through NVIDIA's own client and its own stubs."""

import importlib.metadata

import grpc
import ml_dtypes
import numpy as np
import pytest

from testing import reference

triton = pytest.importorskip("tritonclient.grpc")
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc  # noqa: E402
from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402

STATE = {"mean": [1, 2, 3], "variance": [4, 5, 6], "scale": [2, -1, 0.5], "bias": [0, 1, -1]}
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
FIELDS = {
    "float32": "fp32", "float64": "fp64", "bool": "bool",
    "int8": "int", "int16": "int", "int32": "int", "int64": "int64",
    "uint8": "uint", "uint16": "uint", "uint32": "uint", "uint64": "uint64",
}  # fmt: skip


@pytest.fixture(scope="module")
def stock(server):
    with triton.InferenceServerClient(server.address) as connected:
        yield connected


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture
def name(client, model):
    client.session(model, "bn1", channels=3).set(**STATE)
    return f"{model}/bn1"


def infer(stock, name, x=X, **options):
    tensor = triton.InferInput("x", x.shape, np_to_triton_dtype(x.dtype))
    return stock.infer(name, [tensor.set_data_from_numpy(x)], **options)


def assert_normalized(y, x):
    expected = reference.forward(x, **STATE)
    assert y.dtype == reference.output_dtype(x)
    reference.assert_within(y, expected.y, expected.tolerance)


@pytest.mark.parametrize("dtype", [*FIELDS, np.float16, ml_dtypes.bfloat16], ids=str)
def test_raw_contents_of_every_dtype_are_normalized(stock, name, dtype):
    x = X.astype(dtype)
    assert_normalized(infer(stock, name, x).as_numpy("y"), x)


@pytest.mark.parametrize("dtype", FIELDS)
def test_typed_contents_of_every_dtype_are_normalized(stub, name, dtype):
    x = X.astype(dtype)
    if x.dtype.kind in "iu":
        x.flat[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    contents = {f"{FIELDS[dtype]}_contents": x.ravel().tolist()}
    tensor = {"name": "x", "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}
    request = service_pb2.ModelInferRequest(
        model_name=name, inputs=[tensor | {"contents": contents}]
    )
    assert_normalized(triton.InferResult(stub.ModelInfer(request)).as_numpy("y"), x)


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (1, 3, 1, 1), (9, 3, 224, 224)])
def test_any_shape_with_the_right_channels_will_do(stock, name, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert_normalized(infer(stock, name, x).as_numpy("y"), x)


def test_the_response_names_its_request_and_the_statistics(stock, client, model, name):
    client.session(model, "bn1").set(bias=STATE["bias"])
    wanted = [triton.InferRequestedOutput("y")]
    response = infer(stock, name, model_version="1", request_id="7", outputs=wanted).get_response()
    assert (response.model_name, response.model_version, response.id) == (name, "1", "7")
    assert response.parameters["session_version"].int64_param == 2
    assert client.session(model, "bn1").state().version == 2


@pytest.mark.parametrize(
    ("rest", "layer", "suffix"),
    [("/net", "bn", "/net/bn"), ("", "block/bn", "/block/bn"), ("/net", "default", "/net")],
)
def test_model_and_layer_may_hold_slashes(stock, client, model, rest, layer, suffix):
    client.session(model + rest, layer, channels=3).set(**STATE)
    assert_normalized(infer(stock, model + suffix).as_numpy("y"), X)


def test_of_two_sessions_with_one_name_the_longer_model_wins(stock, client, model):
    client.session(model, "a/b", channels=3).set(mean=[0, 0, 0])
    client.session(f"{model}/a", "b", channels=3).set(**STATE)
    assert_normalized(infer(stock, f"{model}/a/b").as_numpy("y"), X)


def test_the_server_describes_itself(stock):
    metadata = stock.get_server_metadata()
    assert (stock.is_server_live(), stock.is_server_ready()) == (True, True)
    assert (metadata.name, metadata.version) == ("bnserve", importlib.metadata.version("bnserve"))


def test_a_model_is_ready_once_it_has_statistics(stock, client, model):
    assert not stock.is_model_ready(f"{model}/bn1")
    bn = client.session(model, "bn1", channels=3)
    assert not stock.is_model_ready(f"{model}/bn1")
    with pytest.raises(InferenceServerException, match="no running statistics"):
        infer(stock, f"{model}/bn1")
    bn.observe(X)
    assert stock.is_model_ready(f"{model}/bn1")
    assert not stock.is_model_ready(f"{model}/bn1", "2")


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"channels": 3}, [-1, 3]),
        ({"channels": 3, "convention": "keras"}, [-1, 3]),
        ({"channels": 3, "axes": 2}, [-1, -1, 3]),
        ({"channels": (3, 5), "convention": "running"}, [-1, 3, 5]),
        ({"channels": (3, 5), "convention": "singa"}, [-1, 3, 5]),
        ({"channels": (3, 5), "axes": (1, -1)}, [-1, 3, 5]),
    ],
)
def test_metadata_gives_a_shape_that_works(stock, client, model, settings, shape):
    client.session(model, **settings).set(mean=np.zeros(settings["channels"]), count=1)
    metadata = stock.get_model_metadata(model)
    tensors = [(t.name, t.datatype, t.shape) for t in (*metadata.inputs, *metadata.outputs)]
    assert tensors == [("x", "FP32", shape), ("y", "FP32", shape)]
    config = stock.get_model_config(model).config
    described = [(t.name, t.data_type, t.dims) for t in (*config.input, *config.output)]
    assert described == [(name, model_config_pb2.TYPE_FP32, shape) for name in "xy"]
    assert (config.name, config.max_batch_size) == (model, 0)
    x = np.zeros(np.abs(shape), np.float32)
    np.testing.assert_array_equal(infer(stock, model, x).as_numpy("y"), x)


@pytest.mark.parametrize("absent", ["", "/", "absent", "absent/bn1", "a/" * 50_000], ids=len)
def test_an_unknown_model_is_not_found(stock, absent):
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        infer(stock, absent)


TYPED = {"raw_input_contents": []}


@pytest.mark.parametrize(
    ("tensor", "fields", "words"),
    [
        ({"name": "input"}, {}, "inputs: expected one, named 'x'"),
        ({}, {"inputs": []}, "inputs: expected one, named 'x'"),
        ({}, {"outputs": [{"name": "z"}]}, "outputs: expected none, or one named 'y'"),
        ({"datatype": "BYTES"}, {}, "x.datatype: expected one of FP16"),
        ({"shape": [-1, 3]}, {}, "x.shape: expected sizes ≥ 0"),
        ({"shape": [3, 1]}, {}, "channels"),
        ({"shape": [2, 3]}, {}, "x: expected 24 bytes"),
        ({}, TYPED, "x: expected 12 bytes"),
        ({}, {"raw_input_contents": [bytes(12)] * 2}, "its elements once"),
        ({"contents": {"fp32_contents": [0] * 3}}, {}, "its elements once"),
        ({"contents": {"fp32_contents": [0] * 2}}, TYPED, "x: expected 3 elements"),
        ({"contents": {"fp64_contents": [0] * 3}}, TYPED, "FP32 in fp32_contents"),
        ({"datatype": "FP16", "contents": {"fp32_contents": [0] * 3}}, TYPED, "FP16 in raw"),
        ({"datatype": "INT8", "contents": {"int_contents": [0, 128, 0]}}, TYPED, "fit INT8"),
        ({"parameters": {"shared_memory_region": {"string_param": "r"}}}, {}, "extensions"),
        ({}, {"outputs": [{"name": "y", "parameters": {"classification": {}}}]}, "extensions"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(stub, name, tensor, fields, words):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3]} | tensor
    fields = {"model_name": name, "inputs": [tensor], "raw_input_contents": [bytes(12)]} | fields
    with pytest.raises(grpc.RpcError) as refusal:
        stub.ModelInfer(service_pb2.ModelInferRequest(**fields))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in refusal.value.details()


def test_tokens_limits_and_metrics_are_those_of_every_other_call(start_server, tmp_path):
    for token in ("writer", "reader"):
        (tmp_path / token).write_text(token)
    server = start_server(
        token_file=tmp_path / "writer", read_token_file=tmp_path / "reader", max_tensor_bytes=100
    )
    with server.connect(token="writer") as client:
        client.session("net", "bn1", channels=3).set(**STATE)

    with triton.InferenceServerClient(server.address) as stock:
        reader = {"authorization": "Bearer reader"}
        assert_normalized(infer(stock, "net/bn1", headers=reader).as_numpy("y"), X)
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            infer(stock, "net/bn1")
        with pytest.raises(InferenceServerException, match="--max-tensor-bytes"):
            infer(stock, "net/bn1", X.astype(np.float64), headers=reader)

    for code in ("OK", "Unauthenticated", "ResourceExhausted"):
        labels = {"grpc_service": "inference.GRPCInferenceService", "grpc_code": code}
        assert server.metric("grpc_server_handled_total", **labels) == 1
