"""NVIDIA Triton from the nvidia-pytriton wheel, which needs an environment of its own.

That wheel has only the Python backend. Inference goes by unary calls or on an open stream.
"""

import contextlib
import importlib.util
import os
import queue
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, shared_memory

from benchmarks.remote import load

CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: [-1, -1, -1, -1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1, -1, -1, -1] }
instance_group { kind: KIND_CPU count: %d }
"""
REGION_BYTES = 128 << 20


def start(folder: Path, port: int, protocol: str = "grpc") -> subprocess.Popen[bytes]:
    home = Path(importlib.util.find_spec("pytriton").origin).parent / "tritonserver"
    stub = home / f"python_backend_stubs/3.{sys.version_info.minor}/triton_python_backend_stub"
    if not (home / "backends/python" / stub.name).exists():  # Another server may be running it.
        shutil.copy(stub, home / "backends/python")
    (folder / "bn/1").mkdir(parents=True)
    (folder / "bn/config.pbtxt").write_text(CONFIG % len(os.sched_getaffinity(0)))
    shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "bn/1/model.py")
    gain = (load.VARIANCE + load.EPSILON) ** -0.5
    environment = os.environ | {
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "PYTHONHOME": sys.base_prefix,
        "BENCH_SITE_PACKAGES": sysconfig.get_path("purelib"),
        "BENCH_AFFINE": f"{gain} {-load.MEAN * gain}",
    }
    command = [
        home / "bin/tritonserver",
        f"--model-repository={folder}",
        f"--backend-directory={home / 'backends'}",
        f"--{protocol}-address=127.0.0.1",
        f"--{protocol}-port={port}",
        f"--allow-{'http' if protocol == 'grpc' else 'grpc'}=false",
        "--allow-metrics=false",
    ]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet)


class Client:
    def __init__(
        self, stack: contextlib.ExitStack, port: int, shared: bool, streaming: bool
    ) -> None:
        self.client = stack.enter_context(triton.InferenceServerClient(f"127.0.0.1:{port}"))
        deadline = time.monotonic() + 60
        while not self._is_ready():
            assert time.monotonic() < deadline, "Triton did not start"
            time.sleep(0.2)
        self.regions = {}
        for tensor in "xy" if shared else "":
            name = f"bench-{os.getpid()}-{id(self)}-{tensor}"
            region = shared_memory.create_shared_memory_region(name, f"/{name}", REGION_BYTES)
            stack.callback(shared_memory.destroy_shared_memory_region, region)
            self.client.register_system_shared_memory(name, f"/{name}", REGION_BYTES)
            view = shared_memory.get_contents_as_numpy(region, np.float32, [REGION_BYTES // 4])
            self.regions[tensor] = name, view
        stack.callback(self.regions.clear)
        self.results = queue.SimpleQueue() if streaming else None
        if self.results:
            self.client.start_stream(lambda result, error: self.results.put(error or result))

    def step(self, x: np.ndarray) -> load.Step:
        given, asked = triton.InferInput("x", x.shape, "FP32"), triton.InferRequestedOutput("y")
        if self.regions:
            given.set_shared_memory(self.regions["x"][0], x.nbytes)
            asked.set_shared_memory(self.regions["y"][0], x.nbytes)

        def over_socket() -> np.ndarray:
            given.set_data_from_numpy(x)
            return self._infer(given, asked).as_numpy("y")

        def over_memory() -> np.ndarray:
            self.regions["x"][1][: x.size] = x.reshape(-1)
            self._infer(given, asked)
            return self.regions["y"][1][: x.size].reshape(x.shape).copy()

        return over_memory if self.regions else over_socket

    def _infer(
        self, given: triton.InferInput, asked: triton.InferRequestedOutput
    ) -> triton.InferResult:
        if self.results is None:
            return self.client.infer("bn", [given], outputs=[asked])
        self.client.async_stream_infer("bn", [given], outputs=[asked])
        if isinstance(result := self.results.get(), Exception):
            raise result
        return result

    def _is_ready(self) -> bool:
        try:
            return self.client.is_model_ready("bn")
        except InferenceServerException:
            return False


def main(transport: str, mode: str) -> None:
    with contextlib.ExitStack() as stack:
        port = load.free_port()
        server = start(Path(stack.enter_context(tempfile.TemporaryDirectory())), port)
        stack.callback(server.wait)
        stack.callback(server.terminate)
        clients = [Client(stack, port, transport == "host", mode == "stream") for _ in range(8)]
        load.take_orders(lambda number, x, _: clients[number].step(x))


if __name__ == "__main__":
    main(*sys.argv[1:])
