"""A slip can be undone, on SQLite and on PostgreSQL."""

import asyncio
import contextlib
import dataclasses
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import bnserve
import bnserve_server
from bnserve_server.cli import app
from bnserve_server.store import open_database

X = np.array([[9.0, 0], [11, 4]])
CHECKPOINT = {
    f"{layer}.{key}": value
    for layer in ("bn1", "new")
    for key, value in {"running_mean": [5.0, 6], "running_var": [7.0, 8], "count": 9}.items()
}


@pytest.fixture(scope="module")
def client(shared_server):
    with shared_server.connect(token="a") as connected:
        yield connected


@pytest.fixture
def net(client, model):
    """A trained model of two layers, with an older snapshot and an empty history."""
    net = client.model(f"team-a/{model}")
    first = client.session(net.name, "bn1", channels=2, convention="torch")
    first.observe(X)
    net.snapshot("old")
    first.observe(X + 1)
    client.session(net.name, "bn2", channels=2, convention="torch").observe(X * 3)
    return net


def contents(net):
    """Return a model's and its snapshots' settings and states, without their versions."""
    found = {}
    for snapshot in [None, *net.snapshots()]:
        for each in net.layers(snapshot=snapshot):
            state = dataclasses.replace(net.states(snapshot=snapshot)[each.layer], version=0)
            fields = [np.asarray(field).tolist() for field in dataclasses.astuple(state)]
            found[snapshot, each.layer] = each.settings, fields
    return found


def bn1(net):
    return net.client.session(net.name, "bn1")


def site(net):
    name = f"{net.name}-site"
    net.client.session(name, "bn1", channels=2).observe(X * 7)
    return name


BOTH = ["bn1", "bn2"]
SLIPS = {
    "set": (lambda net: bn1(net).set(mean=[1, 2]), ["bn1"]),
    "configure": (lambda net: bn1(net).configure(unbiased=False), ["bn1"]),
    "reset a layer": (lambda net: bn1(net).reset(), ["bn1"]),
    "reset": (lambda net: net.reset(), BOTH),
    "load": (lambda net: net.load(CHECKPOINT, convention="torch"), ["bn1", "new"]),
    "restore": (lambda net: net.restore("old"), BOTH),
    "copy": (lambda net: net.client.model(site(net)).copy(net.name, overwrite=True), BOTH),
    "merge": (lambda net: net.merge([site(net)]), ["bn1"]),
    "snapshot": (lambda net: net.snapshot("old", overwrite=True), BOTH),
    "delete a layer": (lambda net: bn1(net).delete(), ["bn1"]),
    "delete": (lambda net: net.delete(), BOTH),
    "delete a snapshot": (lambda net: net.delete(snapshot="old"), ["bn1"]),
}


@pytest.mark.parametrize("name", SLIPS)
def test_each_replacement_is_recorded_logged_and_undone_bit_for_bit(shared_server, net, name):
    (slip, layers), before, began = SLIPS[name], contents(net), time.time()
    slip(net)
    after, [entry] = contents(net), net.history()

    assert (entry.caller, entry.action, entry.layers) == ("team-a", name.split()[0], layers)
    assert entry.snapshot == ("old" if "snapshot" in name else None)
    assert began <= entry.time <= time.time()
    [logged] = [e for e in shared_server.events("model changed") if e["entry"] == entry.id]
    assert (logged["caller"], logged["action"], logged["model"]) == (
        "team-a",
        entry.action,
        net.name,
    )

    assert net.undo() == dataclasses.replace(entry, undone=True)
    assert contents(net) == before != after
    net.undo(net.history()[0].id)
    assert contents(net) == after
    assert net.history()[-1] == entry


def test_a_recovery_is_undone(served, store, tmp_path):
    with served(store) as client:
        net, bn = client.model("net"), client.session("net", channels=2)
        client.backup(tmp_path / "backup")
        bn.observe(X)
        before = contents(net)
        client.recover(tmp_path / "backup", overwrite=True)
    with served(store) as client:
        entry = client.model("net").undo()
        assert (entry.caller, entry.action) == ("anonymous", "recover")
        assert contents(client.model("net")) == before


def test_what_discards_nothing_or_fails_leaves_no_entry(net):
    bn = bn1(net)
    bn.forward(X, training=True)
    with bn.local() as local:
        local.observe(X)
    bn.set(scale=[2, 2], bias=[1, 1])
    bn.configure(epsilon=0.5, decay=0.5)
    net.snapshot("new")
    with pytest.raises(bnserve.InvalidArgument):
        bn.set(variance=[-1, -1])

    assert net.history() == []
    with pytest.raises(bnserve.FailedPrecondition, match="no replacement left"):
        net.undo()


def test_undo_walks_back_through_any_series_of_slips(net):
    rng, states = random.Random(0), []
    for _ in range(12):
        net.client.session(net.name, "bn1", channels=2).observe(X * rng.random())
        before = contents(net)
        with contextlib.suppress(bnserve.NotFound, bnserve.Conflict):
            rng.choice([SLIPS[name] for name in ("reset", "restore", "delete", "copy")])[0](net)
            states.append(before)
    assert len(states) > 8
    while states:
        net.undo()
        assert contents(net) == states.pop()


def test_undo_passes_over_a_freeze_and_keeps_handles_and_other_layers(net):
    bn, mean = bn1(net), bn1(net).state().mean
    version = bn.reset()
    net.client.session(net.name, "bn2").observe(X)
    net.freeze()

    assert net.undo().action == "reset"

    assert (bn.state().mean.tolist(), bn.state().version) == (mean.tolist(), version + 2)
    assert [(each.frozen, each.batches) for each in net.layers()] == [(True, 2), (True, 2)]
    _, freeze, reset = net.history()
    for entry, problem in (freeze, "discarded nothing"), (reset, "undone already"):
        with pytest.raises(bnserve.FailedPrecondition, match=problem):
            net.undo(entry.id)


def test_a_batch_gathered_before_an_undo_is_not_applied_after_it(shared_server, client, model):
    bn = client.session(f"team-a/{model}", channels=2, averaging="pooled")
    bn.observe(X)
    bn.reset()
    with (
        shared_server.connect(token="a") as actor,
        actor.session(bn.model).local(flush_every=1000) as local,
    ):
        local.observe(X + 100)
        client.model(bn.model).undo()
    assert bn.state().mean.tolist() == [10, 2]


def test_a_repeated_undo_takes_back_one_replacement(shared_server, net):
    async def undo_twice():
        async with bnserve.aio.connect(shared_server.address, token="root") as client:
            model = client.model(net.name)
            return [await model.undo(request_id="once") for _ in range(2)], await model.history()

    net.reset()
    net.delete()
    (first, second), entries = asyncio.run(undo_twice())
    assert first == second == entries[1]
    assert [(each.caller, each.action, each.undone) for each in entries] == [
        ("tokens:1", "undo", False),
        ("team-a", "delete", True),
        ("team-a", "reset", False),
    ]


def test_an_entry_of_another_model_cannot_be_undone_into_ones_own(shared_server, net):
    with shared_server.connect(token="b") as theirs:
        theirs.session("team-b/history", channels=2).reset()
        entry = theirs.model("team-b/history").history()[0]
    with pytest.raises(bnserve.NotFound, match=f"no entry {entry.id}"):
        net.undo(entry.id)


def test_history_stays_within_its_bounds(served, store):
    with served(store, max_history=3, max_history_bytes=40_000) as client:
        for value in range(5):
            client.session("often", channels=1).set(mean=[value])
        assert len(client.model("often").history()) == 3
        for _ in range(3):
            client.model("often").undo(client.model("often").history()[0].id)
        assert client.session("often").state().mean == [3]

        client.session("large", channels=250).delete()  # 11,024 bytes, over a quarter.
        assert not client.model("large").history()[0].kept
        with pytest.raises(bnserve.FailedPrecondition, match="--max-history-bytes"):
            client.model("large").undo()

        for name in "abcdefgh":
            client.session(name, channels=200).delete()  # 6,400 bytes of vectors.
        left = [name for name in ("often", "large", *"abcdefgh") if client.model(name).history()]
        assert left == list("defgh")
    with contextlib.closing(open_database(store)) as database:
        [(held,)] = database.execute("SELECT SUM(bytes) FROM bnserve_history")
        assert database.execute("SELECT history_bytes FROM bnserve_store") == [(held,)]


def test_nothing_damaged_comes_back(served, store):
    with served(store) as client:
        for layer in BOTH:
            client.session("net", layer, channels=2).observe(X)
        client.model("net").copy("copy")
        client.model("copy").delete()
    with contextlib.closing(open_database(store)) as database:
        database.execute("UPDATE bnserve_sessions SET checksum = 0 WHERE layer = 'bn1'")
        database.execute("UPDATE bnserve_history SET checksum = 1")
    with served(store) as client:
        with pytest.raises(bnserve.Unavailable, match="damaged"):
            client.model("copy").undo()
        client.model("net").delete()
        client.model("net").undo()
        assert list(client.model("net").states()) == ["bn2"]


def test_replicas_share_one_bounded_history_and_one_max_bytes(cluster, tmp_path):
    def fill(server, name):
        with bnserve.connect(server.address, token="t") as client:
            for index in range(10):
                with contextlib.suppress(bnserve.ResourceExhausted):
                    client.session(f"{name}{index}", channels=1).reset()
                client.session("shared", channels=1).reset()

    store = cluster.create()
    (tokens := tmp_path / "tokens").write_text(f"t max-bytes={8 * 1064}")
    with (
        bnserve_server.serve(store, device="cpu", token_file=tokens, max_history=15) as one,
        bnserve_server.serve(store, device="cpu", token_file=tokens, max_history=15) as two,
        bnserve.connect(one.address, token="t") as client,
        ThreadPoolExecutor(2) as threads,
    ):
        client.session("shared", channels=1)
        list(threads.map(fill, (one, two), "ab"))
        assert len(client.sessions()) == 8
        assert len({entry.id for entry in client.model("shared").history()}) == 15


def test_the_command_line_alone_says_who_changed_the_statistics_and_undoes_it(shared_server, net):
    def run(token, *arguments):
        (file := shared_server.folder / f"{token}.token").write_text(token)
        flags = "--address", shared_server.address, "--client-token-file", str(file)
        done = CliRunner().invoke(app, [*arguments, *flags], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    before = json.loads(run("root", "show", net.name, "bn1", "--json"))["state"]
    assert "No replacement" in run("root", "history", net.name)
    run("a", "reset", net.name)

    _, _, _, caller, action, *_ = run("root", "history", net.name).splitlines()[1].split()
    assert (caller, action) == ("team-a", "reset")
    assert "the reset of bn1 and 1 other layer by team-a" in run("root", "undo", net.name)
    assert json.loads(run("root", "history", net.name, "--json"))[1]["undone"]
    after = json.loads(run("root", "show", net.name, "bn1", "--json"))["state"]
    assert after == before | {"version": before["version"] + 2}
