import os
import shutil
import uuid

import pytest

from testing.clients import TRANSPORTS
from testing.servers import ServerProcess


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs everything, so a skip there is a test that has silently stopped running."""
    report = yield
    if os.environ.get("CI") and report.skipped and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server process for all the tests that need no particular one."""
    with ServerProcess(tmp_path_factory.mktemp("server")) as process:
        yield process
        assert process.stop() == 0
        assert [event for event in process.events() if event["level"] == "error"] == []


@pytest.fixture
def start_server(tmp_path):
    """Starts a server of the test's own, with the given flags."""
    started = []

    def start(**options):
        started.append(ServerProcess(tmp_path / f"server{len(started)}", **options))
        return started[-1].start()

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def client(server):
    with server.connect() as connected:
        yield connected


@pytest.fixture(scope="session", params=TRANSPORTS)
def any_client(request, server):
    """A client on each transport in turn."""
    with TRANSPORTS[request.param](server.address) as connected:
        yield connected


@pytest.fixture
def model():
    """A model name that no other test uses."""
    return f"model-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def program():
    """Finds a system program, or skips the test."""
    return lambda name: shutil.which(name) or pytest.skip(f"needs the program {name}")


@pytest.fixture(scope="session")
def resnet18_file():
    """The published weights of timm/resnet18.a1_in1k."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except Exception as error:
        pytest.skip(f"needs a download from huggingface.co: {error}")
