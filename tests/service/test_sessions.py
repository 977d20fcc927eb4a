"""Creating, setting and deleting sessions, and writing exactly once."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnserve
import bnserve_server
from tests.service.local_client import LocalClient

X = np.array([[9.0], [11.0]])

pytestmark = pytest.mark.quick


def test_a_session_without_channels_must_exist(any_client, model):
    with pytest.raises(bnserve.NotFound, match="give its channels") as raised:
        any_client.session(model)
    assert raised.value.reason == "NO_SESSION"


def test_what_is_omitted_stays_and_what_contradicts_is_named(any_client, model):
    any_client.session(model, channels=3, convention="torch", epsilon=1e-3)

    for agreeing in ({}, {"channels": 3}, {"convention": "Torch"}, {"decay": 0.9, "axes": 1}):
        assert any_client.session(model, **agreeing).settings.epsilon == 1e-3
    for name, value in {"channels": 4, "convention": "onnx", "epsilon": 1e-5, "axes": -1}.items():
        with pytest.raises(bnserve.Conflict, match=f"its {name} is"):
            any_client.session(model, **{name: value})


@pytest.mark.parametrize(
    "name", ["a/b", "it's; DROP TABLE x--", "[red]\x1b[2J\n", "模型", "%s?", ".."]
)
def test_a_name_is_only_text(client, model, name):
    client.session(model + name, name, channels=1).set(mean=[3], variance=[1])
    assert client.session(model + name, name).state().mean == [3]
    assert [layer.layer for layer in client.model(model + name).layers()] == [name]


@pytest.mark.parametrize("name", ["", "a\0b", "x" * 257, "\ud800", 7])
def test_a_name_that_cannot_be_stored_is_refused(client, name):
    with pytest.raises(bnserve.InvalidArgument, match=r"^model: "):
        client.session(name, channels=1)


def test_each_write_raises_the_version_by_one(any_client, model):
    bn = any_client.session(model, channels=1)
    first = bn.state()
    versions = [
        bn.set(scale=[2.0]),
        bn.forward(X, training=True).version,
        bn.observe(X).version,
        bn.configure(epsilon=0.5),
        bn.freeze(),
        bn.unfreeze(),
        bn.reset(),
        bn.set(first),
    ]
    assert (first.version, versions, bn.state().version) == (0, list(range(1, 9)), 8)
    assert bn.settings.epsilon == 0.5


def test_if_version_guards_a_write(any_client, model):
    bn = any_client.session(model, channels=1)
    bn.set(bias=[1.0], if_version=0)
    with pytest.raises(bnserve.Conflict, match="if_version is 0, but the version is 1"):
        bn.set(bias=[2.0], if_version=0)
    assert bn.state().bias == [1]


def test_reset_forgets_the_statistics_and_keeps_scale_and_bias(client, model):
    bn = client.session(model, channels=1)
    bn.set(scale=[2.0], bias=[3.0])
    bn.observe(X)
    bn.reset()

    assert dataclasses.astuple(bn.state())[:6] == ([0], [1], [2], [3], 0, 0)
    with pytest.raises(bnserve.FailedPrecondition, match="no running statistics"):
        bn.forward(X)


def test_freezing_holds_for_every_client(server, any_client, model):
    bn = any_client.session(model, channels=1, epsilon=0)
    bn.observe(X)
    with server.connect() as other:
        other.session(model).freeze()

    result = bn.forward(X, training=True)

    assert (result.updated, result.version, result.y.tolist()) == (False, 2, [[-1], [1]])
    assert not bn.observe(X).updated
    assert bn.state().batches == 1


def test_a_handle_to_a_deleted_session_stays_dead_when_the_name_is_reused(any_client, model):
    old = any_client.session(model, channels=1)
    old.delete()
    new = any_client.session(model, channels=1)

    for call in (old.state, old.delete, lambda: old.forward(X, training=True)):
        with pytest.raises(bnserve.NotFound, match="was deleted"):
            call()
    assert new.state().version == 0


@pytest.mark.parametrize("rows", [2, 50_000])
@pytest.mark.parametrize("mode", [{"training": True}, {"update": True}], ids=str)
def test_a_replay_gives_the_first_output_and_version(any_client, model, rows, mode):
    x = np.random.default_rng(0).normal(size=(rows, 3))
    bn = any_client.session(model, channels=3)
    bn.set(scale=[1.0, 2, 3])
    first = bn.forward(x, **mode, keep=True, request_id="once")
    bn.set(scale=[7.0, 7, 7], bias=[1.0, 1, 1])
    bn.observe(x + 5)
    before = bn.state()

    again = bn.forward(x, **mode, keep=True, request_id="once")

    np.testing.assert_array_equal(again.y, first.y)
    np.testing.assert_array_equal(bn.backward(again, x).dx, bn.backward(first, x).dx)
    assert (again.version, again.updated) == (2, True)
    assert (bn.state().version, bn.state().batches) == (before.version, 2)


def test_every_kind_of_write_can_be_replayed(client, model):
    bn, whole = client.session(model, channels=1), client.model(model)
    writes = {
        "observe": lambda **id: bn.observe(X, **id),
        "set": lambda **id: bn.set(mean=[4.0], variance=[2.0], **id),
        "snapshot": lambda **id: whole.snapshot("s", **id),
        "reset": bn.reset,
        "freeze": bn.freeze,
        "unfreeze": bn.unfreeze,
        "restore": lambda **id: whole.restore("s", **id),
    }
    answers = {name: write(request_id=name) for name, write in writes.items()}
    bn.set(mean=[9.0])

    assert {name: write(request_id=name) for name, write in writes.items()} == answers
    assert (bn.state().mean, bn.state().version) == ([9], 7)
    bn.delete(request_id="delete")
    client.session(model, channels=1)
    bn.delete(request_id="delete")
    assert client.session(model).state().version == 0


def test_a_request_id_is_not_for_other_data_but_may_serve_another_session(client, model):
    one, other = (client.session(model, layer, channels=1) for layer in "ab")
    one.observe(X, request_id="step-1")

    assert other.observe(X + 1, request_id="step-1").updated
    for write in (lambda **id: one.observe(X + 1, **id), one.reset):
        with pytest.raises(bnserve.Conflict, match="'step-1' was already used"):
            write(request_id="step-1")


def test_threads_share_one_client_and_one_history(any_client, model):
    bn = any_client.session(model, channels=2, averaging="pooled")
    batches = [np.full((rows, 2), float(rows)) for rows in [1, 5, 9000, 3] * 25]

    def step(x):
        result = bn.forward(x, training=True)
        assert (result.mean == len(x)).all()
        assert (bn.backward(result, x).dbias == len(x) ** 2).all()
        return result.version

    with ThreadPoolExecutor(8) as threads:
        versions = sorted(threads.map(step, batches))
    # A copy's buffered batches have no versions of their own.
    assert versions == list(range(1, 101)) or isinstance(any_client, LocalClient)
    assert bn.state().batches == 100
    np.testing.assert_allclose(bn.state().variance, np.concatenate(batches).var(0))


def test_an_embedded_server_on_a_unix_socket_keeps_its_state(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    options = {"store": folder / "store", "listen": f"unix:{folder}/socket", "device": "cpu"}
    with bnserve.connect(options["listen"]) as client:
        with bnserve_server.serve(**options):
            bn = client.session("m", channels=1)
            bn.observe(X)
        with bnserve_server.serve(**options):
            assert bn.state().mean == pytest.approx([1.0])


def test_a_wholly_masked_first_batch_is_an_empty_one(client, model):
    bn = client.session(model, channels=1, convention="running")
    with bn.local() as near:
        for session in (bn, near):
            result = session.forward(X, update=True, mask=np.zeros((2, 1), bool))
            assert (result.y.tolist(), result.updated) == ([[0], [0]], False)
