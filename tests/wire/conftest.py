import contextlib

import pytest

import bnserve_server
from testing.servers import ServerProcess, free_port


@pytest.fixture(scope="package")
def named(tmp_path_factory):
    """A server with a named direct port, and tickets that last for half a second."""
    options = {"direct": f"127.0.0.1:{free_port()}", "stall_seconds": 0.5}
    with ServerProcess(tmp_path_factory.mktemp("named"), **options) as server:
        yield server
        assert [event for event in server.events() if event["level"] == "error"] == []


@pytest.fixture
def embed(tmp_path_factory):
    """Starts a server in this process, which is quick and can be patched."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            bnserve_server.serve(
                tmp_path_factory.mktemp("embedded") / "store", device="cpu", **options
            )
        )
