"""bnserve installed as users install it, far from this checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from testing import servers

ROOT = Path(__file__).parents[1]


def pip(*arguments, python=sys.executable):
    done = subprocess.run(
        [python, "-m", "pip", "--quiet", *arguments], capture_output=True, text=True
    )
    if "No matching distribution" in done.stderr and "Retrying" in done.stderr:
        pytest.skip("needs pip's package index")
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A virtual environment that has only what the package itself asks for."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder


def wheel(folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [built] = folder.glob("*.whl")
    names = zipfile.ZipFile(built).namelist()
    assert {"bnserve/py.typed", "bnserve_protos/v1/tensor.proto"} <= set(names)
    return built


def git_url(_):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_command_serves_and_normalizes(environment, tmp_path, monkeypatch, source):
    python, command = environment / "bin/python", environment / "bin/bnserve"
    pip("uninstall", "--yes", "bnserve", python=python)
    pip("install", "--no-compile", source(tmp_path), python=python)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(servers, "COMMAND", [command])
    monkeypatch.delenv("PYTHONPATH", raising=False)
    np.save("x.npy", np.array([[9.0], [11.0]]))

    with servers.ServerProcess(tmp_path, device="auto") as server:
        address = {"BNSERVE_ADDRESS": server.address}
        done = servers.cli("forward", "m", "x.npy", "y.npy", "--training", env=os.environ | address)

    assert done.returncode == 0, done.stderr
    assert "cgutils" not in server.log.read_text()
    assert {event["level"] for event in server.events()} == {"info"}
    np.testing.assert_allclose(np.load("y.npy"), [[-1], [1]], atol=1e-5)
