"""A layer's three buffers, as the compiled tracking code reads and writes them."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.torch.kernels import DTYPES, is_readable
from bnserve_kernels.cpu.tracking import Buffers as Addresses

_CPU = torch.device("cpu")


class Buffers:
    """The tensors that are a layer's own, unlike those that `functional_call` lends it."""

    def __init__(self, layer: _BatchNorm) -> None:
        self._shape = (layer.num_features,)
        self._staged: Addresses | None = None
        self._no_tally = torch.zeros((), dtype=torch.int64, device="cpu")
        self.adopt(layer)

    def adopt(self, layer: _BatchNorm) -> None:
        """Take the tensors that the layer has now for its own."""
        self.mean, self.variance = layer.running_mean, layer.running_var
        tally = layer.num_batches_tracked
        self.tally = self._no_tally if tally is None else tally

    @property
    def hold_statistics(self) -> bool:
        """Whether the buffers exist, have memory, and still have the session's channels."""
        mean, variance = self.mean, self.variance
        return (
            mean is not None
            and variance is not None
            and mean.shape == variance.shape == self._shape
            and mean.dtype is variance.dtype
            and mean.dtype in DTYPES
            and not (mean.is_meta or variance.is_meta or self.tally.is_meta)
            and self.tally.numel() == 1
        )

    def addresses(self) -> Addresses | None:
        """Return where the buffers are in host memory, or None if they need `on_host` first."""
        mean, variance, tally = self.mean, self.variance, self.tally
        if self._staged or mean is None or variance is None:
            return self._staged
        is_counter = tally.dtype is torch.int64 and tally.is_cpu and tally.numel() == 1
        if is_counter and is_readable(mean, variance, _CPU, self._shape):
            return DTYPES[mean.dtype], mean.data_ptr(), variance.data_ptr(), tally.data_ptr()
        return None

    @staticmethod
    @contextlib.contextmanager
    def on_host(
        layers: Sequence["Buffers"], extra: Sequence[Tensor] = ()
    ) -> Iterator[list[Tensor]]:
        """Give addresses to buffers on any device, with one wait. Yields host copies of `extra`."""
        away = [each for each in layers if not each.addresses() and each.hold_statistics]
        vectors = _Staging(
            [v for each in away for v in (each.mean, each.variance) if v is not None]
        )
        tallies, others = _Staging([each.tally for each in away], torch.int64), _Staging(extra)
        for device in vectors.devices | tallies.devices | others.devices:
            _wait_for(device)
        try:
            copies = vectors.copies[::2], vectors.copies[1::2], tallies.copies
            for each, mean, variance, tally in zip(away, *copies, strict=True):
                places = mean.data_ptr(), variance.data_ptr(), tally.data_ptr()
                each._staged = DTYPES[mean.dtype], *places
            yield others.copies
        finally:
            for each in away:
                each._staged = None
            vectors.write_back()
            tallies.write_back()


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
