import contextlib

import pytest

import bnserve
import bnserve_server
from testing.postgres import Cluster, find_programs
from testing.servers import wait_until


def eventually(call):
    """Repeat `call` while the store is unavailable, and return its result."""

    def attempt():
        with contextlib.suppress(bnserve.Unavailable):
            return call()

    return wait_until(attempt)


@pytest.fixture(scope="package")
def cluster():
    with Cluster(find_programs() or pytest.skip("needs PostgreSQL's initdb")) as running:
        yield running


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    """An empty store of each kind in turn."""
    if request.param == "sqlite":
        return str(tmp_path / "store.sqlite")
    return request.getfixturevalue("cluster").create()


@pytest.fixture(scope="package")
def served():
    """Runs a server on a store for the length of a `with` block, and gives a client of it."""

    @contextlib.contextmanager
    def run(store, **options):
        with (
            bnserve_server.serve(store, device="cpu", **options) as server,
            bnserve.connect(server.address) as client,
        ):
            yield client

    return run
