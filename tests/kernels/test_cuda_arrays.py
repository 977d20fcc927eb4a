"""The CUDA back end's own behaviour. These run on a GPU, or from test_cuda.py on the simulator."""

import concurrent.futures
import copy
import gc

import numpy as np
import pytest

import bnserve_kernels as kernels
from bnserve_kernels import InvalidArgument, cuda
from bnserve_kernels.cuda import check
from bnserve_kernels.errors import FailedPrecondition, ResourceExhausted
from testing import reference
from tests.kernels import verify
from tests.kernels.gpus import SIMULATED, Foreign, on_gpu, opened  # noqa: F401
from tests.kernels.verify import channels_last, normal, same_bits

pytestmark = [pytest.mark.gpu, pytest.mark.simulator, pytest.mark.usefixtures("opened")]
X, DY = normal((6, 4, 8), offset=2), normal((6, 4, 8), seed=1)
SCALE, BIAS = normal(4, seed=2), normal(4, seed=3)


def assert_forward(y, x, **options):
    expected = reference.forward(x, **options)
    reference.assert_within(np.asarray(y), expected.y, expected.tolerance)


def test_upload_keeps_values_and_memory_order():
    x = channels_last(normal((2, 3, 4, 5), np.float16))
    array = cuda.upload(x)
    assert (array.shape, array.strides, array.dtype) == (x.shape, x.strides, x.dtype)
    assert array.nbytes == x.nbytes and same_bits(np.asarray(array), x)


@pytest.mark.parametrize("size", [0, 2**16, 2**16 + 1, 2**21, 5 * 2**20 + 3])
def test_a_round_trip_of_any_size_returns_the_same_bytes(size):
    data = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    assert same_bits(np.asarray(cuda.upload(data)), data)


def test_arrays_on_the_gpu_stay_there_also_when_the_call_is_repeated():
    for seed in range(2):
        x = normal(X.shape, seed=seed)
        on_device, dy, scale, bias = map(cuda.upload, (x, DY, SCALE, BIAS))
        result = kernels.forward(on_device, scale=scale, bias=bias, device="cuda")
        given = {"mean": result.mean, "variance": result.variance, "scale": scale}
        again = kernels.forward(on_device, bias=bias, epsilon=0.5, device="cuda", **given)
        grads = kernels.backward(on_device, dy, device="cuda", **given)
        own = kernels.moments(on_device, device="cuda")
        assert all(map(on_gpu, (result.y, result.inv_std, again.mean, grads.dx, own.variance)))
        assert_forward(result.y, x, scale=SCALE, bias=BIAS)
        assert_forward(again.y, x, scale=SCALE, bias=BIAS, epsilon=0.5)
        verify.moments(kernels.Moments(own.count, *map(np.asarray, (own.mean, again.variance))), x)
        expected = reference.backward(x, DY, result.mean, result.variance, scale=SCALE)
        reference.assert_within(grads.dx, expected.dx, expected.tolerance)
        np.testing.assert_allclose(grads.dscale, expected.dscale.astype(float), atol=1e-12)


def test_a_repeated_call_is_not_checked_again_but_a_different_one_is(monkeypatch):
    x, scale = cuda.upload(X), cuda.upload(SCALE)
    kernels.forward(x, scale=scale, device="cuda")
    with pytest.raises(InvalidArgument, match="scale: expected shape"):
        kernels.forward(x, scale=cuda.upload(SCALE[:3]), device="cuda")
    with pytest.raises(InvalidArgument, match="epsilon"):
        kernels.forward(x, scale=scale, epsilon=-1, device="cuda")
    monkeypatch.delattr(cuda.open_device().__class__, "arrange")
    assert_forward(kernels.forward(x, scale=scale, device="cuda").y, X, scale=SCALE)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1:],
        lambda x: x.ravel()[1:25].reshape(2, 4, 3),
        lambda x: x[::-2, ::-1, 1:4],
        lambda x: np.broadcast_to(x[:1], (2, 4, 8)),
        lambda x: x.reshape(2, 3, 2, 2, 2, 2, 2).transpose(2, 4, 6, 0, 1, 3, 5)[..., ::-1, :, ::-1],
    ],
    ids=["offset", "misaligned", "stepped", "broadcast", "rank 7"],
)
def test_a_foreign_array_may_have_any_strides(view):
    assert_forward(kernels.forward(Foreign(X, view), device="cuda").y, view(X))


def test_kept_axes_that_are_apart_give_y_in_the_memory_order_of_x():
    y = kernels.forward(cuda.upload(X[:2, :3]), axes=(0, 2), device="cuda").y
    assert np.asarray(y).flags.c_contiguous
    assert_forward(y, X[:2, :3], axes=(0, 2))


@pytest.mark.parametrize("code", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integers_on_the_gpu_give_float32(code):
    x = np.array([[0, -1], [1, 7], [-100, 0], [5, 3]]).astype(code)
    y = kernels.forward(cuda.upload(x), device="cuda").y
    assert y.dtype == np.float32
    assert_forward(y, x)


@pytest.mark.parametrize("dtype", [*reference.DTYPES, np.dtype(np.int16)], ids=str)
def test_vectors_on_the_gpu_may_have_any_dtype_and_strides(dtype):
    values = np.array([3, -1, 2, 5, 7, 1, 4, 6], dtype)
    scale, bias = Foreign(values, lambda v: v[1:5]), Foreign(values, lambda v: v[::-2])
    y = kernels.forward(cuda.upload(X), scale=scale, bias=bias, device="cuda").y
    assert_forward(y, X, scale=values[1:5].astype(float), bias=values[::-2].astype(float))


def test_a_mask_on_the_gpu_leaves_counts_there_that_can_be_summed_and_passed_back():
    x, dy, mask = cuda.upload(X), cuda.upload(DY), normal((4, 8)) > 0
    options = {"mask": cuda.upload(mask), "device": "cuda"}
    own = kernels.moments(x, **options)
    assert on_gpu(own.count) and (own + own).count.tolist() == (12 * mask.sum(1)).tolist()
    sums = kernels.gradient_sums(x, dy, own.mean, own.variance, **options)
    dx = kernels.backward(x, dy, own.mean, own.variance, sums=sums, **options).dx
    expected = reference.backward(X, DY, own.mean, own.variance, mask=mask)
    reference.assert_within(dx, expected.dx, expected.tolerance)


@pytest.mark.parametrize(
    "view",
    [lambda room: room[:6], lambda room: room[1:7], lambda room: room[:5:-1]],
    ids=["x itself", "overlapping x", "reversed"],
)
def test_out_may_be_on_the_gpu(view):
    room = np.concatenate([X, X])
    x = Foreign(room, lambda room: room[:6])
    out = x.sibling(view)
    assert kernels.forward(x, out=out, device="cuda").y is out
    assert_forward(view(np.asarray(x.memory)), X)


def test_a_kept_x_with_dy_and_out_on_the_host_gives_numpy():
    own, out = kernels.moments(X), np.empty_like(X)
    grads = kernels.backward(cuda.upload(X), DY, own.mean, own.variance, out=out, device="cuda")
    expected = reference.backward(X, DY, own.mean, own.variance)
    assert grads.dx is out and type(grads.dscale) is np.ndarray
    reference.assert_within(out, expected.dx, expected.tolerance)
    assert type(kernels.forward(cuda.upload(X), out=out, device="cuda").mean) is np.ndarray
    assert_forward(out, X)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("x", {"typestr": "<c8"}, "x: expected dtype"),
        ("x", {"typestr": ">f4"}, "x: expected dtype"),
        ("x", {"mask": object()}, "x: expected a plain array"),
        ("x", {"strides": (128, 32, 2)}, "x: expected elements aligned"),
        ("x", {"data": (X.ctypes.data, False)}, "x: expected an array on a visible GPU"),
        ("out", {"shape": (6, 4, 4)}, "out: expected the shape of x"),
        ("out", {"typestr": "<i4"}, "out: expected dtype float32"),
    ],
)
def test_a_bad_array_on_the_gpu_is_refused(name, changes, message):
    arrays = {"x": Foreign(X), "out": Foreign(X)}
    arrays[name].__cuda_array_interface__.update(changes)
    with pytest.raises(InvalidArgument, match=message):
        kernels.forward(**arrays, device="cuda")


def test_a_read_only_out_is_refused():
    out = Foreign(X)
    out.__cuda_array_interface__["data"] = (out.memory.address, True)
    with pytest.raises(InvalidArgument, match="out: expected a writable array"):
        kernels.forward(X, out=out, device="cuda")


def test_a_copy_of_an_array_keeps_its_memory():
    alias = copy.copy(cuda.upload(X))
    others = [cuda.upload(DY) for _ in range(3)]
    assert same_bits(np.asarray(alias), X) and same_bits(np.asarray(others[0]), DY)


@pytest.mark.parametrize("has_context", [False, True])
def test_a_call_leaves_the_threads_current_context_as_it_was(has_context):
    from bnserve_kernels.cuda.target import api

    def call():
        if has_context:
            api.cuCtxPushCurrent(api.cuDevicePrimaryCtxRetain(api.cuDeviceGet(SIMULATED)[1])[1])
        before = int(api.cuCtxGetCurrent()[1])
        assert_forward(
            kernels.forward(Foreign(X, lambda x: x[1:, ::2]), device="cuda").y, X[1:, ::2]
        )
        return before, int(api.cuCtxGetCurrent()[1])

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        before, after = thread.submit(call).result()
    assert after == before and bool(before) == has_context


def test_a_call_runs_on_the_gpu_that_holds_x():
    try:
        second = cuda.open_device(1)
    except FailedPrecondition:
        pytest.skip("needs two GPUs")
    x, used = second.upload(X), cuda.memory_used()
    for scale in (SCALE, second.upload(SCALE)):
        result = kernels.forward(x, scale=scale, device="cuda")
        assert result.y.gpu == result.mean.gpu == 1 and cuda.memory_used() <= used
        assert_forward(result.y, X, scale=SCALE)
    grads = kernels.backward(x, DY, result.mean, result.variance, device="cuda")
    expected = reference.backward(X, DY, result.mean, result.variance)
    reference.assert_within(grads.dx, expected.dx, expected.tolerance)
    for name, value in (("scale", SCALE), ("out", X), ("mask", X > 0)):
        with pytest.raises(InvalidArgument, match=f"{name}: expected GPU 1, where x is"):
            kernels.forward(x, device="cuda", **{name: cuda.upload(value)})


def test_memory_is_counted_until_it_is_dropped():
    gc.collect()
    before = cuda.memory_used()
    array = cuda.upload(np.zeros(2**20, np.uint8))
    assert cuda.memory_used() == before + 2**20 <= cuda.memory_total()
    del array
    assert cuda.memory_used() == before


def test_a_call_over_the_budget_writes_nothing_and_later_ones_work():
    kept, out = cuda.upload(X), np.full_like(X, 7)
    gc.collect()
    cuda.set_memory_budget(cuda.memory_used() + 1024)
    try:
        with pytest.raises(ResourceExhausted, match="budget"):
            kernels.forward(kept, out=out, device="cuda")
        assert (out == 7).all()
        cuda.upload(np.zeros(100, np.uint8))
        assert cuda.upload(np.zeros(1024, np.uint8)).nbytes == 1024
    finally:
        cuda.set_memory_budget(cuda.memory_total())
    assert_forward(kernels.forward(kept, device="cuda").y, X)


def test_a_call_beyond_the_gpus_memory_is_refused_and_later_ones_work():
    huge = Foreign(X, lambda x: np.broadcast_to(x[0], (cuda.memory_total() // 100, 4, 8)))
    cuda.set_memory_budget(2**60)
    try:
        with pytest.raises(ResourceExhausted, match="out of memory"):
            kernels.moments(huge, device="cuda")
    finally:
        cuda.set_memory_budget(cuda.memory_total())
    assert_forward(kernels.forward(X, device="cuda").y, X)


def test_threads_get_the_same_bits_as_one_after_another():
    shape, calls = ((20, 3), 6) if SIMULATED else ((20000, 24), 200)
    batches = [normal(shape, seed=seed) for seed in range(6)]
    expected = [kernels.forward(x, device="cuda").y for x in batches]

    def agrees(call):
        x = cuda.upload(batches[call % 6]) if call // 3 % 2 else batches[call % 6]
        return same_bits(np.asarray(kernels.forward(x, device="cuda").y), expected[call % 6])

    with concurrent.futures.ThreadPoolExecutor(12) as threads:
        assert all(threads.map(agrees, range(calls)))


def test_the_self_check_passes_and_notices_a_wrong_result(monkeypatch):
    cuda.self_check()

    def skewed(x, *, device, **options):
        return kernels.forward(x, epsilon=1e-2 if device == "cuda" else 0, device=device, **options)

    monkeypatch.setattr(check, "forward", skewed)
    with pytest.raises(FailedPrecondition, match="the GPU's y differs from the CPU's"):
        cuda.self_check()
