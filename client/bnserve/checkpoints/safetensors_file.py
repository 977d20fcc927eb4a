"""Safetensors files. Ours have PyTorch's key names, and the layers' settings in their metadata."""

import json
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bnserve.checkpoints.keys import NAMES
from bnserve.checkpoints.source import Source, StoredLayer, under_prefix
from bnserve.files import replacing
from bnserve.transport.endpoint import File
from bnserve_kernels import conventions
from bnserve_kernels.arrays import Shape, TensorLike, bfloat16
from bnserve_kernels.errors import Conflict, InvalidArgument
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record

FORMAT = 1
_METADATA = "bnserve"


class SafetensorsSource(Source):
    def __init__(self, path: Path, files: ExitStack) -> None:
        self._file = files.enter_context(safetensors.safe_open(path, "numpy"))
        self.keys = self._file.keys()

    def shape(self, key: str) -> Shape:
        return tuple(self._file.get_slice(key).get_shape())

    def read(self, key: str) -> TensorLike:
        if self._file.get_slice(key).get_dtype() == "BF16":
            bfloat16()  # The library asks NumPy for that dtype by its name.
        return self._file.get_tensor(key)

    def layers(self, prefix: str) -> dict[str, StoredLayer]:
        if (text := (self._file.metadata() or {}).get(_METADATA)) is None:
            return super().layers(prefix)
        record = json.loads(text)
        if record["format"] > FORMAT:
            raise ValueError(f"it has format {record['format']}, from a newer bnserve")
        layers = {name: _recorded(name, layer) for name, layer in record["layers"].items()}
        return under_prefix(layers, prefix)


def write(path: File, records: Iterable[Record]) -> None:
    """Save sessions so that loading the file brings them back exactly."""
    tensors, layers = {}, {}
    for record in records:
        for field, key in _keys(record.layer).items():
            tensors[key] = np.asarray(getattr(record.state, field))
        layers[record.layer] = {
            "settings": values.choices_of(record.settings),
            "primed": record.state.primed,
            "frozen": record.frozen,
            "epsilon_assumed": record.epsilon_assumed,
        }
    metadata = {_METADATA: json.dumps({"format": FORMAT, "layers": layers})}
    with replacing(path) as partial:
        if not _may_replace(Path(path).expanduser()):
            raise Conflict(
                f"{path} is not a model that bnserve saved, and may be the only copy of a "
                "checkpoint: choose another name, or delete it first",
                "FILE_EXISTS",
            )
        try:
            # Unlike `save`, this copies nothing and lets other threads run.
            safetensors.numpy.save_file(tensors, partial, metadata)
        except safetensors.SafetensorError as error:
            raise InvalidArgument(f"cannot write {path}: {error}") from None


def _may_replace(path: Path) -> bool:
    """Say whether `path` is absent, empty or an earlier save."""
    if not (path.exists() and path.stat().st_size):
        return True
    with suppress(safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        return _METADATA in (file.metadata() or {})
    return False


def _keys(layer: str) -> dict[str, str]:
    return {field: f"{layer}.{names[0]}" for field, names in NAMES.items()}


def _recorded(name: str, layer: dict[str, Any]) -> StoredLayer:
    settings = conventions.chosen(**layer["settings"])
    flags = layer["primed"], layer["frozen"], layer.get("epsilon_assumed")
    return StoredLayer(_keys(name), settings, settings["convention"], *map(bool, flags))
