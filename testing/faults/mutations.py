"""Valid requests for every RPC, and random mutations of their fields and bytes."""

import math

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from bnserve_protos import v1 as pb
from bnserve_protos.inference import open_inference_pb2 as oip
from testing.faults.raw import inline

TARGET = "target"
_WHOLE = [0, 0, 1, 1, 2, 2, 3, 3, 4, -1, -2, 64, 65, 4097, 2**31 - 1, -(2**31), 2**32 - 1, 2**40]
_WHOLE += [2**62 - 1, 2**62, 2**63 - 1, -(2**63), 2**64 - 1]
_REAL = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-320, 1e308, -1e308, math.inf, -math.inf, math.nan]
_TEXT = ["", TARGET, TARGET, "default", "other", "a\0b", "\0", "x" * 257, "é" * 3000, "%s{0}"]
_TEXT += ["../up", "'; DROP TABLE bnserve_sessions; --", "\x1b[2J\n", "torch", "singa", "running"]
_TEXT += ["x", "FP16", "INT8", "UINT64", f"{TARGET}/default", "/", "1"]
_DTYPES = ["f2", "f4", "f8", "f8", "?", "i1", "u1", "i4", "i8", "u8"]
_SHAPES = [(), (0,), (1,), (3,), (3,), (4,), (1, 3), (0, 3), (3, 0), (4, 3), (4, 3, 2), (1,) * 33]


def examples(id):
    """Return a valid request for each method of both services, by its field in a stream's Call."""
    x, vector = inline(np.arange(24, dtype=np.float32).reshape(4, 3, 2)), inline(np.ones(3))
    session, model = {"model": TARGET}, {"model": TARGET}
    given = {"mean": vector, "variance": vector}
    moments = {"count": {"each": 5}, **given}
    sums = {"count": {"each": 5}, "dscale": vector, "dbias": vector}
    sync = {"group": id, "size": 1}
    settings = {"channels": {"sizes": [3]}}
    layers = [{"name": "default", "settings": settings, "state": moments}]
    write = {"session": session, "request_id": id}
    observations = [{"layer": "default", "channels": 3, "batches": 1, "count": {"each": 5}}]
    many = {"model": TARGET, "observations": observations, "moments": inline(np.ones(6))}
    return [
        {"forward": {"x": x}},
        {"forward": {"x": x, "scale": vector, "mask": inline([True, False]), **given}},
        {"forward": {"x": x, "training": True, "keep": True, **write}},
        {"forward": {"x": x, "training": True, "sync": sync, **write}},
        {"forward": {"x": x, "update": True, **write}},
        {"backward": {"x": x, "dy": x, **given}},
        {"backward": {"x": x, "dy": x, "training": True, "sums": sums, **given}},
        {"backward": {"x": x, "dy": x, "training": True, "sync": sync, "session": session} | given},
        {"moments": {"x": x}},
        {"moments_backward": {"x": x, "dmean": vector, "dmean_square": vector}},
        {"create_session": {"settings": settings, **write}},
        {"get_session": {"session": session}},
        {"list_sessions": {"model": model, "page_size": 2}},
        {"update_session": {"state": given, "settings": {"decay": 0.5}, **write}},
        {"delete_session": {"session": {"model": TARGET, "layer": "other"}}},
        {"observe": {"x": x, "return_session": True, **write}},
        {"observe": {"moments": moments, **write}},
        {"observe_many": many},
        {"merge": {"session": session, "sync": sync, "moments": moments}},
        {"merge": {"session": session, "sync": sync, "sums": sums}},
        {"get_model": {"model": model}},
        {"get_drift": {"model": TARGET, "channels": 2}},
        {"list_models": {"page_size": 2}},
        {"set_model": {"model": model, "layers": layers, "replace": True}},
        {"copy_model": {"source": model, "target": {"model": "other"}, "overwrite": True}},
        {"update_model": {"model": "other", "reset": True, "frozen": False}},
        {"merge_models": {"model": "other", "sources": [model]}},
        {"diff_models": {"model": model, "other": model}},
        {"delete_model": {"model": {"model": "other"}}},
        {"get_history": {"model": TARGET}},
        {"undo": {"model": "other"}},
    ]


def inference_examples():
    """Return valid requests of the Open Inference Protocol."""
    x = {"name": "x", "datatype": "FP32", "shape": [2, 3]}
    typed = x | {"datatype": "INT8", "contents": {"int_contents": range(6)}}
    return [
        oip.ModelReadyRequest(name=TARGET),
        oip.ModelMetadataRequest(name=TARGET),
        oip.ModelConfigRequest(name=TARGET),
        oip.ModelInferRequest(model_name=TARGET, inputs=[x], raw_input_contents=[bytes(24)]),
        oip.ModelInferRequest(model_name=TARGET, inputs=[typed]),
    ]


def mutate(message, rng):
    """Change one field, at any depth, to a value of the right type."""
    if not message.DESCRIPTOR.fields:
        return
    present = [field for field, _ in message.ListFields()]
    fields = present if present and rng.random() < 0.6 else message.DESCRIPTOR.fields
    field = rng.choice(fields)
    value = getattr(message, field.name)
    if field in present and rng.random() < 0.12:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        mutate(value[rng.choice(_TEXT)], rng)
    elif field.message_type:
        if field.is_repeated:
            value = rng.choice(value) if value and rng.random() < 0.8 else value.add()
        if isinstance(value, pb.Tensor) and rng.random() < 0.6:
            value.CopyFrom(_tensor(rng))
        else:
            mutate(value, rng)
    elif not field.is_repeated:
        setattr(message, field.name, _scalar(field, rng))
    elif value and rng.random() < 0.6:
        value[rng.randrange(len(value))] = _scalar(field, rng)
    else:
        value.extend(_scalar(field, rng) for _ in range(rng.choice([1, 1, 2, 70])))


def mutate_bytes(data, rng):
    """Return `data` with a few bytes changed, cut out, repeated or put in."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([1, 1, 1, 2, 8, len(data)])
        old = bytes(data[start:end])
        data[start:end] = rng.choice(
            [
                rng.randbytes(len(old)),
                b"\xff" * len(old),
                b"",
                old * 2,
                rng.randbytes(3) + old,
            ]
        )
    return bytes(data)


def _tensor(rng):
    shape, dtype = rng.choice(_SHAPES), np.dtype(rng.choice(_DTYPES))
    size = math.prod(shape)
    if rng.random() < 0.5:
        return inline(np.frombuffer(rng.randbytes(size * dtype.itemsize), dtype).reshape(shape))
    with np.errstate(all="ignore"):
        return inline(np.array(rng.choices(_REAL, k=size)).astype(dtype).reshape(shape))


def _scalar(field, rng):
    match field.cpp_type:
        case Field.CPPTYPE_STRING if field.type == Field.TYPE_BYTES:
            return rng.randbytes(rng.choice([0, 1, 16, 24, 96]))
        case Field.CPPTYPE_STRING:
            return rng.choice(_TEXT)
        case Field.CPPTYPE_DOUBLE | Field.CPPTYPE_FLOAT:
            return rng.choice(_REAL)
        case Field.CPPTYPE_BOOL:
            return rng.random() < 0.7
        case Field.CPPTYPE_ENUM:
            return rng.randrange(-1, 16)
    least, end = {
        Field.CPPTYPE_INT32: (-(2**31), 2**31),
        Field.CPPTYPE_UINT32: (0, 2**32),
        Field.CPPTYPE_INT64: (-(2**63), 2**63),
        Field.CPPTYPE_UINT64: (0, 2**64),
    }[field.cpp_type]
    return rng.choice([value for value in _WHOLE if least <= value < end])
