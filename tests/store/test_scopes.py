"""A token reaches only its models, on SQLite and on PostgreSQL."""

import copy
import os

import grpc
import numpy as np
import pytest

import bnserve
from bnserve_protos import v1 as pb
from bnserve_server.rpc.methods import METHODS, OPEN_INFERENCE
from testing.faults import mutations, raw
from testing.faults.mutations import TARGET
from testing.servers import wait_until

Code = grpc.StatusCode
DENIED = Code.PERMISSION_DENIED.value[0]
THEIRS, ABSENT = "team-b/net", "team-b/absent"
X = np.float32([[1, 2, 3], [3, 4, 7]])
TABLE = [*METHODS.values(), *OPEN_INFERENCE]
WITHOUT_MODELS = {"Moments", "MomentsBackward", "ServerLive", "ServerReady", "ServerMetadata"}


@pytest.fixture(scope="module")
def root(shared_server):
    with shared_server.connect(token="root") as client:
        for model in (THEIRS, TARGET, "team-a", "team-a/net", "team-a0", "targets"):
            client.session(model, channels=3).observe(X)
        client.model(THEIRS).snapshot("best", overwrite=True)
        yield client


@pytest.fixture(scope="module")
def team_a(shared_server, root):
    with shared_server.connect(token="a") as client:
        yield client


@pytest.fixture(scope="module")
def channel(shared_server, root):
    with raw.channel(shared_server) as channel:
        yield channel


def bearing(token):
    return {"metadata": [("authorization", f"Bearer {token}")]}


def unary(channel, method, request, token):
    call = channel.unary_unary(f"/{method.service}/{method.name}")
    return call.future(request.SerializeToString(), **bearing(token))


def model_fields(message, path=()):
    """Yield the path to every field that holds a model's name, at any depth."""
    for field in message.fields:
        is_inference_name = not path and field.name in ("name", "model_name")
        if field.message_type:
            yield from model_fields(field.message_type, (*path, field))
        elif field.name == "model" or is_inference_name:
            yield (*path, field)


def naming(request, path, model):
    """Return a copy of `request` with `model` at `path`, last in any list."""
    message = request = copy.deepcopy(request)
    for field in path[:-1]:
        message = getattr(message, field.name)
        message = message.add() if field.is_repeated else message
    setattr(message, path[-1].name, model)
    return request


def examples_of(method):
    requests = [getattr(pb.Call(**each), *each) for each in mutations.examples("scopes")]
    requests += mutations.inference_examples()
    return [each for each in requests if isinstance(each, method.request)] or [method.request()]


@pytest.mark.parametrize("method", TABLE, ids=lambda method: method.name)
def test_every_method_refuses_another_teams_model_wherever_a_request_names_it(channel, method):
    paths = list(model_fields(method.request.DESCRIPTOR))
    assert bool(paths) != (method.name in WITHOUT_MODELS)
    field = next((field for field, each in METHODS.items() if each is method), None)
    with raw.RawStream(channel, "tcp", **bearing("a")) as stream:
        for example in examples_of(method):
            assert unary(channel, method, example, "a").code() != Code.PERMISSION_DENIED
            for request in (naming(example, at, name) for at in paths for name in (THEIRS, ABSENT)):
                assert unary(channel, method, request, "a").code() == Code.PERMISSION_DENIED
                if field:
                    assert stream.ask(pb.Call(**{field: request})).failure.reason == "OUT_OF_SCOPE"


@pytest.mark.parametrize("method", TABLE, ids=lambda method: method.name)
def test_no_method_tells_of_another_teams_model_when_a_request_names_none(channel, method):
    answer = unary(channel, method, method.request(), "a")
    told = answer.result() if answer.code() == Code.OK else answer.details().encode()
    assert b"team-b" not in told


def test_listings_and_backups_hold_only_the_scope(root, team_a, channel, tmp_path):
    everything = {entry.model for entry in root.models()}
    ours = {name for name in everything if name.startswith("team-a/") or name in (TARGET, "other")}
    assert {"team-a", "team-a0", "targets", THEIRS} <= everything - ours
    assert "team-a/net" in ours

    assert {entry.model for entry in team_a.models()} == ours
    assert {entry.model for entry in team_a.sessions()} == ours
    assert {entry.model for entry in team_a.backup(tmp_path / "ours")} == ours

    request, pages = pb.ListModelsRequest(page_size=1), []
    while not pages or request.page_token:
        answer = unary(channel, METHODS["list_models"], request, "a").result()
        pages.append(pb.ListModelsResponse.FromString(answer))
        request.page_token = pages[-1].next_page_token
    assert [page.models[0].ref.model for page in pages] == [e.model for e in team_a.models()]


def test_recovery_stops_at_another_teams_model(shared_server, root, team_a, tmp_path):
    with shared_server.connect(token="b") as team_b:
        team_b.backup(tmp_path / "theirs")
    session = root.session(THEIRS)
    with pytest.raises(bnserve.PermissionDenied, match="'team-a' does not reach"):
        team_a.recover(tmp_path / "theirs", overwrite=True)
    assert root.session(THEIRS).id == session.id


def test_the_fast_path_does_not_repeat_another_teams_inference(root, channel):
    known = {"session": {"model": THEIRS}, "known_version": root.session(THEIRS).state().version}
    call = pb.Call(forward={"x": raw.inline(X), **known})
    with raw.RawStream(channel, **bearing("b")) as theirs:
        assert theirs.ask(call).forward.y == theirs.ask(call).forward.y != pb.Tensor()
    with raw.RawStream(channel, **bearing("a")) as ours:
        assert ours.ask(call).failure.code == DENIED


def test_an_inference_name_is_split_only_within_the_scope(root, channel):
    root.session(TARGET, "a/b", channels=3).set(mean=[0, 0, 0], variance=[1, 1, 1])
    root.session(f"{TARGET}/a", "b", channels=5)
    method = next(method for method in OPEN_INFERENCE if method.name == "ModelMetadata")
    for token, channels in ("root", 5), ("a", 3), ("reader", 3):
        answer = unary(channel, method, method.request(name=f"{TARGET}/a/b"), token).result()
        assert method.response.FromString(answer).inputs[0].shape == [-1, channels]


def test_another_team_can_neither_use_nor_release_a_kept_input(channel):
    vectors = {"mean": raw.inline(np.zeros(3)), "variance": raw.inline(np.ones(3))}
    with (
        raw.RawStream(channel, **bearing("b")) as theirs,
        raw.RawStream(channel, **bearing("a")) as ours,
    ):
        kept = theirs.ask(pb.Call(forward={"x": raw.inline(X), "keep": True})).forward.kept
        backward = pb.Call(backward={"dy": raw.inline(X), "kept": kept, **vectors})
        assert ours.ask(backward).failure.reason == "INPUT_GONE"
        ours.ask(backward, release=[kept])
        assert theirs.ask(backward).HasField("backward")


def test_another_teams_write_number_does_not_fetch_its_answer(channel):
    number = {"writer": os.urandom(16), "number": 1}
    with raw.RawStream(channel, **bearing("b")) as theirs:
        call = pb.Call(write=number, update_session={"session": {"model": THEIRS}})
        assert theirs.ask(call).update_session.session.model == THEIRS
    with raw.RawStream(channel, **bearing("a")) as ours:
        call.update_session.session.model = "team-a/net"
        assert ours.ask(call).failure.reason == "REQUEST_ID_REUSED"


def test_a_write_number_fetches_no_answer_of_another_method_or_layer(channel):
    number, model = {"writer": os.urandom(16), "number": 1}, "team-a/numbers"
    one, other = ({"model": model, "layer": layer} for layer in ("one", "other"))
    sync = {"group": "alone", "size": 1}
    with raw.RawStream(channel, **bearing("a")) as stream:
        for session in (one, other):
            settings = {"channels": {"sizes": [3]}}
            stream.ask(pb.Call(create_session={"session": session, "settings": settings}))
        first = {"observe": {"session": one, "x": raw.inline(X)}}
        assert stream.ask(pb.Call(write=number, **first)).observe.update.updated
        for request in (
            {"observe": {"session": other, "x": raw.inline(X)}},
            {"observe": {"session": one, "x": raw.inline(X), "sync": sync}},
            {"update_session": {"session": one}},
            {"update_model": {"model": model, "reset": True}},
            {"undo": {"model": model}},
        ):
            reply = stream.ask(pb.Call(write=number, **request))
            assert reply.failure.reason == "REQUEST_ID_REUSED"
        assert stream.ask(pb.Call(write=number, **first)).observe.update.updated
        stream.ask(pb.Call(delete_model={"model": {"model": model}}))


def test_max_bytes_bounds_what_a_scope_stores(shared_server, root):
    with shared_server.connect(token="small") as client:
        bn, model = client.session("small/one", channels=3), client.model("small/one")
        model.snapshot("first")  # Each takes 1024 + 3 × 40 bytes, of 3072.
        for grow in (
            lambda: client.session("small/two", channels=1),
            lambda: model.snapshot("second"),
            lambda: model.copy("small/two"),
            lambda: model.load({"bn.running_mean": [0.0], "bn.running_var": [1.0]}),
        ):
            with pytest.raises(bnserve.ResourceExhausted, match=r"limit of 3072 \(max-bytes=\)"):
                grow()
        assert bn.observe(X).updated
        model.restore("first")
        model.delete(snapshot="first")
        client.session("small/two", channels=1)
        with pytest.raises(bnserve.ResourceExhausted):
            model.undo()
        assert [entry.action for entry in model.history()] == ["delete", "restore"]


def test_a_narrower_scope_applies_to_an_open_stream(shared_server, root):
    def is_refused():
        try:
            bn.forward(X)
        except bnserve.PermissionDenied:
            return True

    file = shared_server.options["token_file"]
    tokens = file.read_text()
    with shared_server.connect(token="b") as client:
        bn = client.session(THEIRS)
        assert not any(is_refused() for _ in range(3))
        file.write_text(tokens.replace("team-b/*", "team-b/new/*"))
        wait_until(is_refused)
        file.write_text(tokens)
        wait_until(lambda: not is_refused())
