"""tritonclient's HTTP client, against bnserve or Triton. It runs in Triton's environment."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tritonclient.http as http

from benchmarks.remote import load, triton


def main(form: str, address: str = "") -> None:
    """Load the bnserve at `address`, or without one a Triton of its own."""
    with contextlib.ExitStack() as stack:
        model = "bench/{}" if address else "bn"
        if not address:
            folder, port = stack.enter_context(tempfile.TemporaryDirectory()), load.free_port()
            server = triton.start(Path(folder), port, "http")
            stack.callback(server.wait)
            stack.callback(server.terminate)
            _wait_for(address := f"127.0.0.1:{port}")

        def make_step(_: int, x: np.ndarray, __: None) -> load.Step:
            given = http.InferInput("x", list(x.shape), "FP32")
            asked = http.InferRequestedOutput("y", binary_data=form == "binary")
            clients = []

            def step() -> np.ndarray:
                if not clients:  # A gevent client belongs to the thread that made it.
                    clients.append(http.InferenceServerClient(address))
                given.set_data_from_numpy(x, binary_data=form == "binary")
                return (
                    clients[0]
                    .infer(model.format(x.shape[1]), [given], outputs=[asked])
                    .as_numpy("y")
                )

            return step

        load.take_orders(make_step)


def _wait_for(address: str) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), http.InferenceServerClient(address) as client:
            if client.is_model_ready("bn"):
                return
        time.sleep(0.2)
    sys.exit("Triton did not start")


if __name__ == "__main__":
    main(*sys.argv[1:])
