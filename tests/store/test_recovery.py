"""Backing up and recovering a store that has a damaged row, or more than fits in memory."""

import contextlib

import numpy as np
import pytest
from typer.testing import CliRunner

import bnserve
from bnserve_server.cli import app
from bnserve_server.store import open_database

X = np.array([[9.0], [11.0]])


def execute(store, sql):
    with contextlib.closing(open_database(str(store))) as database:
        return database.execute(sql)


def run(client, *arguments):
    address = ["--address", client.connection.endpoint.address]
    done = CliRunner().invoke(app, [*map(str, arguments), *address], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def layers(client):
    return [(session.model, session.layer) for session in client.sessions()]


def test_a_damaged_row_is_reported_and_left_out_of_a_backup(served, store, tmp_path):
    with served(store) as client:
        for model, layer in ("a1", "a2", "a3", "b2", "c1"):
            client.session(model, layer, channels=1).observe(X)
    execute(store, "UPDATE bnserve_sessions SET checksum = checksum + 1 WHERE layer = '2'")

    with served(store) as client:
        done = run(client, "backup", tmp_path / "backup")
    assert [line.partition(" is damaged")[0] for line in done.stderr.splitlines()] == [
        "bnserve: warning: the layer '2' of the model 'a'",
        "bnserve: warning: the layer '2' of the model 'b'",
    ]
    with served(tmp_path / "new.sqlite") as client:
        client.recover(tmp_path / "backup")
        assert layers(client) == [("a", "1"), ("a", "3"), ("c", "1")]


def test_a_damaged_row_can_be_deleted_or_replaced_and_the_totals_stay_right(
    served, store, tmp_path
):
    with served(store) as client:
        client.session("recovered", channels=1).observe(X)
        client.backup(tmp_path / "backup")
        client.model("recovered").save(tmp_path / "saved")
        for model in ("restored", "loaded", "deleted", "removed"):
            client.model("recovered").copy(model)
        client.model("restored").snapshot("sound")
        client.model("restored").snapshot("damaged")
    execute(store, "UPDATE bnserve_sessions SET summary = vectors WHERE snapshot != 'sound'")

    with served(store) as client:
        for call in (client.sessions, client.model("loaded").states):
            with pytest.raises(bnserve.Unavailable, match=r"'default' is damaged"):
                call()
        with pytest.raises(bnserve.Conflict, match="'recovered' exists"):
            client.recover(tmp_path / "backup")
        client.recover(tmp_path / "backup", overwrite=True)
        client.model("restored").restore("sound")
        client.model("loaded").load(tmp_path / "saved")
        assert client.model("deleted").delete() == 1
        assert client.model("restored").delete(snapshot="damaged") == 1
        run(client, "rm", "removed", "default")

        assert [model for model, _ in layers(client)] == ["loaded", "recovered", "restored"]
        for model, layer in layers(client):
            assert client.session(model, layer).state().mean == pytest.approx([1])
            client.model(model).delete()
        client.model("restored").delete(snapshot="sound")
    assert execute(store, "SELECT sessions, snapshots, bytes FROM bnserve_store") == [(0, 0, 0)]


def test_what_a_server_stored_the_same_budget_backs_up_and_recovers(served, store, tmp_path):
    budget, scales = 8 << 20, {}
    with served(store, memory_budget=budget) as client:
        channels = 100_000
        while not client.models():
            channels -= 1000
            with contextlib.suppress(bnserve.ResourceExhausted):
                widest = client.session("net", "widest", channels=channels)
        widest.set(count=np.arange(channels))  # The most that a recovery must carry.
        scales["widest"] = np.ones(channels)
        for layer in map(str, range(30)):
            scales[layer] = np.full(10_000, float(layer))
            client.session("net", layer, channels=10_000).set(scale=scales[layer])
        client.backup(tmp_path / "backup")
    assert (tmp_path / "backup").stat().st_size > budget

    with served(tmp_path / "new.sqlite", memory_budget=budget) as client:
        client.session("net", "other", channels=1)
        assert client.recover(tmp_path / "backup", overwrite=True)[0].layers == 31
        found = {layer: client.session("net", layer).state().scale for _, layer in layers(client)}
        np.testing.assert_equal(found, scales)
        assert {summary.version for summary in client.sessions()} == {1}


def test_a_recovery_that_was_cut_short_names_the_model_and_can_be_run_again(served, tmp_path):
    with served(tmp_path / "old.sqlite") as client:
        for model, layer in ("a1", "a2", "b1", "b2"):
            client.session(model, layer, channels=1).observe(X)
        client.backup(file := tmp_path / "backup")

    with served(tmp_path / "new.sqlite", max_sessions=3) as client:
        with pytest.raises(bnserve.ResourceExhausted, match=r"model 'b'.*--max-sessions"):
            client.recover(file)
        client.session("a", "2").delete()
    with served(tmp_path / "new.sqlite") as client:
        kept = client.session("a", "1")
        client.recover(file)
        assert layers(client) == [("a", "1"), ("a", "2"), ("b", "1"), ("b", "2")]

        assert kept.observe(X).version == 2
        with pytest.raises(bnserve.Conflict, match="model 'a' exists already, and differs"):
            client.recover(file)
