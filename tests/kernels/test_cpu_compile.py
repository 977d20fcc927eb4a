"""Compiling for other CPUs, and keeping or doing without the cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import bnserve_kernels
from bnserve_kernels import cache
from bnserve_kernels.cpu.jit.compile import cache_folder
from bnserve_kernels.device import load

HERE = Path(__file__).parent
REPORT = """
import numba.core.event, bnserve_kernels as kernels
from bnserve_kernels.device import load
with numba.core.event.install_recorder("numba:compile") as starting:
    load("cpu").warm()
with numba.core.event.install_recorder("numba:compile") as serving:
    result = kernels.forward([[1], [3]], epsilon=0, mask=[True])
    kernels.backward(result.y, result.y, result.mean, result.variance, training=False)
print(bool(starting.buffer), bool(serving.buffer), result.y[1, 0])
"""
IMPORT_POOLING = """
import sys, numba.core.event
print(flush=True)
sys.stdin.read()
with numba.core.event.install_recorder("numba:compile") as recorder:
    import bnserve_kernels.cpu.pooling
assert "bnserve_kernels.cpu.launch" not in sys.modules
functions = [event.data["dispatcher"].py_func for _, event in recorder.buffer if event.is_start]
print(*(f"{function.__module__}.{function.__name__}" for function in functions))
"""


def start(*arguments, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def report(process):
    """[compiled while warming, compiled afterwards, an answer]."""
    return process.communicate(timeout=200)[0].split()


def test_the_kernels_are_right_without_avx_or_half_precision_instructions():
    tests = start(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "generic_cpu", HERE,
        NUMBA_CPU_NAME="generic", BNSERVE_TEST_DEVICE="cpu",
    )  # fmt: skip
    output = tests.communicate(timeout=250)[0]
    assert tests.returncode == 0, output


def test_the_cache_follows_the_formulas_and_is_not_needed(tmp_path):
    load("cpu").warm()
    assert report(start("-c", REPORT)) == ["False", "False", "1.0"]

    # An edited copy must not find the code that is cached for the original.
    copy = shutil.copytree(Path(bnserve_kernels.__file__).parent, tmp_path / "bnserve_kernels")
    formulas = copy / "formulas.py"
    formulas.write_text(
        formulas.read_text().replace("1.0 / math.sqrt(variance +", "2.0 / math.sqrt(variance +")
    )
    shutil.copytree(cache_folder(), tmp_path / "cache" / "bnserve" / cache_folder().name)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    edited = start("-c", REPORT, PYTHONPATH=path, NUMBA_CACHE_DIR=tmp_path / "cache")
    # No folder can be made under a file, not even by root.
    homeless = start("-c", REPORT, NUMBA_CACHE_DIR=formulas / "cache")
    assert report(edited) == ["True", "False", "2.0"]
    assert report(homeless) == ["True", "False", "1.0"]


def test_a_cache_file_with_a_block_of_zeros_is_compiled_again(tmp_path):
    load("cpu").warm()
    folder = shutil.copytree(cache_folder(), tmp_path / "bnserve" / cache_folder().name)
    file = min(folder.glob("*.cpu.reduce.*.nbc"), key=lambda file: file.stat().st_size)
    whole = file.read_bytes()
    for start_at in reversed(range(0, len(whole), 4096)):
        file.write_bytes(whole[:start_at] + bytes(4096) + whole[start_at + 4096 :])
        assert cache.read(file) is None

    assert report(start("-c", REPORT, NUMBA_CACHE_DIR=tmp_path)) == ["True", "False", "1.0"]
    assert cache.read(file) is not None


def test_processes_that_start_together_compile_each_function_once(tmp_path):
    processes = [start("-c", IMPORT_POOLING, NUMBA_CACHE_DIR=tmp_path) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    compiled = [name for process in processes for name in process.stdout.read().split()]
    assert [process.wait() for process in processes] == [0, 0, 0]
    cached = [file.stem.rpartition(".")[0] for file in tmp_path.rglob("*.nbc")]
    assert cached and all(name.startswith("bnserve_kernels.cpu.pooling.") for name in cached)
    assert [compiled.count(name) for name in cached] == [1] * len(cached)
