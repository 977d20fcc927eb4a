"""The `bnserve` command, as a person runs it."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import bnserve
import bnserve_server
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
    assert run("ls", model).split()[-1] == "0"  # Its samples.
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


def test_a_refused_connection_is_a_prompt_and_plain_error(run):
    address, began = f"127.0.0.1:{free_port()}", time.monotonic()
    printed = run("status", "--address", address, status=1)
    assert printed == f"bnserve: no bnserve server at {address}: the connection was refused\n"
    assert time.monotonic() - began < 15  # A call waits for 20.


def test_status_with_a_timeout_waits_for_a_server_to_start(run, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        server = bnserve_server.serve(tmp_path / "store", listen=address)
        start = threading.Timer(0.3, stack.enter_context, [server])
        start.start()
        printed = run("status", "--address", address, "--timeout", "100")
        start.join()
    assert "serving" in printed


def test_show_lists_the_layers_of_a_model_with_no_default_one(run, client, model):
    assert "does not exist" in run("show", model, status=1)
    client.session(model, "bn1", channels=2)
    assert run("show", model).splitlines()[1].split()[:2] == ["bn1", "2"]
    assert "`bnserve ls` lists" in run("show", model, "default", status=1)
    client.session(model, channels=2)
    assert run("show", model).splitlines()[1].split() == ["layer", "default"]


def test_the_version_is_the_projects(run):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert bnserve.__version__ == project["version"]
    assert run("--version") == f"bnserve {project['version']}\n"


def test_status_says_what_a_server_holds(run, client, model):
    before = json.loads(run("status", "--json"))
    for layer in ("bn1", "bn2"):
        client.session(model, layer, channels=1)
    client.model(model).snapshot("first")
    after = json.loads(run("status", "--json"))
    assert [after[key] - before[key] for key in ("models", "layers", "snapshots")] == [1, 2, 1]
    assert (after["status"], after["version"]) == ("serving", bnserve.__version__)
    assert "status      serving" in run("status").splitlines()


@pytest.mark.parametrize(
    ("line", "words"), [("sta", ["status"]), ("serve --token-", ["--token-file"])]
)
def test_the_shell_completes_commands_and_flags(line, words):
    asked = {"COMP_WORDS": f"bnserve {line}", "COMP_CWORD": str(len(line.split()))}
    done = cli(env=os.environ | asked | {"_BNSERVE_COMPLETE": "complete_bash"})
    assert done.stdout.split() == words


@pytest.mark.parametrize("name", ["BNSERVE_TOKENS_FILE", "bnserve_token_file"])
def test_a_misspelt_variable_is_refused(name, tmp_path):
    flags = "--listen=127.0.0.1:0", "--metrics=off", f"--store={tmp_path}/store"
    done = cli("serve", *flags, env=os.environ | {name: "tokens"})
    assert done.returncode == 1
    assert f"the variable {name} is no option" in done.stderr
    assert done.stderr.endswith("The nearest is BNSERVE_TOKEN_FILE\n")


def test_the_first_log_line_says_that_a_server_is_open(server):
    assert {"tls": "off", "tokens": "off"}.items() <= server.events()[0].items()


def test_every_flag_of_serve_is_also_a_variable(start_server, tmp_path):
    others = {
        "BNSERVE_ADDRESS": "localhost:1",
        "BNSERVE_SERVICE_HOST": "10.0.0.1",
        "BNSERVE_DB_PORT": "tcp://10.0.0.2:5432",
        "BNSERVE_DB_PORT_5432_TCP_PROTO": "tcp",
    }
    server = start_server(env={"BNSERVE_MEMORY_BUDGET": "1.5GiB"} | others)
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
