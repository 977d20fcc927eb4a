"""Backing up a server that is being written to, and recovering."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import bnserve
import bnserve_server
from testing.faults import mutations
from testing.servers import cli, wait_until

ODD_NAME = "../..//[bold]\x1b[2J'; DROP TABLE bnserve_sessions; --"


@pytest.fixture
def connect_anew(tmp_path):
    """Gives a client of a new, empty server."""
    stack = contextlib.ExitStack()

    def connect(name):
        server = stack.enter_context(bnserve_server.serve(tmp_path / name, device="cpu"))
        return stack.enter_context(bnserve.connect(server.address))

    with stack:
        yield connect


def fill(client):
    x = np.random.default_rng(0).normal(size=(6, 3))
    client.session("m", "a", channels=3, convention="torch").observe(x)
    client.model("m").snapshot(ODD_NAME)
    client.session("m", "b", channels=3, averaging="pooled").observe(x, mask=x > 0)
    client.session(ODD_NAME, ODD_NAME, channels=(2, 2), convention="singa").freeze()


def everything(client):
    return [
        (entry, layer.layer, layer.settings, layer.frozen, repr(state))
        for entry in client.models()
        for layer, state in zip(
            client.model(entry.model).layers(snapshot=entry.snapshot),
            client.model(entry.model).states(snapshot=entry.snapshot).values(),
            strict=True,
        )
    ]


def test_every_model_and_snapshot_comes_back_whatever_its_name(connect_anew, tmp_path):
    old, new = connect_anew("old"), connect_anew("new")
    fill(old)
    file = tmp_path / "backup"

    for command, client in (("backup", old), ("recover", new)):
        done = cli(command, file, "--address", client.connection.endpoint.address)
        assert "2 models and 1 snapshot" in done.stdout, done.stderr

    assert everything(new) == everything(old)
    assert len(everything(new)) == 4
    assert {path.name.partition("-")[0] for path in tmp_path.iterdir()} == {"old", "new", "backup"}


def test_recovering_replaces_a_model_only_if_asked(connect_anew, tmp_path):
    client = connect_anew("store")
    fill(client)
    client.backup(file := tmp_path / "backup")
    expected = everything(client)
    client.session("m", "later", channels=1)
    client.model(ODD_NAME).delete()
    changed = everything(client)

    with pytest.raises(bnserve.Conflict, match="overwrite"):
        client.recover(file)
    assert everything(client) == changed
    client.recover(file, overwrite=True)
    assert everything(client) == expected


def test_a_backup_made_during_writes_holds_each_model_whole(connect_anew, tmp_path):
    old, new, stop = connect_anew("old"), connect_anew("new"), threading.Event()
    acknowledged = [0]

    def write():
        while not stop.is_set():
            step = acknowledged[-1] + 1
            keys = (f"{layer}.{name}" for layer in range(20) for name in ("mean", "var"))
            file = tmp_path / "step.safetensors"
            safetensors.numpy.save_file({key: np.full(2, step) for key in keys}, file)
            old.model("m").load(file, convention="flax")
            acknowledged.append(step)

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(write)
        try:
            for least in range(1, 11):
                before = wait_until(lambda least=least: max(acknowledged[least:], default=0))
                old.backup(tmp_path / "backup", overwrite=True)
                new.recover(tmp_path / "backup", overwrite=True)
                [step] = {state.mean[0] for state in new.model("m").states().values()}
                assert step >= before
        finally:
            stop.set()
        writing.result()


def test_a_damaged_backup_is_recovered_whole_or_not_at_all(connect_anew, tmp_path):
    old, new, chance = connect_anew("old"), connect_anew("new"), random.Random(0)
    fill(old)
    contents = old.backup(file := tmp_path / "backup")
    whole, expected = file.read_bytes(), everything(old)
    index = whole.index(b"PK\x01\x02")
    damaged = [mutations.mutate_bytes(whole, chance) for _ in range(300)]
    damaged += [whole[:at] + b"\xff" + whole[at + 1 :] for at in range(index, len(whole))]
    damaged += [
        whole[:at] + bytes([way]) + whole[at + 1 :] for at in [index + 10] for way in (8, 12, 14)
    ]

    for data in damaged:
        file.write_bytes(data)
        try:
            assert new.recover(file) == contents
        except bnserve.InvalidArgument as error:
            assert "as a bnserve backup" in str(error)
            assert new.models() == []
        else:
            assert everything(new) == expected
            for entry in contents:
                new.model(entry.model).delete(snapshot=entry.snapshot)


def test_a_backup_that_fails_leaves_the_former_file(connect_anew, tmp_path):
    client, file = connect_anew("store"), tmp_path / "backups" / "nightly"
    fill(client)
    file.parent.mkdir()
    file.write_bytes(b"last night's")

    with pytest.raises(bnserve.FailedPrecondition, match="closed"):
        client.backup(file, overwrite=True, progress=lambda done, total: client.close())

    assert {path: path.read_bytes() for path in file.parent.iterdir()} == {file: b"last night's"}
