"""What a checkpoint may hold or lack, and checkpoints that are damaged, false or too large."""

import asyncio
import io
import json
import random
import subprocess
import sys
import threading
import tracemalloc
import zipfile

import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from safetensors.numpy import save_file

import bnserve
from bnserve import checkpoints
from testing.faults import mutations
from tests.checkpoints.test_frameworks import deflate, onnx_model, stored

VALUES = np.arange(1.0, 9).reshape(4, 2)
MEAN, VARIANCE, SCALE, BIAS = VALUES
STATISTICS = {"bn.running_mean": MEAN, "bn.running_var": VARIANCE}
NNX = {"mean": MEAN, "var": VARIANCE, "scale": SCALE, "bias": BIAS}
LINEN = {
    "params": {"net": {"bn": {"scale": SCALE, "bias": BIAS}}},
    "batch_stats": {"net": {"bn": {"mean": MEAN, "var": VARIANCE}}},
}


@pytest.mark.parametrize(
    ("mapping", "prefix", "layer"),
    [
        (LINEN, "", "net.bn"),
        (LINEN, "net.", "bn"),
        ({f"bn.{name}.value": value for name, value in NNX.items()}, "", "bn"),
        ({"layers": {0: {name: {"value": value} for name, value in NNX.items()}}}, "", "layers.0"),
        ({("net", "bn", name): value.tolist() for name, value in NNX.items()}, "net", "bn"),
        ({"module.net": NNX, "module.net2": NNX}, "net", "default"),
        ({"module": {"bn": NNX}, "bn": NNX}, "module.", "bn"),
    ],
)
def test_flaxs_variables_load_flat_or_nested(any_client, model, mapping, prefix, layer):
    any_client.model(model).load(mapping, prefix=prefix)

    assert stored(any_client, model) == {layer: VALUES.tolist()}
    assert any_client.session(model, layer).settings.convention == "flax"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", [np.float32, ">f8", ml_dtypes.bfloat16])
def test_an_npz_file_loads(client, model, tmp_path, save, dtype):
    arrays = {f"bn/{name}": value.astype(dtype) for name, value in NNX.items()}
    save(tmp_path / "net.npz", notes=np.array({"any": "object"}), **arrays)

    assert client.model(model).load(tmp_path / "net.npz").skipped == ["notes"]
    assert stored(client, model) == {"bn": VALUES.tolist()}


def test_a_saved_model_loads_under_a_prefix(client, model, tmp_path):
    client.model(model).load({"a": {"bn": NNX}, "b": {"bn": NNX}}, epsilon=0.5)
    client.model(model).save(tmp_path / "saved")

    assert client.model(model + "2").load(tmp_path / "saved", prefix="b.").layers == ["bn"]
    assert client.session(model + "2", "bn").settings.epsilon == 0.5


def test_a_missing_scale_is_reported(client, model):
    loaded = client.model(model).load(STATISTICS | {"bn.bias": BIAS})

    assert loaded.missing == {"bn": ["scale"]}
    assert stored(client, model)["bn"][2:] == [[1, 1], BIAS.tolist()]


@pytest.mark.parametrize("names", [("mean", "var"), ("running_mean", "running_var")])
@pytest.mark.parametrize("count", [20000.0001, np.array([20000.0001]), np.full(2, 20000)])
def test_a_normalizers_count_is_taken_and_pooling_goes_on(client, model, names, count):
    client.model(model).load(dict(zip(names, VALUES, strict=False)) | {"count": count})

    client.session(model).observe(np.tile(MEAN + 2, (20000, 1)))

    state = client.session(model).state()
    assert (state.count, state.mean.tolist()) == (40000, (MEAN + 1).tolist())


def test_statistics_without_a_count_do_not_inherit_the_sessions(client, model):
    for name, averaging in (model, "exponential"), (model + "2", "pooled"):
        bn = client.session(name, "bn", channels=2, convention="torch", averaging=averaging)
        bn.observe(VALUES)

    client.model(model).load(STATISTICS)

    assert client.session(model, "bn").state().count == 0
    with pytest.raises(bnserve.InvalidArgument, match=r"^count: .*pooled"):
        client.model(model + "2").load(STATISTICS)


def test_a_variance_just_below_zero_is_taken_as_zero_and_reported(client, model):
    given = STATISTICS | {"bn.running_var": (variance := np.array([-1e-6, 2]))}

    assert client.model(model).load(given).clamped == ["bn"]
    assert (stored(client, model)["bn"][1], variance[0]) == ([0, 2], -1e-6)
    with pytest.raises(bnserve.InvalidArgument, match=r"^variance: .*'bn'"):
        client.model(model + "2").load(given, epsilon=1e-7)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (torch.nn.BatchNorm1d(100), "path: expected a path, or a mapping"),
        ({f"fc{at}.weight": np.ones(99) for at in range(999)}, "holds no batch normalization"),
        ({"mean": MEAN, "var": VARIANCE}, "convention: expected one of"),
        (STATISTICS | {"bn.count": np.nan}, "'bn.count': expected a count"),
        (STATISTICS | {"bn.count": -3}, "'bn.count': expected whole numbers"),
        (STATISTICS | {"bn.weight": np.ones(3)}, "'bn.weight': expected shape"),
        (STATISTICS | {"bn.weight": ["a", "b"]}, "'bn.weight': expected dtype"),
        ("absent.pt", "it does not exist"),
        (".", "not a regular file"),
        (__file__, "it is not a safetensors, PyTorch"),
    ],
    ids=range(10),
)
def test_what_cannot_be_loaded_gets_a_short_message(client, model, source, message):
    with pytest.raises(bnserve.InvalidArgument, match=message) as caught:
        client.model(model).load(source)
    assert len(str(caught.value)) < 300


def test_a_missing_library_is_named(client, model, tmp_path, monkeypatch):
    h5py.File(tmp_path / "net.weights.h5", "w").close()
    monkeypatch.delitem(sys.modules, "bnserve.checkpoints.keras_file", raising=False)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(bnserve.FailedPrecondition, match=r"needs h5py: .*bnserve\[keras\]"):
        client.model(model).load(tmp_path / "net.weights.h5")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_was_edited_on_windows_loads(client, model, tmp_path, encoding):
    save_file(STATISTICS, tmp_path / "é.safetensors")
    places = dict.fromkeys(STATISTICS, "é.safetensors") | {"fc.weight": "never downloaded"}
    text = json.dumps({"weight_map": places}, indent=1, ensure_ascii=False)
    (tmp_path / "INDEX.JSON").write_text(text, encoding, newline="\r\n")

    assert client.model(model).load(tmp_path / "INDEX.JSON").layers == ["bn"]
    (tmp_path / "INDEX.JSON").write_text(text[:-1], encoding)
    with pytest.raises(bnserve.InvalidArgument, match=r"not valid JSON: .* line \d"):
        client.model(model).load(tmp_path / "INDEX.JSON")


def test_no_file_reaches_outside_its_folder(client, model, tmp_path):
    save_file(STATISTICS, outside := tmp_path / "outside")
    (folder := tmp_path / "folder").mkdir()
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for shard in "../outside", str(outside), "link", "up/outside", ["../outside"]:
        index = {"weight_map": dict.fromkeys(STATISTICS, shard)}
        (folder / "index.json").write_text(json.dumps(index))
        with pytest.raises(bnserve.InvalidArgument, match="lies outside its folder"):
            client.model(model).load(folder / "index.json")

    with h5py.File(folder / "net.h5", "w") as file:
        for key in STATISTICS:
            file.create_dataset(key, (2,), "f8", external=[(outside, 0, 16)])
    with pytest.raises(bnserve.InvalidArgument, match="stored in another file"):
        client.model(model).load(folder / "net.h5")


def write_npz(path, shapes, descr="<f8"):
    with zipfile.ZipFile(path, "w") as archive:
        for key, shape in shapes.items():
            header = {"descr": descr, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member := io.BytesIO(), header)
            archive.writestr(f"{key}.npy", member.getvalue())


def write_hdf5(path, shapes):
    with h5py.File(path, "w") as file:
        for key, shape in shapes.items():
            file.create_dataset(key, shape, "f8")


def write_torch(path, shapes):
    torch.save({key: torch.ones(1).expand(shape) for key, shape in shapes.items()}, path)


def write_onnx(path, shapes):
    model = onnx_model(VALUES)
    for tensor in *model.graph.initializer, model.graph.node[0].attribute[0].t:
        tensor.dims[:] = shapes["0.running_mean"]
    onnx.save(model, path, "protobuf")


def layers_of(count, channels):
    return {f"{at}.running_{name}": (channels,) for at in range(count) for name in ("mean", "var")}


def test_sizes_are_held_to_the_servers_limits_before_anything_is_allocated(start_server, tmp_path):
    server = start_server(memory_budget="64MiB", max_channels=500_000, max_tensor_bytes="16MiB")
    path, cases = tmp_path / "file", []

    def keep(error, message):
        cases.append((path.rename(tmp_path / str(len(cases))), error, message))

    for write in write_npz, write_hdf5, write_torch, write_onnx:
        write(path, layers_of(1, 2**40))
        keep(bnserve.ResourceExhausted, "--max-channels")
        write(path, layers_of(50, 500_000))
        keep(bnserve.ResourceExhausted, "--memory-budget")
    for write in write_npz, write_hdf5, write_torch:
        write(path, layers_of(1, 2) | {"0.count": (2**28,)})
        keep(bnserve.InvalidArgument, "'0.count': expected shape")
    write_npz(path, layers_of(1, 2), "|V1000000000")
    keep(bnserve.InvalidArgument, "not numbers")
    torch.save({"zeros": torch.zeros(5 << 20)}, path)
    deflate(path)
    keep(bnserve.ResourceExhausted, "--max-tensor-bytes")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", bytes(20 << 20))
    keep(bnserve.ResourceExhausted, "--max-tensor-bytes")
    path.write_bytes(b"\x08" + bytes(20 << 20))
    keep(bnserve.ResourceExhausted, "--max-tensor-bytes")

    with server.connect() as client:
        client.models()  # Connecting takes memory of its own.
        tracemalloc.start()
        try:
            for file, error, message in cases:
                with pytest.raises(error, match=message):
                    client.model("net").load(file)
                assert tracemalloc.get_traced_memory()[1] < 8 << 20, file
        finally:
            tracemalloc.stop()
        tensors = {key: torch.tensor(value) for key, value in STATISTICS.items()}
        torch.save(tensors | {"large": torch.zeros(5 << 20)}, path)
        assert client.model("net").load(path).skipped == ["large"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["npz", "torch", "onnx"])
def test_a_garbled_file_is_loaded_or_refused_in_one_line(tmp_path, kind):
    path, chance, refused = tmp_path / "file.npz", random.Random(0), 0
    if kind == "npz":
        np.savez(path, **STATISTICS)
    elif kind == "torch":
        torch.save({key: torch.tensor(value) for key, value in STATISTICS.items()}, path)
    else:
        onnx.save(onnx_model(VALUES), path, "protobuf")
    whole = path.read_bytes()
    for _ in range(200):
        path.write_bytes(mutations.mutate_bytes(whole, chance))
        try:
            checkpoints.read(path, {}, limits=checkpoints.Limits(1000, 1000, 1 << 20))
        except (bnserve.InvalidArgument, bnserve.ResourceExhausted) as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 50


def test_the_async_client_reads_a_mapping_on_another_thread(server, model):
    threads = set()

    class Spy:
        def __array__(self, dtype=None, copy=None):
            threads.add(threading.current_thread())
            return MEAN

    async def main():
        async with bnserve.aio.connect(server.address) as client:
            return await client.model(model).load(STATISTICS | {"bn.running_mean": Spy()})

    assert asyncio.run(main()).layers == ["bn"]
    assert threads
    assert threading.current_thread() not in threads


def test_a_program_that_has_not_imported_ml_dtypes_loads_bfloat16(server, model, tmp_path):
    values = np.array([1.5, 2.5], ml_dtypes.bfloat16)
    safetensors.numpy.save_file(
        {"bn.running_mean": values, "bn.running_var": values}, path := tmp_path / "m.safetensors"
    )
    script = f"""
import sys, bnserve
assert "ml_dtypes" not in sys.modules
with bnserve.connect({server.address!r}) as client:
    client.model({model!r}).load({str(path)!r})
    assert client.session({model!r}, "bn").state().mean.tolist() == [1.5, 2.5]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
