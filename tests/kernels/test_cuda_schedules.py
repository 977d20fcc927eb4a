"""Every kernel, and every way of sharing out its work, against the reference.

These run on a GPU, or from test_cuda.py on the simulator. Each has shapes of its own that reach
every case.
"""

import itertools

import numpy as np
import pytest

import bnserve_kernels as kernels
from bnserve_kernels.cuda.arguments import REDUCE, WRITE
from bnserve_kernels.cuda.tiling import configure
from bnserve_kernels.layout import layout_of
from testing import reference
from tests.kernels import verify
from tests.kernels.gpus import SIMULATED, opened  # noqa: F401
from tests.kernels.verify import normal, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.simulator, pytest.mark.usefixtures("opened")]

SCHEDULES = {
    "one block for a strip": ((5, 3, 1), (5, 8, 1)),
    "every block merges": ((130, 2, 1), (40, 3, 1000)),
    "blocks share the merging": ((17, 16, 1), (5000, 64, 1)),
    "blocks prefetch": ((9, 7, 4), (70, 100, 1024)),
    "mergers": ((301, 3, 1), (1_500_001, 3, 1)),
    "no mergers": ((9, 56, 1), (40, 60000, 1)),
}
"""A float32 shape for the simulator, and one for an H100."""
KERNELS = {
    "planes": ((3, 2, 16), (5, 3, 1024)),
    "ragged planes": ((3, 2, 37), (5, 3, 1027)),
    "strips": ((9, 8, 1), (90, 64, 1)),
    "ragged strips": ((11, 3, 1), (91, 3, 7)),
    "strips of planes": ((7, 4, 3), (90, 40, 49)),
}


def schedule_of(device, x):
    layout = layout_of(x.shape, x.strides, x.dtype, 1)
    config = configure(device.runtime.machine, layout, REDUCE | WRITE)
    if not config.schedule.together:
        return "mergers" if config.schedule.mergers else "no mergers"
    if config.schedule.lookahead:
        return "blocks prefetch"
    if config.group == 1:
        return "one block for a strip"
    return "every block merges" if config.schedule.local else "blocks share the merging"


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule_matches_the_reference_and_its_own_moments(name, opened):  # noqa: F811
    x = normal(SCHEDULES[name][not SIMULATED], offset=100)
    if SIMULATED or opened.runtime.machine.multiprocessors == 132:
        assert schedule_of(opened, x) == name
    result, own = verify.forward(x, "cuda"), kernels.moments(x, device="cuda")
    assert same_bits(own.mean, result.mean) and same_bits(own.variance, result.variance)
    verify.backward(x, normal(x.shape, seed=1), own.mean, own.variance, "cuda")


@pytest.mark.skipif(not SIMULATED, reason="tests/torch/test_cuda.py does this on a real GPU")
@pytest.mark.parametrize(("name", "blocks"), list(zip(SCHEDULES, (1, 1, 2, 4, 1, 2), strict=True)))
def test_a_part_of_the_gpu_gives_the_bits_of_the_whole(name, blocks, monkeypatch):
    from bnserve_kernels.cuda import launch, target

    x = normal(SCHEDULES[name][0], offset=100)
    whole = kernels.forward(x, device="cuda")
    launch.launch_for.cache_clear()
    monkeypatch.setattr(target.api, "most_together", blocks)
    part = kernels.forward(x, device="cuda")
    launch.launch_for.cache_clear()
    assert same_bits(part.y, whole.y) and same_bits(part.variance, whole.variance)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_matches_the_reference(name, dtype):
    verify.step(normal(KERNELS[name][not SIMULATED], dtype, offset=3), "cuda")


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(KERNELS, itertools.cycle(reference.DTYPES))), ids=str
)
def test_each_kernel_takes_a_mask_and_epsilon_outside(name, dtype):
    shape = KERNELS[name][not SIMULATED]
    mask = normal(shape, seed=5) > -0.3
    x = np.where(mask, normal(shape, offset=30), np.nan).astype(dtype)
    verify.step(x, "cuda", mask=mask, epsilon=0.25, epsilon_outside=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constant_data_behind_a_mask_and_an_outlier_in_front_lose_no_digits(dtype):
    x, mask = np.full((120, 2), 1e7 + 0.1, dtype), np.arange(120)[:, None] > 70
    result = kernels.forward(x, mask=mask, bias=[2, 3], device="cuda")
    assert (result.variance == 0).all() and (result.y == mask * [2, 3]).all()
    x = normal((120, 2), dtype, spread=1e-3)
    x[0] = 1e4
    verify.forward(x, "cuda")
