"""Merging, comparing, resetting and freezing whole models, and the moments of a state."""

import asyncio
import json
import math

import numpy as np
import pytest
from typer.testing import CliRunner

import bnserve
from bnserve_server.cli import app

X = np.array([[0.0, 1], [2, 5]])


def pooled(client, model, layer="bn", channels=2, **settings):
    return client.session(model, layer, channels=channels, averaging="pooled", **settings)


def versions(client, model):
    return [layer.version for layer in client.model(model).layers()]


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_merged_sites_equal_the_moments_of_their_joined_samples(client, model, unbiased, seed):
    rng = np.random.default_rng(seed)
    offset, sizes = 10.0 ** rng.integers(3), rng.permutation([0, 1, *rng.integers(2, 500, 3)])
    sites = [f"{model}-{at}" for at in range(len(sizes))]
    data = [rng.normal(offset + rng.normal(size=3), rng.uniform(0.1, 3), (n, 3)) for n in sizes]
    masks = [rng.random(x.shape) < (0.8 if seed % 2 else 1) for x in data]
    for site, x, mask in zip(sites, data, masks, strict=True):
        bn = pooled(client, site, channels=3, unbiased=bool(rng.integers(2)))
        for rows in np.array_split(np.arange(len(x)), 2):
            bn.observe(x[rows], mask=mask[rows])
    target = client.session(model, "bn", channels=3, unbiased=unbiased)

    assert client.model(model).merge(sites) == ["bn"]

    x, mask, state = np.concatenate(data), np.concatenate(masks), target.state()
    np.testing.assert_array_equal(state.count, mask.sum(0))
    np.testing.assert_allclose(state.mean, x.mean(0, where=mask), rtol=1e-12)
    np.testing.assert_allclose(state.variance, x.var(0, ddof=unbiased, where=mask), rtol=1e-12)
    added = sum(client.model(site).states()["bn"].moments for site in sites)
    for moments in state.moments, added:
        np.testing.assert_allclose(moments.variance, x.var(0, where=mask), rtol=1e-12)


def test_a_local_copys_state_has_biased_moments_too(client, model):
    with pooled(client, model, unbiased=True).local() as near:
        near.observe(X)
        state = near.state()
    assert (state.variance.tolist(), state.moments.variance.tolist()) == ([2, 8], [1, 4])


def test_a_merge_keeps_the_targets_scale_and_averages_it_for_a_new_layer(any_client, model):
    for site, scale, repeats in ("a", 1, 3), ("b", 5, 1):
        for layer in "old", "new":
            bn = pooled(any_client, model + site, layer, epsilon=0.5)
            bn.observe(np.tile(X, (repeats, 1)))
            bn.set(scale=[scale, 0.1])
    any_client.session(model, "old", channels=2).set(scale=[7, 7])
    any_client.session(model, "other", channels=2)

    any_client.model(model).merge([model + "a", model + "b"])

    states = any_client.model(model).states()
    assert {name: (s.scale.tolist(), s.count, s.batches) for name, s in states.items()} == {
        "new": ([2, 0.1], 8, 2),
        "old": ([7, 7], 8, 2),
        "other": ([1, 1], 0, 0),
    }
    epsilons = [layer.settings.epsilon for layer in any_client.model(model).layers()]
    assert epsilons == [0.5, 1e-5, 1e-5]


def test_a_model_takes_in_another_once_however_often_it_is_asked(client, model):
    for name in model, model + "a":
        pooled(client, name).observe(X)
    for _ in range(2):
        client.model(model).merge([model, model + "a"], request_id="once")
    assert client.session(model, "bn").state().count == 4


def test_statistics_without_a_count_are_refused_with_advice(client, model):
    for layer in "a", "z":
        pooled(client, model, layer).observe(X)
        pooled(client, model + "site", layer).observe(X)
    client.session(model + "site", "z").set(mean=[1, 1], count=0)

    advice = r"no sample count .*recalibrate.*pooled"
    with pytest.raises(bnserve.FailedPrecondition, match=f"'z' of the model .* {advice}"):
        client.model(model).merge([model, model + "site"])
    with pytest.raises(bnserve.FailedPrecondition, match=advice):
        _ = client.session(model + "site", "z").state().moments
    assert versions(client, model) == [1, 1]

    client.session(model + "site", "z").set(mean=[0, 0], variance=[1, 1], count=0)
    client.model(model).merge([model, model + "site"])
    assert [layer.count for layer in client.model(model).layers()] == [4, 2]
    client.model(model + "site").reset()
    with pytest.raises(bnserve.FailedPrecondition, match=advice):
        client.model(model).merge([model + "site"])


def test_a_merge_that_cannot_be_made_changes_nothing(client, model):
    for name, layers in {"": "az", "short": "a", "wide": "a", "huge": "az"}.items():
        for layer in layers:
            pooled(client, model + name, layer).observe(X)
    pooled(client, model + "wide", "z", channels=3).observe(np.eye(3))
    client.session(model + "huge", "z").set(count=2**62 - 1)

    for sources, error, message in [
        ([model, model + "short"], bnserve.Conflict, "lacks 1 .* 'z'"),
        ([model + "wide"], bnserve.Conflict, "channels"),
        ([model, model + "huge"], bnserve.FailedPrecondition, "overflow"),
        ([model, model + "absent"], bnserve.NotFound, "absent"),
        ([model, model], bnserve.InvalidArgument, "distinct"),
        ([], bnserve.InvalidArgument, "^sources"),
        (model, bnserve.InvalidArgument, "a list"),
    ]:
        with pytest.raises(error, match=message):
            client.model(model).merge(sources)
    assert versions(client, model) == [1, 1]


@pytest.mark.parametrize("replace", ["merge", "reset", "freeze"])
def test_a_batch_gathered_before_a_replacement_is_not_applied_after_it(
    server, client, model, replace
):
    for name in model, model + "site":
        pooled(client, name).observe(X)
    whole = client.model(model)
    with server.connect() as actor, actor.session(model, "bn").local(flush_every=math.inf) as near:
        near.observe(X + 1e6)
        getattr(whole, replace)(*[[model + "site"]] * (replace == "merge"))
        if replace == "freeze":
            whole.unfreeze()
    assert whole.states()["bn"].mean.tolist() == ([0, 0] if replace == "reset" else [1, 3])


def test_every_layer_is_frozen_unfrozen_and_reset(any_client, model):
    layers, whole = [pooled(any_client, model, name) for name in "ab"], any_client.model(model)
    layers[0].set(scale=[2, 2])

    assert whole.freeze() == ["a", "b"]
    assert [bn.observe(X).updated for bn in layers] == [False, False]
    whole.unfreeze()
    assert [bn.observe(X).updated for bn in layers] == [True, True]
    whole.reset()

    states = whole.states().values()
    assert [(s.primed, s.count, s.scale[0]) for s in states] == [(False, 0, 2), (False, 0, 1)]
    with pytest.raises(bnserve.NotFound):
        any_client.model(model + "absent").reset()


def test_a_diff_measures_in_running_deviations_and_names_the_rest(any_client, model):
    for name, mean, variance in (model, [0, 0, 0, 9], 4), (model + "2", [2, 0, 6, 9], 100):
        bn = any_client.session(name, "moved", channels=4, epsilon=0)
        bn.set(mean=mean, variance=[4, 4, variance, 0])
        any_client.session(name, "same", channels=1)
        any_client.session(name, "resized", channels=len(name))
    any_client.session(model, "ours", channels=1)
    any_client.session(model + "2", "theirs", channels=1)
    bn.set(scale=np.full(4, 2))
    bn.configure(decay=0.5)
    bn.freeze()

    diff = any_client.model(model).diff(model + "2")

    # Channel 2 has moved by 3 deviations and widened by 4.
    distance = pytest.approx(math.sqrt((1 + 25) / 4))
    assert diff["moved"] == bnserve.LayerDiff(distance, {2: 5, 0: 1}, ["scale", "decay", "frozen"])
    assert list(diff["moved"].worst_channels) == [2, 0]
    assert diff["same"] == bnserve.LayerDiff(0, {}, [])
    assert diff["ours"] == bnserve.LayerDiff(math.inf, {}, ["removed"])
    assert diff["theirs"] == bnserve.LayerDiff(math.inf, {}, ["added"])
    assert (diff["resized"].distance, "channels" in diff["resized"].differences) == (math.inf, True)


def test_the_async_client_has_the_same_calls(server, client, model):
    pooled(client, model + "site").observe(X)

    async def main():
        async with bnserve.aio.connect(server.address) as connected:
            whole = connected.model(model)
            await whole.merge([model + "site"])
            await whole.snapshot("merged")
            await whole.freeze()
            frozen = await whole.diff(snapshot="merged")
            await whole.unfreeze()
            await whole.reset()
            return frozen["bn"].differences, (await whole.diff(model + "site"))["bn"].differences

    assert asyncio.run(main()) == (["frozen"], ["count", "batches", "primed"])


def test_the_command_line_has_them_too(server, client, model, tmp_path):
    def run(*arguments):
        done = CliRunner().invoke(app, arguments, env={"BNSERVE_ADDRESS": server.address})
        assert done.exit_code == 0, done.output
        return done.stdout

    for site, mean in ("a", 0), ("b", 4):
        arrays = {"mean": [mean, 0], "var": [12, -1e-9], "count": 10.0001}
        np.savez(tmp_path / "site", **{f"net.bn.{key}": value for key, value in arrays.items()})
        said = run("load", model + site, str(tmp_path / "site.npz"), "--prefix", "net.")
        assert "no scale for bn" in said
        assert "taken as 0 in bn" in said

    assert "Merged 1 layer of 2 models" in run("merge", model, model + "a", model + "b")
    row = run("diff", model, model + "a").splitlines()[1]
    assert row.split() == ["bn", "0.366", "0", "(0.518)", "count"]
    run("snapshot", model, "merged")
    assert "No difference" in run("diff", model, "--snapshot", "merged")
    run("freeze", model)
    client.session(model, "later", channels=1)
    assert json.loads(run("diff", model, "--snapshot", "merged", "--json")) == {
        "bn": {"distance": 0, "worst_channels": {}, "differences": ["frozen"]},
        "later": {"distance": None, "worst_channels": {}, "differences": ["removed"]},
    }
    run("unfreeze", model)
    run("reset", model)
    assert run("ls", model).splitlines()[1].split()[6] == "untrained"
