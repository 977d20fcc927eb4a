"""The `bnserve` command, as a person runs it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from bnserve_server.cli import app
from bnserve_server.cli.serve import parse_size
from testing.servers import cli, free_port


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    """Runs a command that must end with `status`, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        environment = {"BNSERVE_ADDRESS": server.address}
        done = CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.stderr if status else done.stdout

    return run


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_forward_trains_and_then_infers(run, model, form):
    x = np.random.default_rng(0).normal(5, 2, (20, 3, 4)).astype(np.float32)
    np.save("x.npy", form(x))

    assert "--training" in run("forward", model, "x.npy", "y.npy", status=1)
    assert "now at version 1" in run("forward", model, "x.npy", "y.npy", "--training")
    run("forward", model, "x.npy", "x.npy")

    mean, variance = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
    np.testing.assert_allclose(np.load("y.npy"), (x - mean) / np.sqrt(variance), atol=1e-4)
    expected = (x - 0.1 * mean) / np.sqrt(0.9 + 0.1 * variance)
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-4)


def test_forward_updates_nothing_if_it_cannot_read_or_write(run, client, model, tmp_path):
    np.save("x.npy", np.ones((4, 3)))
    np.save("objects.npy", np.array([{}, []], object))
    (tmp_path / "text.npy").write_text("1,2,3\n")
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-8])

    for name in ("absent.npy", "objects.npy", "text.npy", "cut.npy"):
        assert f"cannot read {name}" in run("forward", model, name, "y.npy", "--training", status=1)
    assert "cannot write" in run("forward", model, "x.npy", "no/y.npy", "--training", status=1)
    assert client.model(model).layers() == []


def test_a_model_goes_through_its_whole_life(run, client, model):
    save_file(
        {"bn.running_mean": np.arange(20.0), "bn.running_var": np.ones(20), "fc": np.ones(1)}, "in"
    )

    assert "1e-05 is assumed" in run("load", model, "in")
    run("snapshot", model, "first")
    client.session(model, "bn").reset()
    assert run("ls", model).splitlines()[1].split()[:7] == [
        "bn",
        "20",
        "torch",
        "exponential",
        "0",
        "2",
        "untrained",
    ]
    run("restore", model, "first")
    assert json.loads(run("show", model, "bn", "--json"))["state"]["mean"] == list(range(20))
    assert "and 4 more" in run("show", model, "bn")
    assert json.loads(run("save", model, "out", "--json")) == {"layers": ["bn"]}
    assert "snapshots remain: first" in run("rm", model)
    assert {"model": model, "layers": 0, "snapshots": ["first"]} in json.loads(run("ls", "--json"))
    run("rm", model, "--snapshot", "first")
    assert "does not exist" in run("ls", model, status=1)


def test_a_name_reaches_the_terminal_as_text(run, client, model):
    name = "[red]\x1b[2J\nnext"
    client.session(model, name, channels=1)

    for printed in (
        run("ls", model),
        run("show", model, name),
        run("rm", model, name + "!", status=1),
    ):
        assert r"[red]\x1b[2J\nnext" in printed
        assert "\x1b" not in printed


def test_an_absent_server_is_one_line():
    done = cli("ls", "--address", f"127.0.0.1:{free_port()}", "--timeout", "0.3")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("bnserve: no bnserve server at 127.0.0.1:")


def test_every_flag_of_serve_is_also_a_variable(start_server, tmp_path):
    server = start_server(env={"BNSERVE_MEMORY_BUDGET": "1.5GiB"})
    assert server.events("serving")[0]["memory_budget"] == 3 << 29
    done = cli("serve", env=os.environ | {"BNSERVE_MAX_RANK": "0"})
    assert (done.returncode, done.stderr) == (1, "bnserve: max_rank: expected at least 1, got 0\n")


@pytest.mark.parametrize(
    ("text", "size"), [("512", 512), ("4 GiB", 4 << 30), ("2mi", 2 << 20), ("3MB", 3_000_000)]
)
def test_sizes_take_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("module", "heavy"), [("bnserve", "numba torch"), ("bnserve_server.cli", "numpy grpc")]
)
def test_an_import_loads_nothing_heavy(module, heavy):
    code = f"import sys, {module}; print(set({heavy.split()}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
