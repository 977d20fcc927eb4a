"""A batch means what it meant when it was gathered, whatever another client changes meanwhile."""

import math

import numpy as np
import pytest

import bnserve

pytestmark = pytest.mark.quick


@pytest.fixture
def bn(client, model):
    """A session with mean 0, and a snapshot of it."""
    bn = client.session(model, channels=1, convention="running")
    bn.observe([[-1.0], [1.0]])
    client.model(model).snapshot("good")
    return bn


@pytest.fixture
def near(server, bn):
    """Another client's copy, with 100 samples of 1e6 in its buffer."""
    with server.connect() as other, other.session(bn.model).local(flush_every=math.inf) as near:
        for _ in range(100):
            near.forward([1e6], update=True)
        yield near


def load(bn, path):
    bn.client.model(bn.model).save(path)
    bn.client.model(bn.model).load(path)


def copy_over(bn, _):
    bn.client.model(bn.model).copy(f"{bn.model}-copy")
    bn.client.model(f"{bn.model}-copy").copy(bn.model, overwrite=True)


REPLACEMENTS = {
    "restore": lambda bn, _: bn.client.model(bn.model).restore("good"),
    "load": load,
    "copy": copy_over,
    "set": lambda bn, _: bn.set(mean=[0.0], variance=[1.0], count=2),
    "reset": lambda bn, _: (bn.reset(), bn.observe([[-1.0], [1.0]])),
    "freeze and unfreeze": lambda bn, _: (bn.freeze(), bn.unfreeze()),
    "unbiased": lambda bn, _: bn.configure(unbiased=True),
}


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_a_replacement_discards_older_buffers(server, bn, near, tmp_path, replacement):
    stale = server.metric("bnserve_skipped_updates_total", reason="stale")
    REPLACEMENTS[replacement](bn, tmp_path / "model.safetensors")

    near.flush()

    assert [(s.count, s.mean.item()) for s in (bn.state(), near.state())] == [(2, 0)] * 2
    assert server.metric("bnserve_skipped_updates_total", reason="stale") > stale
    near.forward([3.0], update=True)
    near.flush()
    assert (bn.state().count, bn.state().mean.item()) == (3, 1)


def test_writes_that_replace_nothing_spare_a_buffer(bn, near):
    bn.set(scale=[2.0], bias=[1.0])
    bn.configure(epsilon=0.5)
    bn.configure(averaging="pooled")
    bn.unfreeze()
    bn.client.model(bn.model).snapshot("another")
    near.flush()
    assert bn.state().count == 102


def test_a_change_of_averaging_discards_older_buffers(bn, near):
    bn.configure(averaging="exponential", decay=0.5)
    near.flush()
    assert bn.state().mean.item() == 0
    near.observe([[7.0], [9.0]])
    assert bn.state().mean.item() == 4


@pytest.mark.parametrize(("unbiased", "variance"), [(True, 4 / 3), (False, 1)])
def test_a_pooled_variance_stays_exact_when_unbiased_changes(client, model, unbiased, variance):
    bn = client.session(model, channels=1, averaging="pooled", unbiased=not unbiased)
    bn.observe([[0.0], [2.0]])
    bn.configure(unbiased=unbiased)
    bn.observe([[0.0], [2.0]])
    assert bn.state().variance.item() == pytest.approx(variance, rel=1e-15)


@pytest.mark.parametrize("out", [None, np.empty((2, 1))], ids=["returned", "out"])
def test_a_copy_trains_with_the_scale_of_the_version_that_it_names(client, model, out):
    bn = client.session(model, channels=1, epsilon=0)
    with bn.local(flush_every=math.inf) as near:
        bn.set(scale=[5.0])
        result = near.forward([[9.0], [11.0]], training=True, out=out)
        dx = near.backward(result, [[1.0], [0.0]]).dx
    assert (result.y.tolist(), result.version) == ([[-5], [5]], 2)
    remote = bn.forward([[9.0], [11.0]], training=True)
    np.testing.assert_array_equal(dx, bn.backward(remote, [[1.0], [0.0]]).dx)


@pytest.mark.parametrize("shift", [100, 1e-3])
def test_a_request_id_tells_apart_batches_with_a_large_offset(client, model, shift):
    bn, seconds = client.session(model, channels=1), 1.7e9 + np.array([[0.0], [2.0]])
    bn.observe(seconds, request_id="once")
    with pytest.raises(bnserve.Conflict, match="'once' was already used"):
        bn.observe(seconds + shift, request_id="once")


@pytest.mark.filterwarnings("ignore::bnserve.UpdateWarning")
def test_a_first_sample_that_is_not_finite_is_named(client, model):
    bn = client.session(model, channels=2, convention="running")
    with bn.local() as near:
        for session in (bn, near):
            with pytest.raises(bnserve.Error, match=r"\binf\b"):
                session.forward([1.0, np.inf], update=True)
