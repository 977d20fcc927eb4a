"""The Dockerfile and the compose file, with no container engine.

The Dockerfile's steps are replayed with the system's Python in place of the base image's, and with
its folders moved under an empty one. That shows nothing of the base image or of isolation.
"""

import json
import os
import re
import shutil
import signal
import string
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import yaml

import bnserve
from bnserve_server.config import Config
from testing.postgres import as_user
from testing.servers import free_port, wait_until
from tests.deploy.programs import DEPLOY, ROOT, output, succeeds

DOCKERFILE = re.sub(r"^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
FOLDERS = re.compile(r"/opt/bnserve|/usr/src/bnserve|/var/cache/bnserve|/data\b")


class Stage:
    """A built stage of the Dockerfile. Its files are in `root`, until the next stage is built."""

    def __init__(self, root, name=None):
        stages = re.findall(r"^FROM (\S+) AS (\S+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S)
        self._stages = {name: (parent, steps) for parent, name, steps in stages}
        self.root, self.settings = root, {}
        self.env = {"PATH": "/usr/bin:/bin", "HOME": str(root / "nonexistent")}
        for instruction, text in self._steps(name or stages[-1][1]):
            self._follow(instruction, FOLDERS.sub(rf"{root}\g<0>", text))

    def _steps(self, name):
        parent, steps = self._stages[name]
        inherited = self._steps(parent) if parent in self._stages else []
        return [*inherited, *re.findall(r"^(\w+) (.*)", steps, re.M)]

    def _follow(self, instruction, text):
        match instruction, text.split():
            case "ENV", pairs:
                expanded = (string.Template(pair).substitute(self.env) for pair in pairs)
                self.env |= dict(pair.split("=") for pair in expanded)
            case "RUN", _:
                # The caller's variables tell pip where its index is.
                env = os.environ | self.env | {"HOME": str(Path.home())}
                output("sh", "-c", text, env=env, cwd=self.settings.get("WORKDIR", self.root))
            case "COPY", [".", "."]:
                self._copy_context(Path(self.settings["WORKDIR"]))
            case "COPY", [*flags, source, target]:
                self._copy(dict(flag[2:].split("=") for flag in flags), source, target)
            case _:
                self.settings[instruction] = text

    def _copy_context(self, target):
        target.mkdir(parents=True)
        for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, target / name, ignore=lambda *_: ["__pycache__"])
            else:
                shutil.copy(ROOT / name, target)

    def _copy(self, flags, source, target):
        """The other stage is built where its paths will be, and then moved aside."""
        other, aside = self.root.with_name(flags["from"]), self.root.with_name("aside")
        if not other.exists():
            self.root.rename(aside)
            self.root.mkdir()
            Stage(self.root, flags["from"])
            self.root.rename(other)
            aside.rename(self.root)
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        (other / Path(source).relative_to(self.root)).rename(target)
        output("chown", "-R", flags.get("chown", "0:0"), target)


@pytest.fixture(scope="module")
def image():
    if os.geteuid() or not succeeds("/usr/bin/env", "/usr/bin/python3", "-m", "ensurepip", "-h"):
        pytest.skip("needs root, to act as the image's user, and Debian's python3-venv")
    with tempfile.TemporaryDirectory(prefix="bnserve-image-") as folder:
        Path(folder).chmod(0o755)
        (root := Path(folder, "root")).mkdir()
        yield Stage(root)


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_the_image_serves_as_its_user_and_writes_only_its_store(image, daemon):
    user = int(image.settings["USER"].partition(":")[0])
    command = [*json.loads(image.settings["ENTRYPOINT"]), *json.loads(image.settings["CMD"])]
    probe = json.loads(image.settings["HEALTHCHECK"].partition("CMD")[2])
    address = f"127.0.0.1:{free_port()}"
    env = image.env | {"BNSERVE_LISTEN": address, "BNSERVE_METRICS": f"127.0.0.1:{free_port()}"}
    options, before = {"env": env, "cwd": image.root}, files(image.root)

    assert user != 0
    for version in (1, 2):
        assert not succeeds(*as_user(user), *probe, **options)
        with daemon(*as_user(user), *command, **options) as server:
            wait_until(lambda: server.poll() or succeeds(*as_user(user), *probe, **options), 120)
            assert server.poll() is None
            with bnserve.connect(address) as client:
                result = client.session("net", channels=1).forward([[9], [11]], training=True)
            np.testing.assert_allclose(result.y, [[-1], [1]], rtol=1e-5)
            assert result.version == version
            server.send_signal(signal.SIGTERM)
            assert server.wait(30) == 0

    [written] = {path.parent for path, _ in files(image.root).items() - before.items()}
    assert written == Path(image.env["BNSERVE_STORE"]).parent
    assert str(written) in json.loads(image.settings["VOLUME"])


def test_the_image_can_use_postgresql_and_is_not_insecure_by_default(image):
    assert succeeds("python3", "-c", "import bnserve_server.store.postgres", env=image.env)
    assert "BNSERVE_INSECURE" not in image.env


def test_compose_publishes_on_loopback_alone_and_its_services_find_each_other(program):
    command = program("docker-compose"), f"--file={DEPLOY}/compose.yaml", "config", "--format=json"
    services = json.loads(output(*command))["services"]
    ports = [(name, port) for name, service in services.items() for port in service["ports"]]
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    [job] = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    sources = DEPLOY / "grafana/provisioning/datasources/prometheus.yml"
    [source] = yaml.safe_load(sources.read_text())["datasources"]

    assert {port["host_ip"] for _, port in ports} == {"127.0.0.1"}
    assert {*job["static_configs"][0]["targets"], urlsplit(source["url"]).netloc} <= {
        f"{name}:{port['target']}" for name, port in ports
    }
    assert all(Path(mount["source"]).is_dir() for mount in mounts if mount["type"] == "bind")
    assert int(services["bnserve"]["stop_grace_period"].removesuffix("s")) > Config().drain_seconds
