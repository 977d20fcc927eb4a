"""The SQLite file: a full disk, damage, other owners and other formats."""

import contextlib
import shutil
import sqlite3

import numpy as np
import pytest

import bnserve
import bnserve_server
from bnserve_server.store import open_database, schema
from testing.faults.suite import full_disk
from testing.servers import ServerProcess, cli

X = np.array([[9.0], [11.0]])
MARK = np.float64(1234.5678)


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """The folder of a killed server, with many pages in its file and one write in its log."""
    with ServerProcess(tmp_path_factory.mktemp("crashed")) as server, server.connect() as client:
        for layer in range(40):
            client.session("m", str(layer), channels=100).set(scale=np.full(100, layer))
        client.session("marked", channels=1).set(mean=[MARK], variance=[1])
        assert server.stop() == 0
        server.start()
        client.session("late", channels=1).observe(X)
    server.log.unlink()
    return server.folder


@pytest.fixture
def store(crashed, tmp_path):
    return shutil.copytree(crashed, tmp_path / "copy") / "store.sqlite"


def change(store, sql):
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as connection:
        connection.executescript(sql)


def overwrite(store, offset, data):
    with store.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def contents(store):
    """SQLite makes an empty log and an index of it even to read, and those hold no data."""
    files = (file for file in store.parent.iterdir() if not file.name.endswith("-shm"))
    return {file.name: data for file in files if (data := file.read_bytes())}


def replace_with_another_database(store):
    for file in store.parent.iterdir():
        file.unlink()
    change(store, "CREATE TABLE photos (name)")


def test_on_a_full_disk_writes_fail_inference_goes_on_and_writes_resume(start_server):
    server = start_server()
    with server.connect() as client:
        bn = client.session("m", channels=1, epsilon=0)
        bn.set(mean=[1.0], variance=[4.0])
        with full_disk(server):
            for write in (
                lambda: bn.forward(X, training=True),
                lambda: list(bn.stream([X] * 20, training=True)),
                lambda: client.session("new", channels=1),
                lambda: client.model("m").snapshot("s"),
                bn.reset,
                bn.delete,
            ):
                with pytest.raises(bnserve.Unavailable, match="the store failed"):
                    write()
                assert bn.forward(X).y.tolist() == [[4], [5]]
            assert client.models() == [bnserve.ModelSummary("m", None, 1)]
            assert server.metric("bnserve_store_errors_total") >= 6
        version = bn.observe(X).version

        server.restart()
        assert bn.state().version == version
        assert bn.state().batches == version - 1


def test_an_acknowledged_write_that_is_only_in_the_log_survives(store):
    with bnserve_server.serve(store, device="cpu") as server, bnserve.connect(server.address) as c:
        assert c.session("late").state().mean == pytest.approx([1.0])


def test_every_commit_is_synced_to_a_private_file(tmp_path):
    with contextlib.closing(open_database(str(tmp_path / "new.sqlite"))) as database:
        assert database.execute("PRAGMA journal_mode") == [("wal",)]
        assert database.execute("PRAGMA synchronous") == [(2,)]  # FULL
        assert {file.stat().st_mode & 0o077 for file in tmp_path.iterdir()} == {0}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda store: store.write_text("name,mean\nbn1,0.5\n" * 99), "is damaged"),
        (lambda store: store.write_bytes(store.read_bytes()[:40_000]), "is damaged"),
        (lambda store: store.write_bytes(b""), "is damaged"),
        (lambda store: overwrite(store, 20 * 4096, b"\xff" * 8192), "is damaged"),
        (lambda store: change(store, "DELETE FROM bnserve_store"), "is damaged"),
        (lambda store: change(store, "UPDATE bnserve_store SET version = 99"), "99.*upgrade"),
        (replace_with_another_database, "another program's database"),
    ],
    ids=["text", "cut short", "emptied", "overwritten", "no version", "newer", "foreign"],
)
def test_a_store_that_cannot_be_trusted_is_refused_and_left_as_it_is(store, spoil, message):
    spoil(store)
    before = contents(store)
    with pytest.raises(bnserve.FailedPrecondition, match=message) as refusal:
        open_database(str(store))
    assert str(store) in str(refusal.value)
    assert contents(store) == before


def test_a_refused_store_ends_the_command_with_one_line(store):
    change(store, "UPDATE bnserve_store SET version = 99")
    done = cli("serve", "--store", store, "--listen=127.0.0.1:0", "--metrics=off")
    starting, refusal = done.stderr.splitlines()
    assert (done.returncode, "event=starting" in starting) == (1, True)
    assert refusal.startswith(f"bnserve: the store {store} has format version 99")


def test_a_flipped_bit_in_a_session_is_never_served(store):
    change(store, "VACUUM")
    overwrite(store, store.read_bytes().index(MARK.tobytes()), b"\x00")
    with bnserve_server.serve(store, device="cpu") as server, bnserve.connect(server.address) as c:
        with pytest.raises(bnserve.Unavailable, match=r"'marked'.* damaged"):
            c.session("marked").forward(X)
        assert c.session("m", "7").state().scale[0] == 7


def test_a_migration_that_fails_changes_nothing(store, monkeypatch):
    failing = ["DELETE FROM bnserve_sessions", "this is no SQL"]
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, failing])
        with pytest.raises(bnserve.FailedPrecondition, match="syntax error"):
            open_database(str(store))
    with contextlib.closing(open_database(str(store))) as database:
        assert database.execute("SELECT COUNT(*) FROM bnserve_sessions") == [(42,)]


@pytest.mark.parametrize(
    ("flag", "message"),
    [("store", "in use by another process"), ("listen", "cannot listen"), ("metrics", "metrics")],
)
def test_a_second_server_on_the_same_store_or_port_exits(server, client, tmp_path, flag, message):
    second = ServerProcess(tmp_path, **{flag: server.options[flag]})
    done = cli("serve", *second.flags)
    last_line = done.stderr.splitlines()[-1]
    assert done.returncode == 1
    assert message in last_line
    assert str(server.options[flag]) in last_line
    assert client.session(f"second-{flag}", channels=1).observe(X).version == 1


def test_a_second_server_leaves_a_live_unix_socket_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("u")
    options = {"listen": f"unix:{folder}/s", "device": "cpu"}
    with bnserve_server.serve(folder / "first", **options) as first:
        with pytest.raises(bnserve.FailedPrecondition, match="another server is there"):
            bnserve_server.serve(folder / "second", **options).__enter__()
        with bnserve.connect(first.address) as client:
            assert client.moments(X).mean == [10]
