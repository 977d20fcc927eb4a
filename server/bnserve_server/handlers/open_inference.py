"""The Open Inference Protocol: a session is a model named MODEL/LAYER, from x to y."""

import contextlib
import importlib.metadata

import numpy as np

from bnserve_kernels.arrays import Array, Shape
from bnserve_kernels.conventions import Settings
from bnserve_kernels.errors import NotFound, invalid
from bnserve_protos import v1 as pb
from bnserve_protos.inference import open_inference_pb2 as oip
from bnserve_protos.wire.tensors import Spec
from bnserve_protos.wire.values import Record
from bnserve_server.context import CallContext
from bnserve_server.handlers import forward, inputs
from bnserve_server.observability import records
from bnserve_server.services import Services

_VERSION = "1"
"""The protocol's versions are fixed editions of a model, and a session has only its present one."""
DATATYPES = {
    "FP16": (pb.D_TYPE_FLOAT16, None),
    "BF16": (pb.D_TYPE_BFLOAT16, None),
    "FP32": (pb.D_TYPE_FLOAT32, "fp32_contents"),
    "FP64": (pb.D_TYPE_FLOAT64, "fp64_contents"),
    "BOOL": (pb.D_TYPE_BOOL, "bool_contents"),
    "INT8": (pb.D_TYPE_INT8, "int_contents"),
    "INT16": (pb.D_TYPE_INT16, "int_contents"),
    "INT32": (pb.D_TYPE_INT32, "int_contents"),
    "INT64": (pb.D_TYPE_INT64, "int64_contents"),
    "UINT8": (pb.D_TYPE_UINT8, "uint_contents"),
    "UINT16": (pb.D_TYPE_UINT16, "uint_contents"),
    "UINT32": (pb.D_TYPE_UINT32, "uint_contents"),
    "UINT64": (pb.D_TYPE_UINT64, "uint64_contents"),
}
"""For each of the protocol's datatypes, our dtype, and the field of its typed contents."""
_NAMES = {code: name for name, (code, _) in DATATYPES.items()}
_EXTENSIONS = ("shared_memory_region", "classification")
"""Triton's parameters that change where an answer goes or what it means."""


async def server_live(
    services: Services, call: CallContext, request: object, response: oip.ServerLiveResponse
) -> None:
    response.live = True


async def server_ready(
    services: Services, call: CallContext, request: object, response: oip.ServerReadyResponse
) -> None:
    response.ready = True


async def server_metadata(
    services: Services, call: CallContext, request: object, response: oip.ServerMetadataResponse
) -> None:
    response.name, response.version = "bnserve", importlib.metadata.version("bnserve")
    response.extensions.extend(("binary_tensor_data", "model_configuration"))


async def model_ready(
    services: Services,
    call: CallContext,
    request: oip.ModelReadyRequest,
    response: oip.ModelReadyResponse,
) -> None:
    with contextlib.suppress(NotFound):
        response.ready = (
            await _session(services, call, request.name, request.version)
        ).state.primed


async def model_metadata(
    services: Services,
    call: CallContext,
    request: oip.ModelMetadataRequest,
    response: oip.ModelMetadataResponse,
) -> None:
    shape = _shortest_shape(
        (await _session(services, call, request.name, request.version)).settings
    )
    response.name, response.platform = request.name, "bnserve"
    response.versions.append(_VERSION)
    response.inputs.add(name="x", datatype="FP32", shape=shape)
    response.outputs.add(name="y", datatype="FP32", shape=shape)


async def model_config(
    services: Services,
    call: CallContext,
    request: oip.ModelConfigRequest,
    response: oip.ModelConfigResponse,
) -> None:
    session = await _session(services, call, request.name, request.version)
    config, shape = response.config, _shortest_shape(session.settings)
    config.name, config.max_batch_size = request.name, 0
    config.platform = config.backend = "bnserve"
    config.input.add(name="x", data_type=oip.TYPE_FP32, dims=shape)
    config.output.add(name="y", data_type=oip.TYPE_FP32, dims=shape)


async def model_infer(
    services: Services,
    call: CallContext,
    request: oip.ModelInferRequest,
    response: oip.ModelInferResponse,
) -> None:
    _check(request)
    session = await _session(services, call, request.model_name, request.model_version)
    [x] = request.inputs
    asked = pb.ForwardRequest(
        x=pb.Tensor(dtype=DATATYPES[x.datatype][0], shape=x.shape, attachment=0),
        session=pb.SessionRef(model=session.model, layer=session.layer),
        known_version=session.state.version,
    )
    call.attach(await _elements(call, request, inputs.spec(services, "x", asked.x)))
    answer = pb.ForwardResponse()
    await forward.forward(services, call, asked, answer)

    response.model_name, response.model_version = request.model_name, _VERSION
    response.id = request.id
    response.parameters["session_version"].int64_param = answer.update.version
    response.outputs.add(name="y", datatype=_NAMES[answer.y.dtype], shape=answer.y.shape)
    if not answer.y.HasField("attachment"):
        response.raw_output_contents.append(answer.y.data)


async def _session(services: Services, call: CallContext, name: str, version: str) -> Record:
    """Find the session named MODEL/LAYER or MODEL. The longest MODEL in scope wins."""
    if version not in ("", _VERSION):
        message = f"the only version of a model is {_VERSION!r}, not {version[:60]!r}"
        raise NotFound(message, "NO_SESSION")
    longest = services.config.max_name_bytes
    cuts = [cut for cut in range(min(len(name) - 1, longest), 0, -1) if name[cut] == "/"]
    splits = [*((name[:cut], name[cut + 1 :]) for cut in cuts), (name, "default")]
    if not (splits := [split for split in splits if call.caller.scope.has(split[0])]):
        raise call.caller.refusal(name)
    for model, layer in splits:
        possible = all(0 < len(part.encode()) <= longest for part in (model, layer))
        if possible and (
            found := await services.sessions.find(pb.SessionRef(model=model, layer=layer))
        ):
            records.current().set_model(model)
            return found
    raise NotFound(f"no session has the MODEL/LAYER name {name[:300]!r}", "NO_SESSION")


def _shortest_shape(settings: Settings) -> Shape:
    """Return the shape of a batch axis and the channels. The protocol cannot say "or more axes"."""
    axes = settings.axes_for(1 + len(settings.channels))
    rank = max([0, *axes]) + 1 - min([0, *axes])
    sizes = dict(zip(sorted(axis % rank for axis in axes), settings.channels, strict=False))
    is_flattened = len(axes) != len(settings.channels)
    return tuple(-1 if is_flattened else sizes.get(axis, -1) for axis in range(rank))


def _check(request: oip.ModelInferRequest) -> None:
    if (names := [tensor.name for tensor in request.inputs[:8]]) != ["x"]:
        raise invalid("inputs", "one, named 'x'", names)
    if (names := [tensor.name for tensor in request.outputs[:8]]) not in ([], ["y"]):
        raise invalid("outputs", "none, or one named 'y'", names)
    [x] = request.inputs
    if x.datatype not in DATATYPES:
        raise invalid("x.datatype", f"one of {', '.join(DATATYPES)}", repr(x.datatype))
    for parameters in (x.parameters, *(y.parameters for y in request.outputs)):
        if used := [name for name in _EXTENSIONS if name in parameters]:
            raise invalid("parameters", "none of Triton's extensions", used[0])


async def _elements(call: CallContext, request: oip.ModelInferRequest, spec: Spec) -> Array:
    """Return the bytes of x, from the call's attachment or its raw or typed contents."""
    [x], raw = request.inputs, request.raw_input_contents or call.attachments
    typed = {field.name: values for field, values in x.contents.ListFields()}
    if len(raw) + len(typed) > 1:
        got = f"{len(raw)} raw and {len(typed)} typed"
        raise invalid("x", "its elements once, in raw_input_contents or in contents", got)
    if not typed:
        elements = raw[0] if raw else b""
        return (
            np.frombuffer(bytearray(elements), np.uint8)
            if isinstance(elements, bytes)
            else elements
        )
    [(field, values)], expected = typed.items(), DATATYPES[x.datatype][1]
    if field != expected:
        raise invalid("x", f"{x.datatype} in {expected or 'raw_input_contents'}", field)
    if len(values) != spec.size:
        raise invalid("x", f"{spec.size} elements for shape {spec.shape}", len(values))
    if spec.dtype.kind in "iu":
        limits = np.iinfo(spec.dtype)
        ends = min(values), max(values)
        if wrong := [end for end in ends if not limits.min <= end <= limits.max]:
            raise invalid("x", f"values that fit {x.datatype}", wrong[0])
    await call.reserve(spec.nbytes)
    return np.fromiter(values, spec.dtype, spec.size).view(np.uint8)
