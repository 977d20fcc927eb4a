"""--device, with a GPU, with Numba's simulator, and with neither."""

import os

import numpy as np
import pytest

import bnserve
from testing import reference
from testing.servers import DEVICE, cli

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU: make test-gpu")


def test_a_training_step_runs_on_the_simulated_gpu(start_server):
    server = start_server(device="cuda", env={"NUMBA_ENABLE_CUDASIM": "1"})
    x, dy = np.random.default_rng(0).normal(size=(2, 4, 3, 5)).astype(np.float32)
    with server.connect(timeout=120) as client:
        bn = client.session("m", channels=3)
        result = bn.forward(x, training=True)
        dx, y, state = bn.backward(result, dy).dx, bn.forward(x).y, bn.state()

    assert server.metric("bnserve_build_info", device="cuda") == 1
    trained, inferred = (
        reference.forward(x),
        reference.forward(x, mean=state.mean, variance=state.variance),
    )
    reference.assert_within(result.y, trained.y, trained.tolerance)
    reference.assert_within(y, inferred.y, inferred.tolerance)
    expected = reference.backward(x, dy, result.mean, result.variance)
    reference.assert_within(dx, expected.dx, expected.tolerance)


def test_cuda_without_a_gpu_exits_with_a_clear_message(tmp_path):
    flags = "--device=cuda", "--listen=127.0.0.1:0", "--metrics=off", f"--store={tmp_path / 's'}"
    done = cli("serve", *flags, env=os.environ | NO_GPU)

    assert done.returncode == 1
    assert "GPU" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_auto_without_a_gpu_says_why_it_chose_the_cpu(start_server):
    [choice] = start_server(device="auto", env=NO_GPU).events("device chosen")
    assert (choice["device"], "GPU" in choice["why"]) == ("cpu", True)


@pytest.mark.gpu
@needs_gpu
def test_a_full_gpu_refuses_the_call_and_loses_nothing(start_server):
    server = start_server(device="cuda", device_budget="64MiB")
    x = np.random.default_rng(0).normal(size=(64, 4, 8192)).astype(np.float32)
    with server.connect() as client:
        bn = client.session("m", channels=4)
        results = [bn.forward(x, training=True) for _ in range(12)]
        with pytest.raises(bnserve.ResourceExhausted):
            bn.forward(np.tile(x, (12, 1, 1)), training=True)

        assert bn.state().batches == 12
        first, last = (bn.backward(result, x * x).dx for result in (results[0], results[-1]))
        np.testing.assert_array_equal(first, last)
    assert server.metric("bnserve_resends_total") > 0
