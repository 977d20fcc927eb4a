"""A layer's three buffers, as the compiled tracking code reads and writes them."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.torch import internals
from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu import tracking


class Buffers:
    """The tensors that are a layer's own, unlike those that `functional_call` lends it."""

    arguments: tuple[Array, int, Tensor | None, Tensor | None, Tensor]
    """The leading arguments of the tracking calls, which within `on_host` may be host copies."""

    def __init__(self, layer: _BatchNorm, table: Array) -> None:
        self._table, self._shape = table, (layer.num_features,)
        self._no_batches = torch.zeros((), dtype=torch.int64, device="cpu")
        self.adopt(layer)

    def adopt(self, layer: _BatchNorm) -> None:
        """Take the tensors that the layer has now for its own."""
        self.mean, self.variance = layer.running_mean, layer.running_var
        batches = layer.num_batches_tracked
        self.batches = self._no_batches if batches is None else batches
        self._point_at(self.mean, self.variance, self.batches)

    @property
    def hold_statistics(self) -> bool:
        """Whether the buffers exist, have memory, and still have the session's channels."""
        return self.batches.numel() == 1 and all(
            vector is not None and vector.shape == self._shape and not vector.is_meta
            for vector in (self.mean, self.variance)
        )

    @property
    def are_on_host(self) -> bool:
        return bool(tracking.is_readable(*self.arguments))

    @staticmethod
    @contextlib.contextmanager
    def on_host(
        layers: Sequence["Buffers"], extra: Sequence[Tensor] = ()
    ) -> Iterator[list[Tensor]]:
        """Stand host copies in for buffers elsewhere, with one wait. Yields copies of `extra`."""
        away = [each for each in layers if not each.are_on_host and each.hold_statistics]
        pairs = [v for each in away for v in (each.mean, each.variance) if v is not None]
        vectors, others = _Staging(pairs), _Staging(extra)
        counters = _Staging([each.batches for each in away], torch.int64)
        for device in vectors.devices | counters.devices | others.devices:
            _wait_for(device)
        try:
            copies = vectors.copies[::2], vectors.copies[1::2], counters.copies
            for each, mean, variance, batches in zip(away, *copies, strict=True):
                each._point_at(*map(internals.readable, (mean, variance, batches[0])))
            yield others.copies
        finally:
            for each in away:
                each._point_at(each.mean, each.variance, each.batches)
            vectors.write_back()
            counters.write_back()

    def _point_at(self, mean: Tensor | None, variance: Tensor | None, batches: Tensor) -> None:
        self.arguments = self._table, internals.EXPORTER, mean, variance, batches


class _Staging:
    """Flat host copies of many small tensors, started as one transfer for each device and dtype."""

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, tensor in enumerate(tensors):
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
        self.devices = {device for device, _ in groups}
        self._groups: list[tuple[Tensor, list[Tensor]]] = []
        copies: dict[int, Tensor] = {}
        for indices in groups.values():
            # Writing through `data` leaves a tensor's version alone, as torch's own layers do.
            originals = [tensors[index].data.reshape(-1) for index in indices]
            host = torch.cat(originals).to("cpu", dtype, non_blocking=True)
            copies.update(zip(indices, host.split(list(map(len, originals))), strict=True))  # type: ignore[no-untyped-call]
            self._groups.append((host, originals))
        self.copies = [copies[index] for index in range(len(tensors))]

    def write_back(self) -> None:
        for host, originals in self._groups:
            joined = host.to(originals[0], non_blocking=True)
            torch.split_with_sizes_copy(joined, list(map(len, originals)), out=originals)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.current_stream(device).synchronize()
