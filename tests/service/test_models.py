"""Whole models: load, save, snapshot, restore and copy."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import bnserve
from bnserve_protos import v1 as pb
from testing.clients import stubs

VALUES = np.arange(1.0, 9).reshape(4, 2)


def everything(client, model):
    """Every setting and every field of every state, but for the versions."""
    states = client.model(model).states()
    return {
        layer.layer: (
            layer.settings,
            layer.frozen,
            [
                np.asarray(field).tolist()
                for field in dataclasses.astuple(
                    dataclasses.replace(states[layer.layer], version=0)
                )
            ],
        )
        for layer in client.model(model).layers()
    }


@pytest.mark.parametrize(
    ("convention", "layer", "keys", "epsilon"),
    [
        (
            "torch",
            "a.bn",
            ["a.bn.running_mean", "a.bn.running_var", "a.bn.weight", "a.bn.bias"],
            1e-5,
        ),
        ("torch", "default", ["running_mean", "running_var", "weight", "bias"], 1e-5),
        (
            "keras",
            "bn",
            ["bn/moving_mean:0", "bn/moving_variance:0", "bn/gamma:0", "bn/beta:0"],
            1e-3,
        ),
        ("keras", "BN", ["BN.Moving_Mean", "BN.Moving_Variance", "BN.Gamma", "BN.Beta"], 1e-3),
        (
            "flax",
            "Net/BN_0",
            [
                f"{key}".replace(":", "/Net/BN_0/")
                for key in ("batch_stats:mean", "batch_stats:var", "params:scale", "params:bias")
            ],
            1e-5,
        ),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_each_frameworks_keys_are_found(
    client, model, tmp_path, convention, layer, keys, epsilon, dtype
):
    others = {"fc.weight": np.ones((2, 2)), "fc.bias": np.ones(2), "input.mean": np.ones(3)}
    save_file(dict(zip(keys, VALUES.astype(dtype), strict=True)) | others, tmp_path / "m")

    loaded = client.model(model).load(tmp_path / "m", convention=convention)

    assert loaded == bnserve.Loaded([layer], sorted(others), epsilon)
    state = client.session(model, layer, convention=convention).state()
    np.testing.assert_array_equal([state.mean, state.variance, state.scale, state.bias], VALUES)


def test_the_published_resnet_loads_whole(client, model, resnet18_file):
    loaded = client.model(model).load(resnet18_file)

    weights, state = load_file(resnet18_file), client.session(model, "layer4.1.bn2").state()
    assert (len(loaded.layers), len(loaded.skipped)) == (20, 22)
    np.testing.assert_array_equal(state.variance, weights["layer4.1.bn2.running_var"])
    assert state.batches == weights["layer4.1.bn2.num_batches_tracked"]


def test_save_and_load_round_trip_exactly(any_client, model, tmp_path):
    x = np.random.default_rng(0).normal(size=(6, 3, 5000))
    any_client.session(model, "untrained", channels=2, convention="keras", decay=0.5)
    any_client.session(model, "params/x.mean", channels=(3, 5000), convention="singa").observe(x)
    any_client.session(model, "scalar", channels=(), convention="running").observe(x)
    masked = any_client.session(model, "masked", channels=3, averaging="pooled", epsilon=0.25)
    masked.observe(x, mask=x > 0)
    masked.freeze()

    any_client.model(model).save(tmp_path / "m")
    loaded = any_client.model(model + "2").load(tmp_path / "m")

    assert (loaded.skipped, loaded.epsilon) == ([], None)
    assert everything(any_client, model + "2") == everything(any_client, model)


@pytest.mark.parametrize(
    ("variance", "error"),
    [
        ([1.0, -1], bnserve.InvalidArgument),
        ([1.0, np.nan], bnserve.InvalidArgument),
        ([1.0, 1, 1], bnserve.Conflict),
    ],
)
def test_one_bad_layer_loads_none(client, model, tmp_path, variance, error):
    for layer in "ac":
        client.session(model, layer, channels=2)
    before = everything(client, model)
    tensors = {f"{layer}.running_{name}": np.ones(2) for layer in "ab" for name in ("mean", "var")}
    tensors |= {"c.running_mean": np.ones(len(variance)), "c.running_var": np.array(variance)}
    save_file(tensors, tmp_path / "m")

    with pytest.raises(error, match="'c'"):
        client.model(model).load(tmp_path / "m", convention="onnx")
    assert everything(client, model) == before


def test_restore_brings_back_the_snapshot_under_new_versions(any_client, model):
    kept, deleted = (any_client.session(model, layer, channels=2) for layer in ("kept", "deleted"))
    kept.observe(VALUES)
    before, whole = everything(any_client, model), any_client.model(model)
    whole.snapshot("before")
    kept.observe(VALUES)
    kept.configure(epsilon=1.0)
    deleted.delete()
    any_client.session(model, "later", channels=1)

    assert whole.restore("before") == ["deleted", "kept"]

    assert everything(any_client, model) == before
    assert kept.state().version == 4
    with pytest.raises(bnserve.NotFound):
        deleted.state()


def test_a_copy_goes_its_own_way_and_overwrites_only_when_told(client, model):
    client.session(model, channels=2).observe(VALUES)
    whole = client.model(model)
    whole.copy(model + "2")
    whole.snapshot("s")
    client.session(model + "2").observe(VALUES)

    assert (client.session(model).state().batches, client.session(model + "2").state().batches) == (
        1,
        2,
    )
    for again in (lambda **o: whole.copy(model + "2", **o), lambda **o: whole.snapshot("s", **o)):
        with pytest.raises(bnserve.Conflict, match="already exists"):
            again()
        again(overwrite=True)
    assert client.session(model + "2").state().batches == 1


def test_deleting_a_model_leaves_its_snapshots(client, model):
    client.session(model, channels=2)
    whole = client.model(model)
    whole.snapshot("s")

    assert (whole.delete(), whole.layers(), whole.snapshots()) == (1, [], ["s"])
    whole.delete(snapshot="s")
    for call in (whole.delete, whole.states, lambda: whole.restore("s")):
        with pytest.raises(bnserve.NotFound):
            call()


def test_listings_come_whole_across_pages(client, model, tmp_path):
    names = [f"layer{index:04}" for index in range(1200)]
    save_file(
        {f"{name}.{key}": np.ones(1) for name in names for key in ("mean", "var")}, tmp_path / "m"
    )
    client.model(model).load(tmp_path / "m", convention="flax")
    client.model(model).snapshot("s")

    assert [layer.layer for layer in client.model(model).layers()] == names
    assert [layer.layer for layer in client.sessions() if layer.model == model] == names
    with client.connection.endpoint.channel() as channel:
        list_models = stubs(channel)["ListModels"]
        first = list_models(pb.ListModelsRequest(model=model, page_size=1))
        second = list_models(pb.ListModelsRequest(model=model, page_token=first.next_page_token))
    pages = [[(m.ref.snapshot, m.layers) for m in page.models] for page in (first, second)]
    assert (pages, second.next_page_token) == ([[("", 1200)], [("s", 1200)]], "")
