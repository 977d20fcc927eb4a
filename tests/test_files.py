"""The files that users name: none is lost, none leaks, and none that lies costs memory or time."""

import asyncio
import io
import json
import os
import struct
import threading
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from google.protobuf import proto
from typer.testing import CliRunner

import bnserve
import bnserve_server
from bnserve_protos import v1 as pb
from bnserve_protos.wire.tensors import INLINE
from bnserve_server.cli import app
from bnserve_server.store import open_database
from testing.servers import cli

X = np.array([[9.0], [11.0]])
GiB = 1 << 30


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A client of a server in this process, whose store.sqlite has one trained model."""
    monkeypatch.chdir(tmp_path)
    with (
        bnserve_server.serve("store.sqlite", device="cpu") as server,
        bnserve.connect(server.address) as client,
    ):
        monkeypatch.setenv("BNSERVE_ADDRESS", server.address)
        client.session("net", channels=1).observe(X)
        yield client


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_no_command_writes_over_a_store(own, tmp_path):
    open_database("stopped.sqlite").close()
    np.save("x.npy", X)
    (tmp_path / "link").symlink_to("store.sqlite")
    for name in ("store.sqlite", "store.sqlite-wal", "link", "stopped.sqlite"):
        before = (tmp_path / name).stat().st_ino
        for command in (["backup", "--overwrite"], ["save", "net"], ["forward", "net", "x.npy"]):
            done = run(*command, name)
            assert (done.exit_code, "it is a store" in done.stderr) == (1, True)
        assert (tmp_path / name).stat().st_ino == before
    second = cli("serve", "--store=store.sqlite", "--listen=127.0.0.1:0", "--metrics=off")
    assert "in use by another process" in second.stderr


def test_a_backup_replaces_another_only_if_asked(own, tmp_path):
    (file := tmp_path / "nightly").touch()
    assert run("backup", "nightly").exit_code == 0
    good = file.read_bytes()
    own.model("net").delete()

    assert "--overwrite" in run("backup", "nightly").stderr
    assert file.read_bytes() == good
    assert "0 models" in run("backup", "nightly", "--overwrite").stdout


def test_a_save_replaces_only_an_earlier_save(own, tmp_path):
    checkpoint = {"bn.running_mean": X[0], "bn.running_var": X[1], "conv.weight": X}
    np.savez("net.npz", **checkpoint)
    safetensors.numpy.save_file(checkpoint, "net.safetensors", {"format": "pt"})
    for file in (tmp_path / "net.npz", tmp_path / "net.safetensors"):
        before = file.read_bytes()
        assert run("load", "loaded", file.name).exit_code == 0
        done = run("save", "loaded", file.name)
        assert (done.exit_code, "choose another name" in done.stderr) == (1, True)
        assert file.read_bytes() == before
    own.model("net").save("saved")
    own.model("loaded").save("saved")
    assert "bn.running_mean" in safetensors.numpy.load_file("saved")


def test_a_backup_is_private_and_a_saved_model_no_more_open_than_the_last(own, tmp_path):
    umask = os.umask(0o022)
    try:
        (tmp_path / "secret").touch(0o600)
        own.backup("backup")
        own.model("net").save("secret")
        own.model("net").save("new")
    finally:
        os.umask(umask)
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("backup", "secret", "new")]
    assert modes == [0o600, 0o600, 0o644]


def npy(shape, header_bytes=None):
    header = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode() + b"\n"
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", header_bytes or len(header)) + header + bytes(8)


def checkpoint(shape, span, header_bytes=None, settings=None):
    """A safetensors file of one layer, whose every tensor claims `shape` and `span` bytes."""
    names = "running_mean", "running_var", "weight", "bias", "num_batches_tracked", "count"
    shapes = [shape] * 4 + [[]] * 2
    ends = np.cumsum([0, *[span] * 4, 8, 8], dtype=object)
    header = {
        f"bn.{name}": {"dtype": "F64" if size else "I64", "shape": size, "data_offsets": [*place]}
        for name, size, *place in zip(names, shapes, ends, ends[1:], strict=False)
    }
    if settings:
        layers = {"bn": {"settings": settings, "primed": True, "frozen": False}}
        header["__metadata__"] = {"bnserve": json.dumps({"format": 1, "layers": layers})}
    text = json.dumps(header).encode()
    return struct.pack("<Q", header_bytes or len(text)) + text + bytes(min(ends[-1], 64))


def backup(member, member_bytes=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.comment = b"bnserve backup, format 1, 1 members"
        archive.writestr("0.pb", member)
        [entry] = archive.infolist()
        entry.compress_size = entry.file_size = member_bytes or len(member)
    return file.getvalue()


def member(channels):
    session = pb.Session(layer="bn", settings={"convention": "torch", "epsilon": 0, "decay": 0})
    session.settings.MergeFrom(pb.Settings(averaging=pb.AVERAGING_POOLED, unbiased=False))
    session.settings.channels.sizes.append(channels)
    for name in ("mean", "variance", "scale", "bias"):
        INLINE.put(getattr(session.state, name), np.ones(1))
    file = io.BytesIO()
    for message in (pb.ModelRef(model="liar"), session):
        proto.serialize_length_prefixed(message, file)
    return file.getvalue()


FORWARD, LOAD, RECOVER = (
    ("forward", "liar", "file", "y.npy", "--training"),
    ("load", "liar", "file", "--convention=torch"),
    ("recover", "file"),
)
LIES = [
    *((FORWARD, npy(shape)) for shape in [(GiB, 2), (2**40, 2**40), (2**64, 1), (-1, 2)]),
    *((FORWARD, npy(shape)) for shape in [(0, 2**40), (0, 2**40, 2**40)]),
    (FORWARD, npy((2, 1), header_bytes=4 * GiB - 1)),
    *((LOAD, checkpoint([size], 8 * size)) for size in (GiB, 2**60)),
    *((LOAD, checkpoint([1], 8, header_bytes=size)) for size in (99_000_000, 2**63)),
    (LOAD, checkpoint([0, 2**40], 0)),
    (LOAD, checkpoint([1], 8, settings={"convention": "torch", "channels": [2**24]})),
    *((RECOVER, backup(member(1), size)) for size in (2 * GiB - 2, 2**50)),
    *((RECOVER, backup(member(channels))) for channels in (2**24, 2**60)),
    *((RECOVER, backup(b"\xff" * digits + b"\x01")) for digits in (4, 9)),
]


def test_a_file_that_claims_a_huge_size_gets_one_line_and_no_memory(own, tmp_path):
    for command, honest in [
        (FORWARD, npy((2, 1))),
        (LOAD, checkpoint([1], 8)),
        (RECOVER, backup(member(1))),
    ]:
        (tmp_path / "file").write_bytes(honest)
        assert run(*command).stderr == ""
        own.model("liar").delete()

    tracemalloc.start()
    try:
        for index, (command, lie) in enumerate(LIES):
            (tmp_path / "file").write_bytes(lie)
            done = run(*command)
            assert (done.exit_code, done.stderr.count("\n")) == (1, 1), (index, done.output)
            assert tracemalloc.get_traced_memory()[1] < 32 << 20, index
    finally:
        tracemalloc.stop()
    assert own.model("liar").layers() == []


def test_a_terminal_that_lacks_a_name_s_letters_gets_them_spelt_out(own):
    own.session("模型", "café", channels=1)
    options = {"env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "encoding": "cp1252"}
    assert r"\u6a21\u578b" in cli("ls", **options).stdout
    assert "café" in cli("ls", "模型", **options).stdout


def test_values_may_come_with_the_end_of_their_line(own, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("unused-by-this-server\n")
    monkeypatch.setenv("BNSERVE_ADDRESS", os.environ["BNSERVE_ADDRESS"] + "\r")
    monkeypatch.setenv("BNSERVE_CLIENT_TOKEN_FILE", "token \r")
    monkeypatch.setenv("BNSERVE_TIMEOUT", "5\r")
    assert "net" in run("ls").stdout


def test_the_async_client_does_its_file_work_on_other_threads(own, monkeypatch):
    threads = {}

    def spy(owner, name):
        original = getattr(owner, name)

        def spied(*arguments, **options):
            threads.setdefault(name, set()).add(threading.current_thread())
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, spied)

    spied = [(safetensors.numpy, "save_file"), (safetensors, "safe_open"), (os, "fsync")]
    spied += [(zipfile.ZipFile, "open"), (proto, "parse_length_prefixed")]
    for owner, name in spied:
        spy(owner, name)

    async def main():
        async with bnserve.aio.connect(own.connection.endpoint.address) as client:
            await client.model("net").save("saved")
            await client.model("loaded").load("saved")
            await client.backup("backup")
            await client.model("loaded").delete()
            await client.recover("backup")

    asyncio.run(main())
    assert own.session("loaded").state().mean == pytest.approx([1])
    assert len(threads) == len(spied)
    assert threading.current_thread() not in set().union(*threads.values())
