"""The CUDA back end without a GPU: on Numba's simulator, and as far as machine code."""

import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from bnserve_kernels.cuda.arguments import THREADS, Machine, packing
from bnserve_kernels.cuda.kernels.entries import entry
from bnserve_kernels.cuda.target import compile as compiler
from bnserve_kernels.cuda.tiling import variants

HERE = Path(__file__).parent
H100 = Machine(THREADS, 32, 132, 228 << 10, 80 << 30)


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **environment},
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
        timeout=280,
    )


@pytest.mark.parametrize("marker", ["gpu", "not gpu"], ids=["CUDA tests", "hard inputs"])
def test_the_real_kernels_pass_on_the_simulator(marker):
    options = "-q", "-x", "-p", "no:cacheprovider", "-m", f"simulator and {marker}"
    # This file is left out because it imports the compiler, which the simulator lacks.
    files = HERE, "--ignore", __file__
    run = python(
        "-m", "pytest", *options, *files, NUMBA_ENABLE_CUDASIM="1", BNSERVE_TEST_DEVICE="cuda"
    )
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout[-4000:]


def test_a_process_that_uses_only_the_second_gpu_leaves_the_first_alone():
    script = (
        "import numpy, bnserve_kernels as k; from bnserve_kernels.cuda import open_device, target;"
        "k.moments(open_device(1).upload(numpy.ones((2, 1))), device='cuda');"
        "print(target.api.opened)"
    )
    assert python("-c", script, NUMBA_ENABLE_CUDASIM="1").stdout == "{1}\n"


@pytest.fixture
def no_gpu_needed(monkeypatch):
    """Numba asks the GPU for its capability to type a device function, and then does not use it."""
    card = SimpleNamespace(compute_capability=(8, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: card)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
def test_every_kernel_compiles_to_wide_loads_with_no_arrays_in_memory(capability, no_gpu_needed):
    for variant in (None, *variants(H100)):
        kernel = entry(variant, THREADS)
        ptx = compiler.ptx(kernel, capability)
        assert ".target sm_{}{}".format(*capability) in ptx
        assert ("griddepcontrol.wait" in ptx) == (capability == (9, 0))
        assert not re.search(r"\.local|\.func|\b(atom|red)\.", ptx)
        assert variant is None or ("cp.async.cg" in ptx and "st.global.v4.b32" in ptx)
        widths = re.findall(r"\.param \.\w(\d+)", ptx)
        declared = "".join({"32": "i", "64": "q"}[width] for width in widths)
        assert struct.calcsize(declared) == packing(*kernel.groups).size


def test_the_cache_serves_machine_code_and_replaces_a_damaged_file(
    no_gpu_needed, monkeypatch, tmp_path
):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    kernel = entry(variants(H100)[0], THREADS)
    cubin = compiler.Cache((8, 0)).cubin(kernel)
    assert cubin.startswith(b"\x7fELF")
    assert compiler.Cache((8, 0)).cubin(kernel._replace(function=None)) == cubin
    (file,) = tmp_path.rglob("*.cubin")
    file.write_bytes(file.read_bytes()[:-100])
    assert len(compiler.Cache((8, 0)).cubin(kernel)) == len(cubin)


def test_a_cache_that_cannot_be_written_costs_only_a_compilation(
    no_gpu_needed, monkeypatch, tmp_path
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    compiled, ptx = [], compiler.ptx
    monkeypatch.setattr(compiler, "ptx", lambda *args: compiled.append(args) or ptx(*args))
    for _ in range(2):
        assert compiler.Cache((9, 0)).cubin(entry(None, THREADS)).startswith(b"\x7fELF")
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("missing", "message"),
    [("", "no usable NVIDIA GPU"), ("numba.cuda", "a GPU needs the `cuda` extra")],
    ids=["a GPU", "numba-cuda"],
)
def test_opening_says_what_is_missing(missing, message):
    script = f"import sys; sys.modules[{missing!r}] = None; from bnserve_kernels import cuda;"
    run = python("-c", script + "cuda.open_device()", CUDA_VISIBLE_DEVICES="")
    assert f"FailedPrecondition: {message}" in run.stderr
