"""Our own parsers, fuzzed: each gives the right answer or an InvalidArgument."""

import contextlib
import json
import math
import os
import random

import numpy as np
import pytest
import safetensors.numpy
from google.protobuf.message import DecodeError

from bnserve import InvalidArgument, checkpoints
from bnserve_protos import v1 as pb
from bnserve_protos.wire import frames, shared_memory, tensors
from testing.faults import mutations, raw

NAMES = [("running_mean", "running_var"), ("moving_mean", "moving_variance"), ("mean", "var")]


@pytest.fixture
def chance():
    return random.Random(0)


def test_frames_are_read_as_protobuf_reads_them(chance):
    outcomes = set()
    for _ in range(20_000):
        parts = [
            pb.StreamRequest(chunk=chance.randbytes(chance.choice([0, 1, 127, 128, 300]))),
            pb.StreamRequest(calls=[{"id": 7}], release=[b"handle"]),
        ]
        data = b"".join(part.SerializeToString() for part in chance.choices(parts, k=2))
        data = chance.choice([b"", b"", b"\x0a\x00", b"\x0a\x81\x80\x80\x80\x00a"]) + data
        data = chance.choice([data, mutations.mutate_bytes(data, chance), data + b"\x0a\x00"])
        try:
            expected = pb.StreamRequest.FromString(data)
        except DecodeError:
            with pytest.raises(InvalidArgument, match=r"^message: expected"):
                frames.unpack(pb.StreamRequest, data)
            outcomes.add("refused")
        else:
            frame, chunk = frames.unpack(pb.StreamRequest, data)
            assert chunk == expected.chunk, data
            frame.chunk = expected.chunk = b""
            assert frame == expected, data
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("size", [0, 1, 127, 128, 16383, 16384, 1 << 21])
def test_frames_are_written_as_protobuf_writes_them(chance, size):
    chunk, call = chance.randbytes(size), pb.Call(moments={"x": {"data": bytes(size)}})
    data = frames.pack(frames.item(call.SerializeToString()), memoryview(chunk))
    assert pb.StreamRequest.FromString(data) == pb.StreamRequest(chunk=chunk, calls=[call])


def test_a_tensor_is_exactly_its_bytes_or_is_refused(chance):
    taken = 0
    for _ in range(10_000):
        holder = pb.MomentsRequest(x=raw.inline(np.arange(24, dtype="u2").reshape(2, 3, 4)))
        holder.x.order[:] = chance.sample(range(3), 3)
        for _ in range(chance.randrange(3)):
            mutations.mutate(holder.x, chance)
        message = holder.x
        with contextlib.suppress(InvalidArgument):
            array = tensors.NO_ATTACHMENTS.take("x", message)
            assert array.shape == tuple(message.shape)
            assert (
                array.transpose(list(message.order) or range(array.ndim)).tobytes() == message.data
            )
            taken += 1
    assert 3000 < taken < 9000


def test_a_client_maps_only_shared_memory_that_is_sealed(tmp_path):
    with contextlib.closing(shared_memory.Segment(4096)) as segment:
        segment.memory[:2] = b"bn"
        with shared_memory.Attached(os.dup(segment.fd)).memory as memory:
            assert (len(memory), memory[:2]) == (4096, b"bn")
        with pytest.raises(PermissionError):
            os.ftruncate(segment.fd, 0)
    (file := tmp_path / "file").write_bytes(bytes(4096))
    with pytest.raises(OSError, match=r"not sealed|Invalid argument"):
        shared_memory.Attached(os.open(file, os.O_RDWR))


def test_checkpoint_keys_give_their_layer_whatever_it_is_called(chance):
    pieces = ["a", "0", ".", "/", ":", "_", "é", "\n", " ", "mean", "weight", "*", "(", "\\"]
    for _ in range(3000):
        layer = "x" + "".join(chance.choices(pieces, k=chance.randrange(8)))
        prefix, suffix = chance.choice(["", "batch_stats/"]), chance.choice(["", ":0"])
        keys = [
            f"{prefix}{layer}{chance.choice('./')}{name}{suffix}" for name in chance.choice(NAMES)
        ]
        noise = ["y" + "".join(chance.choices(pieces, k=4)) for _ in range(3)]
        expected = {layer: dict(zip(["mean", "variance"], keys, strict=True))}
        assert checkpoints.find_layers(keys + noise) == expected


def test_a_garbled_checkpoint_is_loaded_or_refused(chance, client, model, tmp_path):
    client.session(model, channels=2).observe(np.eye(2))
    client.model(model).save(file := tmp_path / "saved.safetensors")
    whole, refused = file.read_bytes(), 0
    for _ in range(1500):
        file.write_bytes(mutations.mutate_bytes(whole, chance))
        try:
            checkpoints.read(file, {})
        except InvalidArgument as error:
            assert str(error).startswith(("cannot read", str(file))) or ": expected" in str(error)
            refused += 1
    assert refused > 1000


def test_nonsense_in_a_sound_checkpoint_is_loaded_or_refused(chance, client, model, tmp_path):
    values = [
        None,
        True,
        -1,
        2**70,
        10**400,
        math.inf,
        math.nan,
        "",
        "torch",
        [],
        [2**70],
        [[1]],
        {},
    ]
    arrays = [
        np.full(shape, value, float) for shape in ((), 0, 2, (2, 2)) for value in (-1, 1, math.inf)
    ]
    arrays += [np.ones(2, dtype) for dtype in ("?", "i8", "c8")] + [np.array(2**64 - 1, "u8")]
    file, loaded = tmp_path / "odd.safetensors", 0
    for index in range(800):
        settings = {"convention": "onnx", "channels": [2], "axes": [1], "epsilon": 1e-5, "decay": 0}
        layer = {"settings": settings, "primed": True, "frozen": False}
        record = {"format": 1, "layers": {"a": layer}}
        keys = "running_mean", "running_var", "weight", "bias"
        held = {f"a.{key}": np.ones(2) for key in keys}
        held |= {f"a.{key}": np.array(1) for key in ("num_batches_tracked", "count")}
        part = chance.choice([settings, layer, record, held])
        part[chance.choice(list(part))] = chance.choice(arrays if part is held else values)
        text = chance.choices([json.dumps(record), "[" * 100_000, None], (20, 1, 10))[0]
        safetensors.numpy.save_file(held, file, text and {"bnserve": text})
        with contextlib.suppress(InvalidArgument):
            client.model(f"{model}-{index}").load(file, convention="onnx")
            loaded += client.model(f"{model}-{index}").delete()
    assert 100 < loaded < 600
