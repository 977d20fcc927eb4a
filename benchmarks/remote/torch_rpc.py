"""PyTorch RPC to an nn.BatchNorm2d, with distributed autograd for a training step."""

import functools
import os
import subprocess
import sys
import warnings
from typing import Any

import numpy as np
import torch
from torch.distributed import autograd, rpc

from benchmarks.remote import load


@functools.cache
def layer(channels: int, training: bool) -> torch.nn.BatchNorm2d:
    module = torch.nn.BatchNorm2d(channels, load.EPSILON).train(training)
    module.running_mean.fill_(load.MEAN)
    module.running_var.fill_(load.VARIANCE)
    return module


def normalize(x: torch.Tensor, training: bool) -> torch.Tensor:
    with torch.set_grad_enabled(training):
        return layer(x.shape[1], training)(x)


class Seed(torch.autograd.Function):
    """A scalar whose gradient is `dy`, at no cost: distributed autograd starts only from one."""

    @staticmethod
    def forward(context: Any, y: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
        context.dy = dy
        return y.new_zeros(())

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.dy, None


def make_step(number: int, x: np.ndarray, dy: np.ndarray | None) -> load.Step:
    def infer() -> np.ndarray:
        return rpc.rpc_sync("server", normalize, (torch.from_numpy(x), False)).numpy()

    def train() -> tuple[np.ndarray, np.ndarray]:
        with autograd.context() as context:
            tensor = torch.from_numpy(x).requires_grad_()
            y = rpc.rpc_sync("server", normalize, (tensor, True))
            autograd.backward(context, [Seed.apply(y, torch.from_numpy(dy))])
            return y.detach().numpy(), autograd.get_gradients(context)[tensor].numpy()

    return infer if dy is None else train


def main(transport: str, role: str = "client") -> None:
    warnings.simplefilter("ignore")
    if role == "client":
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(load.free_port()))
        os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        server = subprocess.Popen([*sys.orig_argv, "server"], stdin=subprocess.DEVNULL)
    tcp = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]} if transport == "tcp" else {}
    options = rpc.TensorPipeRpcBackendOptions(**tcp)
    rpc.init_rpc(role, rank=int(role == "server"), world_size=2, rpc_backend_options=options)
    if role == "server":
        rpc.shutdown()  # Waits for the client's.
        return
    try:
        load.take_orders(make_step)
        rpc.shutdown()
    finally:
        server.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
