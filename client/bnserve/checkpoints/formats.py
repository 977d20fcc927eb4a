"""Opening a checkpoint of any format, or the shards that an index names.

A file is known by its first bytes, whatever it is called. Only an index is known by its ".json".
"""

import importlib
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from bnserve.checkpoints.npz_file import NpzSource
from bnserve.checkpoints.safetensors_file import SafetensorsSource
from bnserve.checkpoints.source import Limits, Source, check_json_size
from bnserve_kernels.arrays import Shape, TensorLike
from bnserve_kernels.errors import FailedPrecondition

_LIBRARIES = {"torch": "torch", "onnx": "onnx", "keras": "h5py"}
"""The library that each optional format needs, by the name of the extra that installs it."""


def open_file(path: Path, limits: Limits, files: ExitStack) -> Source:
    """Open a checkpoint or a shard index. Whatever it holds open is closed with `files`."""
    if path.suffix.lower() != ".json":
        return _open_whole(path, limits, files)
    check_json_size("it", _regular(path).stat().st_size)
    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise ValueError("it has no weight_map, so it is not a shard index")
    places = index["weight_map"]
    if not any(isinstance(place, list) for place in places.values()):
        return _ShardedSource(path, places, limits, files)
    # Keras lists the shards of each layer, not the shard of each tensor.
    shards = [_shard(path, name) for name in sorted(set().union(*places.values()))]
    source: Source = _reader("keras").KerasSource(map(_regular, shards), files)
    return source


class _ShardedSource(Source):
    """The tensors that an index names. Only the shards that hold a layer are opened."""

    def __init__(
        self, index: Path, places: dict[str, str], limits: Limits, files: ExitStack
    ) -> None:
        self.keys, self._places = places.keys(), places
        self._paths = {name: _shard(index, name) for name in set(places.values())}
        self._limits, self._files = limits, files
        self._opened: dict[str, Source] = {}

    def shape(self, key: str) -> Shape:
        return self._source(key).shape(key)

    def read(self, key: str) -> TensorLike:
        return self._source(key).read(key)

    def _source(self, key: str) -> Source:
        if (name := self._places[key]) not in self._opened:
            try:
                self._opened[name] = _open_whole(self._paths[name], self._limits, self._files)
            except ValueError as error:
                raise ValueError(f"in its shard {name!r}: {error}") from None
        return self._opened[name]


def _shard(index: Path, name: str) -> Path:
    """Return the path of a shard, which must lie in its index's folder.

    In Hugging Face's cache both are links into one other folder, so that one is allowed too.
    """
    path = index.parent / name
    is_below = not (Path(name).is_absolute() or ".." in Path(name).parts)
    is_inside = is_below and path.resolve().is_relative_to(index.parent.resolve())
    is_cached = is_below and index.is_symlink() and _target_folder(path) == _target_folder(index)
    if not (is_inside or is_cached):
        raise ValueError(f"its shard {name!r} lies outside its folder")
    return path


def _target_folder(path: Path) -> Path:
    return (path.parent / path.readlink() if path.is_symlink() else path).parent.resolve()


def _open_whole(path: Path, limits: Limits, files: ExitStack) -> Source:
    with _regular(path).open("rb") as file:
        head = file.read(9)
    source: Source
    if head[5:] == b"\0\0\0{":  # The length of a JSON header, and then the header.
        source = SafetensorsSource(path, files)
    elif head.startswith(b"PK"):
        source = _open_archive(path, files.enter_context(ZipFile(path)), limits, files)
    elif head.startswith(b"\x89HDF"):
        source = _reader("keras").KerasSource([path], files)
    elif head.startswith(b"\x80"):  # A pickle.
        source = _reader("torch").read(path, None, limits)
    elif head.startswith(b"\x08"):  # Protobuf's field 1, the version of ONNX.
        source = _reader("onnx").OnnxSource(path, limits)
    else:
        raise ValueError("it is not a safetensors, PyTorch, NumPy .npz, ONNX or Keras file")
    return source


def _open_archive(path: Path, archive: ZipFile, limits: Limits, files: ExitStack) -> Source:
    names = archive.namelist()
    source: Source
    if any(name.endswith("/data.pkl") for name in names):
        source = _reader("torch").read(path, archive, limits)
    elif "config.json" in names:
        source = _reader("keras").read_archive(archive, limits, files)
    else:
        source = NpzSource(archive)
    return source


def _regular(path: Path) -> Path:
    """Refuse a folder, and a pipe or a device, which might never end."""
    if not path.is_file():
        raise ValueError("it is not a regular file" if path.exists() else "it does not exist")
    return path


def _reader(extra: str) -> Any:
    """Import the module that reads an optional format, and its library with it."""
    try:
        return importlib.import_module(f"bnserve.checkpoints.{extra}_file")
    except ModuleNotFoundError as error:
        if error.name != _LIBRARIES[extra]:
            raise
        message = f"reading this file needs {error.name}: pip install 'bnserve[{extra}]'"
        raise FailedPrecondition(message, "MISSING_LIBRARY") from None
