"""Looking at how a client is connected."""

from bnserve.transport.channels import DirectChannel

X = [[9.0], [11.0]]


def link_of(client):
    return client.connection._link


def channel_of(client):
    """Make a call, and return "shared memory", "direct" or "grpc"."""
    assert client.moments(X).mean == [10]
    link = link_of(client)
    if link.arena:
        return "shared memory"
    return "direct" if isinstance(link.channel, DirectChannel) else "grpc"
