"""bnserve, with default settings and a durable store."""

import contextlib
import sys
import tempfile

import numpy as np

from benchmarks.remote import load
from testing.servers import ServerProcess

OPTIONS = {"stream": {"direct": False}, "direct": {"shared_memory": False}, "shared_memory": {}}


def main(transport: str) -> None:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="build"))
        server = stack.enter_context(ServerProcess(folder))
        clients = [stack.enter_context(server.connect(**OPTIONS[transport])) for _ in range(8)]

        def make_step(number: int, x: np.ndarray, dy: np.ndarray | None) -> load.Step:
            channels = x.shape[1]
            bn = clients[number].session("bench", str(channels), channels=channels)
            bn.set(mean=np.full(channels, load.MEAN), variance=np.full(channels, load.VARIANCE))
            if dy is None:
                return lambda: bn.forward(x).y

            def train() -> tuple[np.ndarray, np.ndarray]:
                result = bn.forward(x, training=True)
                return result.y, bn.backward(result, dy).dx

            return train

        load.take_orders(make_step)


if __name__ == "__main__":
    main(sys.argv[1])
