"""Normalizing the shards of torch.distributed's ranks as one batch."""

import contextlib
import itertools
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import bnserve_kernels
from bnserve.blocking import Session
from bnserve.calls.sessions import merge
from bnserve.drivers.threads import run
from bnserve.results import Sync
from bnserve.torch import internals
from bnserve.torch.fields import to_host
from bnserve.torch.function import Gradients, has_memory
from bnserve.torch.kernels import has_cuda_kernels
from bnserve.torch.operators import Vectors
from bnserve_kernels import formulas
from bnserve_kernels.arrays import Array, Vector, as_array
from bnserve_kernels.cpu.workers import OPENMP_THREADS
from bnserve_kernels.results import GradientSums, Moments, Reduced, reshaped


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first_rank() -> bool:
    return not is_distributed() or dist.get_rank() == 0


class Rounds:
    """Numbers one layer's sync rounds, which every rank reaches in the same order."""

    def __init__(self, group: "dist.ProcessGroup | None", names: dict[object, str]) -> None:
        """Meet over `group`. A net's layers share `names`, so that each group is named once."""
        self._group, self._names = group, names
        self._numbers = itertools.count()

    @property
    def is_first_rank(self) -> bool:
        return dist.get_rank(self._group) == 0

    def next(self) -> Sync:
        group = self._group
        if group not in self._names:
            self._names[group] = _agree_on_name(group)
        number = next(self._numbers)
        return Sync(self._names[group], number, dist.get_rank(group), dist.get_world_size(group))


def _agree_on_name(group: "dist.ProcessGroup | None") -> str:
    """Broadcast a random name, so that a new launch never meets an earlier one's stored rounds."""
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    name = torch.tensor(list(secrets.token_bytes(16)), dtype=torch.uint8, device=device)
    dist.broadcast(name, group=group, group_src=0)
    return f"torch-{bytes(name.tolist()).hex()}"


class Synced:
    """One call of a local layer, whose sums meet the other ranks' on the server."""

    is_synced = True

    def __init__(self, session: Session, rounds: Rounds) -> None:
        self._session, self._rounds = session, rounds

    def forward(self, x: Tensor, vectors: Vectors, epsilon: float) -> tuple[Tensor, Array, int]:
        shard = _shard(x)
        batch = self._merge(shard.moments())
        y = shard.normalize(batch, vectors[0], vectors[1], epsilon)
        return y, np.stack((batch.mean, batch.variance)), int(batch.count)

    def backward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Array,
        epsilon: float,
        training: bool,
        dy: Tensor,
    ) -> Gradients | None:
        if not has_memory(dy):
            return None
        shard, batch = _shard(x), Moments(0, *statistics)
        own = reshaped(shard.gradient_sums(dy, batch, epsilon), batch.mean.shape)
        dx = shard.input_gradient(dy, batch, weight, epsilon, self._merge(own))
        return dx, like(weight, own.dscale), like(bias, own.dbias)

    def _merge(self, own: Reduced) -> Reduced:
        return run(self._session.connection, merge(self._session, own, self._rounds.next()))


def like(parameter: Tensor | None, values: Vector) -> Tensor | None:
    """Return `values` in the dtype and on the device of a parameter, if there is one."""
    return None if parameter is None else torch.from_numpy(values).to(parameter)


def _shard(x: Tensor) -> "_KernelShard | _OperatorShard":
    return _KernelShard(x) if x.is_cpu or has_cuda_kernels(x.device) else _OperatorShard(x)


class _KernelShard:
    """Computes one rank's part of a synced Forward and Backward in our kernels."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def moments(self) -> Moments:
        with self._options() as options:
            return bnserve_kernels.moments(self._x, **options)

    def normalize(
        self, batch: Moments, weight: Tensor | None, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        y = torch.empty_like(self._x)
        with self._options(y, scale=weight, bias=bias, epsilon=epsilon) as options:
            bnserve_kernels.forward(self._x, mean=batch.mean, variance=batch.variance, **options)
        return y

    def gradient_sums(self, dy: Tensor, batch: Moments, epsilon: float) -> GradientSums:
        with self._options(epsilon=epsilon) as options:
            return bnserve_kernels.gradient_sums(self._x, dy, batch.mean, batch.variance, **options)

    def input_gradient(
        self, dy: Tensor, batch: Moments, weight: Tensor | None, epsilon: float, sums: GradientSums
    ) -> Tensor:
        dx = torch.empty_like(self._x)
        with self._options(dx, scale=weight, epsilon=epsilon, sums=sums) as options:
            bnserve_kernels.backward(self._x, dy, batch.mean, batch.variance, **options)
        return dx

    @contextlib.contextmanager
    def _options(self, out: Tensor | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        """Give the keywords of a kernel's call on x's device, and lend it torch's threads."""
        for name in options.keys() & {"scale", "bias"}:
            if options[name] is not None and self._x.is_cpu:
                options[name] = to_host(options[name])
        if out is not None:
            options["out"] = as_array("out", out) if out.is_cpu else out
        token = OPENMP_THREADS.set(internals.threads())
        try:
            yield options | {"device": self._x.device.type}
        finally:
            OPENMP_THREADS.reset(token)


class _OperatorShard:
    """Computes one rank's part in torch's own operators, for any other device."""

    def __init__(self, x: Tensor) -> None:
        self._dtype, self._count = x.dtype, x.numel() // x.shape[1]
        self._x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        self._reduced = [0, *range(2, x.dim())]

    def moments(self) -> Moments:
        if not self._count:
            return Moments(0, *np.zeros((2, self._x.shape[1])))
        variance, mean = torch.var_mean(self._x, self._reduced, correction=0)
        return Moments(self._count, to_host(mean), to_host(variance))

    def normalize(
        self, batch: Moments, weight: Tensor | None, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        y = self._centered(batch) * self._spread(_gain(batch, weight, epsilon))
        return (y if bias is None else y + self._spread(to_host(bias))).to(self._dtype)

    def gradient_sums(self, dy: Tensor, batch: Moments, epsilon: float) -> GradientSums:
        products = to_host((dy * self._centered(batch)).sum(self._reduced))
        dbias = to_host(dy.sum(self._reduced, dtype=self._x.dtype))
        return GradientSums(self._count, products * _gain(batch, None, epsilon), dbias)

    def input_gradient(
        self, dy: Tensor, batch: Moments, weight: Tensor | None, epsilon: float, sums: GradientSums
    ) -> Tensor:
        gain, inv_std = _gain(batch, weight, epsilon), _gain(batch, None, epsilon)
        terms = np.vectorize(formulas.input_gradient)
        b, c = terms(sums.count, gain, inv_std, sums.dscale, sums.dbias)
        dx = dy * self._spread(gain) + self._centered(batch) * self._spread(b) + self._spread(c)
        return dx.to(self._dtype)

    def _centered(self, batch: Moments) -> Tensor:
        return self._x - self._spread(batch.mean)

    def _spread(self, vector: Vector) -> Tensor:
        return torch.tensor(vector).to(self._x).view(-1, *[1] * (self._x.dim() - 2))


def _gain(batch: Moments, weight: Tensor | None, epsilon: float) -> Vector:
    return (1.0 if weight is None else to_host(weight)) / np.sqrt(batch.variance + epsilon)
