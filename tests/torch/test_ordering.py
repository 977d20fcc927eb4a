"""Who sees a net's latest batches, and whose writes the net hears of before its next."""

import asyncio
import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import bnserve
from bnserve.torch import pull, push, revert

NINE_ELEVEN = torch.tensor([[9.0], [11.0]])


@pytest.fixture
def trained(local):
    """A layer with one batch that it has not sent, and that no timer will send."""
    layer = local(nn.BatchNorm1d(1, momentum=1.0), flush_every=math.inf)
    layer(NINE_ELEVEN)
    return layer


def mean_in_copy(client, model):
    with client.session(model).local() as near:
        return near.state().mean


@pytest.mark.parametrize(
    "mean",
    [
        lambda client, model: client.session(model).forward(NINE_ELEVEN).mean,
        lambda client, model: next(client.session(model).stream([NINE_ELEVEN])).mean,
        mean_in_copy,
        lambda client, model: (
            bnserve.torch.convert(nn.BatchNorm1d(1), client, model, state="server").running_mean
        ),
    ],
    ids=["forward", "stream", "local", "convert"],
)
def test_any_client_of_the_process_sees_the_last_batch(trained, server, model, mean):
    with server.connect() as second:
        assert mean(second, model) == 10


def test_an_open_copy_and_another_net_get_the_last_batch_when_they_ask(trained, client, model):
    reader = bnserve.torch.convert(nn.BatchNorm1d(1), client, model, local=True, state="server")
    with client.session(model).local(flush_every=math.inf) as near:
        trained(NINE_ELEVEN + 1)
        near.flush()
        assert near.state().mean == 11

        trained(NINE_ELEVEN + 2)
        near.freeze()
        assert near.state().mean == 12
        near.unfreeze()
    trained(NINE_ELEVEN + 3)
    pull(reader)
    assert reader.running_mean == 13


def test_the_async_client_and_a_net_see_each_others_writes(trained, server, model):
    async def main():
        async with bnserve.aio.connect(server.address) as client:
            bn = await client.session(model)
            assert (await bn.state()).mean == 10
            trained(NINE_ELEVEN + 1)
            assert (await bn.forward(NINE_ELEVEN)).mean == 11
            trained(NINE_ELEVEN + 2)
            assert [result.mean async for result in bn.stream([NINE_ELEVEN])] == [12]
            await bn.reset()
            trained(NINE_ELEVEN + 3)
            state = (await client.model(model).states())["default"]
            assert (state.mean, state.batches) == (13, 1)

    asyncio.run(main())


@pytest.mark.parametrize("end", [nn.Module.eval, nn.Module.state_dict, push, revert])
def test_another_process_sees_the_last_batch_after(trained, other_client, model, end):
    assert other_client.session(model).state().batches == 0
    end(trained)
    assert other_client.session(model).state().batches == 1


def test_deleting_a_model_after_a_step_leaves_nothing_to_lose_at_close(server, model):
    with server.connect() as client:
        net = bnserve.torch.convert(nn.BatchNorm1d(1), client, model, local=True)
        net(NINE_ELEVEN)
        assert client.model(model).delete() == 1


def test_a_net_that_the_server_refuses_fails_no_other_call(trained, client, other_client, model):
    other_client.model(model).delete()
    assert model not in [summary.model for summary in client.sessions()]
    with pytest.raises(bnserve.NotFound, match=model):
        trained(NINE_ELEVEN)


@pytest.mark.parametrize("write", ["reset", "unfreeze"])
def test_with_no_interval_the_pass_after_a_replacement_from_elsewhere_counts(
    convert, other_client, model, write
):
    plain = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    net, theirs = convert(copy.deepcopy(plain), flush_every=0), other_client.session(model, "1")
    if write == "unfreeze":
        theirs.freeze()
    net(NINE_ELEVEN), plain[0](NINE_ELEVEN)

    getattr(theirs, write)()
    net(NINE_ELEVEN), plain(NINE_ELEVEN)

    assert theirs.state().batches == 1
    assert_close(dict(net.named_buffers()), dict(plain.named_buffers()))
