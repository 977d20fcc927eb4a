"""A tensor past 2 GiB, and what it costs the server."""

import numpy as np
import pytest

from bnserve_kernels import machine

SHAPE = (768, 4, 1 << 18)


@pytest.mark.skipif(machine.memory_limit() < 20 << 30, reason="needs 20 GiB of memory")
@pytest.mark.parametrize("shared_memory", [False, True])
def test_3_gib_goes_through_in_little_over_twice_that(start_server, shared_memory):
    rows = np.arange(SHAPE[0], dtype=np.float32)
    x = np.broadcast_to(rows[:, None, None], SHAPE)
    server = start_server(device="cpu")
    idle = server.memory()
    with server.connect(shared_memory=shared_memory, timeout=200) as client:
        bn = client.session("large", channels=4)
        result = bn.forward(x, training=True)
        extremes = result.y.min((1, 2)), result.y.max((1, 2))
        gradients = bn.backward(result, x, out=result.y)

    for extreme in extremes:
        np.testing.assert_allclose(extreme, (rows - rows.mean()) / rows.std(), atol=1e-6)
    assert abs(gradients.dx[::100]).max() < 1e-5  # A dy that is linear in x moves nothing.
    np.testing.assert_array_equal(gradients.dbias, rows.sum(dtype=float) * SHAPE[2])
    assert server.memory("VmHWM") - idle < 2.2 * x.nbytes
    shared = server.metric("bnserve_transferred_bytes_total", transport="shared_memory")
    assert (shared >= 4 * x.nbytes) == shared_memory
