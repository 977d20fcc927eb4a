"""`bnserve.Normalizer` against NumPy, and across processes."""

import copy
import math
import multiprocessing
import pickle
import types

import numpy as np
import pytest

import bnserve


@pytest.fixture
def make(server, model):
    return lambda **options: bnserve.Normalizer(server.address, model, **options)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "uint8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (5,), (3, 211)])
def test_it_merges_and_then_normalizes_samples_and_batches(make, client, model, dtype, shape):
    chance, normalizer = np.random.default_rng(0), make(shape=shape, clip=1.5)
    seen = np.empty((0, *shape))
    for batch in [(4,), (), (1,), (2, 3), (0,), ()]:
        x = np.asarray(chance.integers(0, 2 if dtype == "bool" else 200, batch + shape), dtype).T.T
        seen = np.concatenate([seen, x.reshape(-1, *shape)])
        y = normalizer(x if batch != (2, 3) else np.asfortranarray(x))
        expected = np.clip((x - seen.mean(0)) / np.sqrt(seen.var(0) + 1e-8), -1.5, 1.5)
        assert (y.shape, y.dtype) == (x.shape, "float64" if "64" in dtype else "float32")
        np.testing.assert_allclose(y, expected, atol=1e-6)
    normalizer.close()
    state = client.session(model).state()
    assert state.count == normalizer.count == len(seen)
    np.testing.assert_allclose([state.mean, state.variance], [seen.mean(0), seen.var(0)], 1e-13)


def test_a_large_offset_costs_no_digits(make):
    x = 1e9 + np.random.default_rng(0).normal(size=(1000, 3))
    normalizer = make(shape=3)
    normalizer.update(x)
    np.testing.assert_allclose(normalizer.variance, (x - 1e9).var(0), 1e-13)


@pytest.mark.parametrize("flush_every", [0, 0.01, math.inf])
def test_values_that_are_not_finite_are_left_out_and_the_rest_count(make, flush_every):
    chance, normalizer = np.random.default_rng(0), make(shape=4, clip=5, flush_every=flush_every)
    x = chance.normal(3, 2, (60, 4))
    x[chance.random(x.shape) < 0.3], x[0], x[1, 1], x[:9, 3] = np.nan, np.nan, np.inf, -np.inf
    y = np.concatenate([[normalizer(row) for row in x[:30]], normalizer(x[30:])])
    normalizer.close()

    finite = np.ma.masked_invalid(x)
    assert (np.isnan(y) == np.isnan(x)).all() and y[1, 1] == 5
    assert normalizer.count.tolist() == finite.count(0).tolist()
    np.testing.assert_allclose(normalizer.mean, finite.mean(0), 1e-13)
    np.testing.assert_allclose(normalizer.variance, finite.var(0), 1e-13)


def test_update_off_inverse_and_no_centering(make):
    normalizer = make(shape=(), epsilon=0)
    with pytest.raises(bnserve.FailedPrecondition, match="no running statistics"):
        normalizer(1.0, update=False)
    normalizer.update([8.0, 12.0])
    normalizer.flush()
    rewards = make(center=False)
    assert (normalizer(14.0, update=False), rewards(14.0, update=False)) == (2, 7)
    assert (normalizer.inverse(2.0), rewards.inverse(7.0), normalizer.count) == (14, 14, 2)


def test_a_dict_has_a_session_for_each_key_and_counts_whole_or_not_at_all(make, client, model):
    normalizer = make(layer="obs", shape={"arm": 1, "speed": ()}, epsilon=0)
    x = {"arm": [[0.0], [2.0]], "speed": [1.0, 5.0], "task": "lift"}
    y = normalizer(x)
    for wrong in ({"arm": [[1.0]]}, {"arm": [[1.0]], "speed": "fast"}, [1.0]):
        with pytest.raises(bnserve.InvalidArgument, match=r"^x: "):
            normalizer(wrong)
    assert (y["arm"].tolist(), y["speed"].tolist(), y["task"]) == ([[-1], [1]], [-1, 1], "lift")
    assert normalizer.inverse(y)["speed"].tolist() == x["speed"]
    assert normalizer.count == {"arm": 2, "speed": 2}
    assert [layer.layer for layer in client.model(model).layers()] == ["obs.arm", "obs.speed"]


def test_a_wrong_shape_or_session_is_named(make, client, model):
    with pytest.raises(bnserve.NotFound):
        make()([1.0])
    with pytest.raises(bnserve.InvalidArgument, match=r"shape \(3,\), after any batch axes"):
        make(shape=3)(np.ones((3, 2)))
    client.session(model, channels=3)
    with pytest.raises(bnserve.Conflict, match="convention"):
        make(shape=3)(np.ones(3))


def test_it_imports_another_normalizers_statistics(make):
    normalizer = make(shape=1)
    normalizer.load(types.SimpleNamespace(mean=[1.0], var=[4.0], count=20000.0001))
    assert (make().count, make().mean, make().variance) == (20000, 1, 4)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_actors_that_just_exit_leave_exact_counts(start_server, tmp_path, method):
    (tokens := tmp_path / "tokens").write_text("a-secret-token-of-some-length")
    server, x = start_server(token_file=tokens), np.random.default_rng(0).random((9, 50, 3))
    options = {"shape": 3, "token": tokens.read_text(), "flush_every": math.inf}
    normalizer = bnserve.Normalizer(server.address, "agent", **options)
    normalizer(x[0])  # The children must not count this buffer again.

    context = multiprocessing.get_context(method)
    actors = [context.Process(target=normalizer, args=(own,)) for own in x[1:]]
    for step in (lambda actor: actor.start(), lambda actor: actor.join()):
        list(map(step, actors))
    normalizer.flush()

    assert [actor.exitcode for actor in actors] == [0] * 8
    assert normalizer.count == copy.deepcopy(normalizer).count == 450
    np.testing.assert_allclose(normalizer.variance, x.var((0, 1)), 1e-13)
    assert b"secret" not in pickle.dumps(normalizer)
    with_path = bnserve.Normalizer(server.address, "agent", token=tokens)
    assert pickle.loads(pickle.dumps(with_path)).count == 450
