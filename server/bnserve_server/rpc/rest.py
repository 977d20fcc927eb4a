"""The Open Inference Protocol's REST form: paths and JSON to its messages, and back.

pydantic-core reads and writes floats several times as fast as `json`, and unlike orjson keeps NaN.
"""

import codecs
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
from google.protobuf.message import Message
from pydantic_core import from_json, to_json

from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import InvalidArgument, NotFound, invalid
from bnserve_protos.inference import open_inference_pb2 as oip
from bnserve_server.handlers.open_inference import DATATYPES
from bnserve_server.rpc.methods import OPEN_INFERENCE, Method

JSON_LENGTH = "Inference-Header-Content-Length"
"""The header that gives the length of a body's JSON, where a tensor's bytes follow that."""

_METHODS = {method.name: method for method in OPEN_INFERENCE}
_SERVER_PATHS = {
    "/v2": "ServerMetadata",
    "/v2/health/live": "ServerLive",
    "/v2/health/ready": "ServerReady",
}
_MODEL_PATH = re.compile(r"/v2/models/(.+?)(?:/versions/([^/]+))?(?:/(infer|ready|config))?")
_MODEL_ACTIONS = {
    None: "ModelMetadata",
    "infer": "ModelInfer",
    "ready": "ModelReady",
    "config": "ModelConfig",
}
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}


@dataclass(frozen=True, slots=True)
class Route:
    """The method that a path stands for, and the model that it names."""

    method: Method
    name: str = ""
    version: str = ""

    @classmethod
    def of(cls, path: str) -> "Route":
        """Parse a path that still has its escapes, so that %2F is always part of a name."""
        if method := _SERVER_PATHS.get(path.removesuffix("/")):
            return cls(_METHODS[method])
        if not (parts := _MODEL_PATH.fullmatch(path)):
            raise NotFound(f"the server has no path {path[:200]!r}", "NO_PATH")
        name, version, action = parts.groups()
        with _named("the path"):
            name, version = (unquote(part.encode()) for part in (name, version or ""))
        return cls(_METHODS[_MODEL_ACTIONS[action]], name, version)

    @property
    def is_inference(self) -> bool:
        return self.method.request is oip.ModelInferRequest

    def request(self) -> Any:
        """Make the request of any method but inference, which the path gives in full."""
        fields = {"name": self.name, "version": self.version} if self.name else {}
        return self.method.request(**fields)


def parse_inference(
    route: Route, text: bytes, raw_bytes: int
) -> tuple[oip.ModelInferRequest, bool]:
    """Parse a request's JSON, which `raw_bytes` follow. Also say whether it wants y in binary."""
    try:
        body = _checked("the body", from_json(text.removeprefix(codecs.BOM_UTF8)), dict)
    except ValueError as error:
        raise invalid(
            "the body", f"a JSON object, or one of the length in {JSON_LENGTH}", error
        ) from None
    request = oip.ModelInferRequest(model_name=route.name, model_version=route.version)
    with _named("id"):
        request.id = _member(body, "id", str)
    is_binary = _member(_member(body, "parameters", dict), "binary_data_output", bool)
    for item in _member(body, "outputs", list)[:2]:  # The handler takes only one.
        parameters = _describe("outputs", item, request.outputs.add())
        is_binary = _checked("binary_data", parameters.get("binary_data", is_binary), bool)
    declared = []
    for item in _member(body, "inputs", list)[:2]:
        x = request.inputs.add()
        declared.append(_describe("inputs", item, x).get("binary_data_size", 0))
        with _named("x.datatype"):
            x.datatype = _member(item, "datatype", str)
        with _named("x.shape"):
            x.shape.extend(_checked("x.shape", item.get("shape"), list))
        if data := _member(item, "data", list):
            _put_data(x, data)
    if len(declared) == 1 and declared != [raw_bytes]:
        raise invalid("binary_data_size", f"{raw_bytes}, the bytes after the JSON", declared[0])
    return request, is_binary


def format_inference(response: oip.ModelInferResponse, y: Array, is_binary: bool) -> bytes:
    """Write a response's JSON, with the elements of `y` or with the size of their bytes."""
    [output] = response.outputs
    tensor: dict[str, Any] = {"name": output.name, "datatype": output.datatype, "shape": y.shape}
    if is_binary:
        tensor["parameters"] = {"binary_data_size": y.nbytes}
    else:
        tensor["data"] = y.astype(np.float64).ravel().tolist()
    body = {
        "model_name": response.model_name,
        "model_version": response.model_version,
        **({"id": response.id} if response.id else {}),
        "parameters": {name: value.int64_param for name, value in response.parameters.items()},
        "outputs": [tensor],
    }
    return to_json(body, inf_nan_mode="constants")


def plain(message: Message) -> dict[str, Any]:
    """Return a message's fields for JSON. Protobuf's own mapping would write sizes as strings."""
    fields = {}
    for field, value in message.ListFields():
        values = list(value) if field.is_repeated else [value]
        if field.message_type:
            values = [plain(item) for item in values]
        elif field.enum_type:
            values = [field.enum_type.values_by_number[item].name for item in values]
        fields[field.name] = values if field.is_repeated else values[0]
    return fields


def _describe(place: str, item: Any, tensor: oip.Tensor | oip.WantedOutput) -> Any:
    """Give `tensor` the item's name and its parameters' names, and return those parameters."""
    parameters = _member(_checked(f"an item of {place}", item, dict), "parameters", dict)
    with _named(place):
        tensor.name = _member(item, "name", str)
        for name in parameters:
            tensor.parameters.get_or_create(name)
    return parameters


def _put_data(x: oip.Tensor, data: list[Any]) -> None:
    """Put flat or nested elements in x's typed contents."""
    if x.datatype not in DATATYPES:
        return  # The handler refuses it.
    if (field := DATATYPES[x.datatype][1]) is None:
        raise invalid("x.data", f"none, as {x.datatype} must be sent in binary", "JSON")
    with _named(f"x.data, as {x.datatype}"):
        if isinstance(data[0], list):
            nested = np.array(data, object)
            if nested.shape != (shape := tuple(x.shape)):
                raise invalid("x.data", f"a flat array, or one of the shape {shape}", nested.shape)
            data = nested.ravel().tolist()
        getattr(x.contents, field).extend(data)


def _member(parent: dict[str, Any], name: str, kind: type) -> Any:
    """Return a member of a JSON object. One that is absent or null is empty or false."""
    value = parent.get(name)
    return kind() if value is None else _checked(name, value, kind)


def _checked(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        got = "none" if value is None else _KINDS.get(type(value), "a number")
        raise invalid(name, _KINDS[kind], got)
    return value


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    """Turn protobuf's refusal of a value into an error that names it."""
    try:
        yield
    except InvalidArgument:
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidArgument(f"{name}: a value does not fit: {str(error)[:200]}") from None
