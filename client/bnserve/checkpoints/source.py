"""What every kind of checkpoint offers its reader, and the limits on what may be read."""

import io
import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple
from zipfile import ZipFile

from bnserve.checkpoints.keys import Keys, convention_of, find_layers, parse, without_prefix
from bnserve_kernels.arrays import Array, DType, Shape, TensorLike, bfloat16
from bnserve_kernels.conventions import Choices
from bnserve_kernels.errors import ResourceExhausted

_MAX_JSON_BYTES = 100_000_000
"""The most that safetensors allows its own header."""


class Limits(NamedTuple):
    """The server's limits, which a checkpoint's stated sizes are held to before it is read."""

    max_channels: float = math.inf
    max_model_channels: float = math.inf
    max_tensor_bytes: float = math.inf

    def check_layer(self, name: str, channels: int) -> None:
        what = f"the layer {name!r}, of {channels} channels,"
        _check(what, channels, self.max_channels, "--max-channels", "MAX_CHANNELS")

    def check_model(self, channels: int) -> None:
        what = f"a model of {channels} channels"
        _check(what, channels, self.max_model_channels, "--memory-budget", "MEMORY_BUDGET")

    def check_bytes(self, name: str, nbytes: int) -> None:
        """Check a file, or a part of one, that can only be read whole."""
        what = f"{name}, of {nbytes} bytes,"
        _check(what, nbytes, self.max_tensor_bytes, "--max-tensor-bytes", "MAX_TENSOR_BYTES")


class StoredLayer(NamedTuple):
    """Where a checkpoint keeps one layer, and what it says of it."""

    keys: Keys
    settings: Choices
    """Those that the checkpoint records."""
    convention: str | None
    """The one to assume, if the settings have none and the caller gives none."""
    primed: bool = True
    frozen: bool = False
    epsilon_assumed: bool = False


class Source(ABC):
    """A checkpoint's tensors by key. Each is read only when it is asked for."""

    keys: Collection[str]

    @abstractmethod
    def shape(self, key: str) -> Shape:
        """Return the shape that a tensor claims, without reading it."""

    @abstractmethod
    def read(self, key: str) -> TensorLike:
        """Return a tensor's values."""

    def layers(self, prefix: str) -> dict[str, StoredLayer]:
        """Find the batch normalization layers under `prefix`, by default from the keys alone."""
        found = find_layers(self.keys, prefix).items()
        return {name: StoredLayer(keys, {}, convention_of(keys)) for name, keys in found}


def under_prefix(layers: Mapping[str, StoredLayer], prefix: str) -> dict[str, StoredLayer]:
    """Keep the layers whose names start with `prefix`, and drop it from their names."""
    if not prefix:
        return dict(layers)
    named = ((parse(without_prefix(f"{name}.mean", prefix) or ""), name) for name in layers)
    return {key[0]: layers[name] for key, name in named if key}


def require_numbers(key: str, dtype: DType) -> None:
    """Refuse text and records, whose elements may be of any size."""
    if dtype.kind not in "fiu" and dtype != "V2":
        raise ValueError(f"{key!r} holds {dtype}, not numbers")


def as_numbers(array: Array) -> Array:
    """Return an array from a .npy or HDF5 file, both of which store bfloat16 as two raw bytes."""
    return array.view(bfloat16()) if array.dtype == "V2" else array


def check_json_size(name: str, nbytes: int) -> None:
    if nbytes > _MAX_JSON_BYTES:
        raise ValueError(f"{name} has {nbytes} bytes, and the limit for JSON is {_MAX_JSON_BYTES}")


def unzipped(archive: ZipFile, name: str) -> io.BytesIO:
    """Read a member piece by piece, so that a false size in its header allocates nothing."""
    with archive.open(name) as member:
        shutil.copyfileobj(member, whole := io.BytesIO())
    return whole


def _check(what: str, size: int, limit: float, flag: str, reason: str) -> None:
    if size > limit:
        raise ResourceExhausted(f"{what} is over the server's limit of {limit} ({flag})", reason)
