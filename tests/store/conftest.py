import contextlib

import pytest

import bnserve
import bnserve_server
from tests.store.cluster import Cluster, find_programs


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
