"""Checkpoints that the real frameworks wrote load with every value exact."""

import argparse
import importlib
import io
import json
import shutil
import zipfile

import h5py
import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
from torch import nn

import bnserve

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras.*")
VECTORS = "mean", "variance", "scale", "bias"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.BatchNorm1d(3, eps=1e-3, momentum=0.3)
        self.block = nn.Sequential(nn.Tanh(), nn.Linear(3, 5), nn.Tanh(), nn.BatchNorm1d(5))

    def forward(self, x):
        return self.block(self.first(x))


@pytest.fixture
def net():
    torch.manual_seed(0)
    net = Net()
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    for _ in range(2):
        net(torch.randn(8, 3))
    return net.eval()


def stored(client, model):
    states = client.model(model).states().items()
    return {name: [getattr(state, field).tolist() for field in VECTORS] for name, state in states}


def held(net, prefix=""):
    return {
        prefix + name: [t.tolist() for t in (bn.running_mean, bn.running_var, bn.weight, bn.bias)]
        for name, bn in net.named_modules()
        if isinstance(bn, nn.BatchNorm1d)
    }


def settings(client, model):
    found = ((layer.layer, layer.settings) for layer in client.model(model).layers())
    return {name: (each.convention, each.axes, each.epsilon, each.decay) for name, each in found}


def deflate(path):
    with (
        zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_state_dict_loads(client, model, net, dtype):
    wrapped = nn.DataParallel(net.to(dtype))

    loaded = client.model(model).load(wrapped.state_dict(keep_vars=True))

    assert stored(client, model) == held(net)
    skipped = ["module.block.1.bias", "module.block.1.weight"]
    assert loaded == bnserve.Loaded(["block.3", "first"], skipped, 1e-5)
    assert client.session(model, "first", convention="torch").state().batches == 2


@pytest.mark.parametrize("kind", ["plain", "legacy", "deflated", "training"])
def test_a_pytorch_file_loads(client, model, net, tmp_path, kind):
    saved, path = net.state_dict(), tmp_path / "NET.PT"
    if kind == "training":
        optimizer = torch.optim.Adam(net.parameters()).state_dict()
        saved = {"model_state_dict": saved, "ema": Net().state_dict(), "optimizer": optimizer}
    torch.save(saved, path, _use_new_zipfile_serialization=kind != "legacy")
    if kind == "deflated":
        deflate(path)

    client.model(model).load(path)

    assert stored(client, model) == held(net)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pytorch_file_runs_no_code(client, model, net, tmp_path, is_zip):
    for extra, name in (Trap(tmp_path / "ran"), "open"), (argparse.Namespace(), "Namespace"):
        saved = net.state_dict() | {"extra": extra}
        torch.save(saved, tmp_path / "net.pt", _use_new_zipfile_serialization=is_zip)
        with pytest.raises(bnserve.InvalidArgument, match=f"{name} besides tensors"):
            client.model(model).load(tmp_path / "net.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_loads_under_a_prefix(client, model, net, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.net2 = net.train(), Net()

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(8, 3), 4))
    path = trainer.checkpoint_callback.best_model_path

    loaded = client.model(model).load(path, prefix="net.")

    assert stored(client, model) == held(net)
    assert {"epoch", "optimizer_states", "net2.first.running_mean"} <= set(loaded.skipped)
    with pytest.raises(bnserve.InvalidArgument, match=r"prefix 'model\.'.*'net\.block\.3'"):
        client.model(model).load(path, prefix="model.")


@pytest.mark.parametrize("safe", [True, False])
def test_a_shard_index_loads_also_from_the_hubs_cache(client, model, net, tmp_path, safe):
    for folder in "blobs", "snapshot":
        (tmp_path / folder).mkdir()
    huggingface_hub.save_torch_state_dict(
        net.state_dict(), tmp_path / "blobs", max_shard_size=40, safe_serialization=safe
    )
    [index] = (tmp_path / "blobs").glob("*.json")
    assert len(set(json.loads(index.read_text())["weight_map"].values())) > 3
    client.model(model).load(index)
    for at, path in enumerate(list((tmp_path / "blobs").iterdir())):
        path.rename(path.with_name(str(at)))
        (tmp_path / "snapshot" / path.name).symlink_to(f"../blobs/{at}")

    client.model(model + "2").load(tmp_path / "snapshot" / index.name)

    assert stored(client, model) == stored(client, model + "2") == held(net)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_an_exported_onnx_model_loads_with_its_settings(client, model, net, tmp_path, dynamo):
    nn.init.ones_(net.first.weight)  # Equal tensors are stored once.
    net.first.running_var.fill_(1)
    torch.onnx.export(net, (torch.randn(2, 3),), tmp_path / "net.onnx", dynamo=dynamo)

    loaded = client.model(model).load(tmp_path / "net.onnx")

    assert (stored(client, model), loaded.epsilon) == (held(net), None)
    assert settings(client, model) == {
        "first": ("onnx", (1,), 1e-3, 0.7),
        "block.3": ("onnx", (1,), 1e-5, 0.9),
    }


def onnx_model(values):
    names = ["s", "b", "m", "v"]
    tensors = list(map(onnx.numpy_helper.from_array, values, names))
    nodes = [
        onnx.helper.make_node("Constant", [], ["s"], value=tensors[0]),
        onnx.helper.make_node("BatchNormalization", ["x", *names], ["h"], "bn"),
        onnx.helper.make_node("BatchNormalization", ["h", *names], ["i"], "again"),
        onnx.helper.make_node("BatchNormalization", ["i", *names], ["y"], epsilon=0.5),
    ]
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "net", [], [], tensors[1:]))


def test_onnx_layers_are_named_after_their_nodes_and_may_lie_in_another_file(
    client, model, tmp_path
):
    values, path = np.random.default_rng(0).random((4, 3), np.float32), tmp_path / "in" / "net.onnx"
    path.parent.mkdir()
    onnx.save(onnx_model(values), path, save_as_external_data=True, location="x", size_threshold=0)

    client.model(model).load(path, decay=0.5)

    assert stored(client, model) == dict.fromkeys(("bn", "y"), values[[2, 3, 0, 1]].tolist())
    assert [each[2:] for each in settings(client, model).values()] == [(1e-5, 0.5), (0.5, 0.5)]
    shutil.copy(path.parent / "x", tmp_path)
    escaping = onnx.load(path, load_external_data=False)
    escaping.graph.initializer[0].external_data[0].value = "../x"
    path.write_bytes(escaping.SerializeToString())
    with pytest.raises(bnserve.InvalidArgument, match="outside"):
        client.model(model + "2").load(path)


@pytest.fixture(scope="module")
def keras():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "torch")
        return importlib.import_module("keras")


def keras_net(keras, **inner_options):
    """Return a net with random weights, and the values of its layers by name."""
    layers, rng = keras.layers, np.random.default_rng(0)
    norms = {
        "first": layers.BatchNormalization(name="first", epsilon=0.01, momentum=0.7),
        "inner/first": layers.BatchNormalization(name="first", axis=1, **inner_options),
        "narrow": layers.BatchNormalization(name="narrow", dtype="bfloat16"),
        "each/step": layers.BatchNormalization(name="step", epsilon=0.5),
    }
    inner = keras.Sequential([layers.Dense(2), norms["inner/first"]], name="inner")
    each = layers.TimeDistributed(norms["each/step"], name="each")
    x = keras.Input((4, 3))
    y = each(layers.LayerNormalization()(norms["narrow"](inner(norms["first"](x)))))
    net = keras.Model(x, y)
    for weight in net.weights:
        weight.assign(rng.random(weight.shape))
    values = {}
    for name, bn in norms.items():
        size = bn.moving_mean.shape[0]
        vectors = [bn.moving_mean, bn.moving_variance, bn.gamma, bn.beta]
        values[name] = [
            [float(at == 2)] * size if vector is None else vector.value.tolist()
            for at, vector in enumerate(vectors)
        ]
    return net, values


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("net.keras", {"scale": False}),
        ("net.keras", {"center": False, "renorm": True}),
        ("net.keras", {"center": False, "scale": False}),
        ("net.h5", {"scale": False}),
    ],
)
def test_a_keras_model_loads_with_its_settings(client, model, keras, tmp_path, file, options):
    net, values = keras_net(keras, **options)
    net.save(tmp_path / file)

    loaded = client.model(model).load(tmp_path / file)

    assert (stored(client, model), loaded.epsilon) == (values, None)
    absent = [field for field, key in (("scale", "scale"), ("bias", "center")) if key in options]
    assert loaded.missing == {"inner/first": absent}
    assert settings(client, model) == {
        "first": ("keras", (-1,), 0.01, 0.7),
        "inner/first": ("keras", (1,), 1e-3, 0.99),
        "narrow": ("keras", (-1,), 1e-3, 0.99),
        "each/step": ("keras", (-1,), 0.5, 0.99),
    }


def test_a_keras_model_whose_weights_have_no_names_takes_them_from_its_config(
    client, model, keras, tmp_path
):
    net, values = keras_net(keras, scale=False)
    net.save(tmp_path / "net.keras")
    with zipfile.ZipFile(tmp_path / "net.keras") as archive:
        archive.extractall(tmp_path / "parts")
    with h5py.File(tmp_path / "parts/model.weights.h5", "r+") as file:
        file.visititems(lambda _, item: item.attrs.pop("name", None) and None)

    client.model(model).load(shutil.make_archive(tmp_path / "old", "zip", tmp_path / "parts"))

    values["layers/time_distributed/layer"] = values.pop("each/step")
    assert stored(client, model) == values
    assert settings(client, model)["first"] == ("keras", (-1,), 0.01, 0.7)


@pytest.mark.parametrize("kind", ["whole", "sharded", "mapping"])
def test_keras_weights_load(client, model, keras, tmp_path, kind):
    net, values = keras_net(keras)
    net.compile("adam", "mse", metrics=[keras.metrics.AUC(name="area")])
    net.evaluate(np.ones((1, 4, 3)), np.ones((1, 4, 2)), verbose=0)
    if kind == "whole":
        net.save_weights(source := tmp_path / "net.weights.h5")
    elif kind == "sharded":
        net.save_weights(source := tmp_path / "net.weights.json", max_shard_size=1e-6)
    else:
        source = {weight.path: weight for weight in net.weights}

    loaded = client.model(model).load(source)

    assert (stored(client, model), loaded.epsilon) == (values, 1e-3)


def test_keras_weights_that_could_be_a_scale_or_a_bias_are_refused(client, model, keras, tmp_path):
    keras_net(keras, scale=False)[0].save_weights(tmp_path / "net.weights.h5")
    with pytest.raises(bnserve.InvalidArgument, match=r"'inner/first' .* as \.keras"):
        client.model(model).load(tmp_path / "net.weights.h5")
