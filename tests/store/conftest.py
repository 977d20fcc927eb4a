import contextlib

import pytest

import bnserve
import bnserve_server
from testing.postgres import Cluster, find_programs
from testing.servers import ServerProcess, wait_until

TOKENS = {
    "root": "",
    "a": "name=team-a models=team-a/*,target,other",
    "b": "name=team-b models=team-b/*" + "".join(f",unused-{n}/*" for n in range(255)),
    "small": "name=small models=small/* max-bytes=3KiB",
}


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


@pytest.fixture(scope="package", params=["sqlite", "postgresql"])
def shared_server(request, tmp_path_factory):
    """A server on each kind of store in turn, whose tokens are the keys of `TOKENS`."""
    folder = tmp_path_factory.mktemp("teams")
    is_file = request.param == "sqlite"
    store = folder / "store.sqlite" if is_file else request.getfixturevalue("cluster").create()
    (folder / "tokens").write_text("".join(f"{token} {rest}\n" for token, rest in TOKENS.items()))
    (folder / "readers").write_text("reader models=target\n")
    files = {"token_file": folder / "tokens", "read_token_file": folder / "readers"}
    with ServerProcess(folder, store=store, **files) as server:
        yield server
        assert [event for event in server.events() if event["level"] == "error"] == []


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
