import pytest

from testing.clients import TRANSPORTS
from testing.servers import DEVICE
from tests.service.local_client import LocalClient

# A copy computes on the CPU, wherever the server does.
CLIENTS = TRANSPORTS | ({"local": LocalClient} if DEVICE == "cpu" else {})


@pytest.fixture(scope="session", params=CLIENTS)
def any_client(request, server):
    """A client on each transport in turn, and then one whose sessions are `local()` copies."""
    with CLIENTS[request.param](server.address) as connected:
        yield connected
