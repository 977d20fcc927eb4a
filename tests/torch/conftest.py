import copy
import functools

import pytest
import torch

import bnserve


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """torch's idle threads spin, and would starve the server on a small machine."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


MODES = {"remote": {}, "local": {"local": True}, "buffered": {"local": True, "flush_every": 1.0}}


@pytest.fixture(params=MODES)
def convert(request, client, model):
    options = MODES[request.param]
    return functools.partial(bnserve.torch.convert, client=client, model=model, **options)


@pytest.fixture
def twins(convert):
    """A net as it is, with random parameters, and a converted copy."""

    def make(plain):
        for parameter in plain.parameters():
            torch.nn.init.normal_(parameter)
        return plain, convert(copy.deepcopy(plain))

    return make


@pytest.fixture
def local(client, model):
    return functools.partial(bnserve.torch.convert, client=client, model=model, **MODES["buffered"])


@pytest.fixture(scope="session")
def other_client(server):
    """A second client that stands for another process: it meets the nets only on the server."""
    with bnserve.connect(server.address.replace("127.0.0.1", "localhost")) as connected:
        yield connected


@pytest.fixture
def stored(client, model):
    """Reads the sessions, after the batches that `client`'s nets have yet to send."""
    return lambda: client.model(model).states()
