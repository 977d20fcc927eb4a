"""The CPU's thread pool: the same bits on any number, many callers, fork and exit."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bnserve_kernels as kernels
from tests.kernels.verify import normal

SHAPES = [(100003, 3), (16, 64, 14, 14), (2, 3, 300, 300), (40, 4099), (2000, 1100)]


@pytest.fixture(autouse=True)
def usual_threads():
    before = kernels.get_threads()
    yield
    kernels.set_threads(before)


def bits_of_a_step(x):
    result = kernels.forward(x)
    gradients = kernels.backward(x, result.y, result.mean, result.variance)
    arrays = result.y, result.mean, result.variance, gradients.dx, gradients.dscale, gradients.dbias
    return [array.tobytes() for array in arrays]


def python(script, **environment):
    script = "import numpy as np, bnserve_kernels as kernels\n" + textwrap.dedent(script)
    command, environment = [sys.executable, "-c", script], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_number_of_threads_gives_the_same_bits(shape, dtype):
    x, found = normal(shape, dtype, offset=3), []
    for threads in (1, 2, 4, 7):
        kernels.set_threads(threads)
        found.append(bits_of_a_step(x))
    assert all(bits == found[0] for bits in found)


def test_many_callers_at_once_each_get_their_own_answer():
    tensors = [normal(shape, seed=seed) for seed, shape in enumerate(SHAPES[:4] * 2)]
    kernels.set_threads(1)
    alone = [bits_of_a_step(x) for x in tensors]
    kernels.set_threads(4)
    with ThreadPoolExecutor(len(tensors)) as callers:
        agree = callers.map(
            lambda x, bits: all(bits_of_a_step(x) == bits for _ in range(60)), tensors, alone
        )
        assert all(agree)


def test_a_forked_child_has_workers_of_its_own_and_a_busy_parent_exits_cleanly():
    done = python(
        """
        import os, threading
        x = np.arange(2.0**20).reshape(-1, 4)
        kernels.moments(x)
        def keep_busy():
            while True:
                kernels.forward(x)
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            if os.fork() == 0:
                print(kernels.moments(x).mean[1], threading.active_count(), flush=True)
                os._exit(0)
            os.wait()
        """,
        BNSERVE_THREADS="3",
    )
    assert done.stdout.splitlines() == [f"{2.0**19 - 1} 3"] * 5, done.stderr
    assert done.returncode == 0


def test_numba_is_imported_on_first_use_and_one_cpu_means_one_thread():
    done = python(
        """
        import os, sys
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(kernels.get_threads(), "numba" in sys.modules)
        """,
        BNSERVE_THREADS="",
    )
    assert done.stdout.split() == ["1", "False"], done.stderr


def test_a_bad_thread_count_in_the_environment_is_named():
    done = python("kernels.get_threads()", BNSERVE_THREADS="many")
    assert "BNSERVE_THREADS: expected a whole number from 1 to 256, got 'many'" in done.stderr


@pytest.mark.parametrize("threads", [0, -1, 257, 1.5, "2"])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(kernels.InvalidArgument, match="threads: expected a whole number"):
        kernels.set_threads(threads)
