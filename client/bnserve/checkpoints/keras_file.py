"""Keras's files: weights in HDF5, and in a .keras archive the layers' settings beside them.

Keras 3 stores a layer's variables by position, as "layers/batch_normalization/vars/0". Older files
name them, as "model_weights/bn/bn/gamma:0". Either way a layer is named as it was in Keras, after
the layers that contain it: "backbone/bn".
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import IO, Any
from zipfile import ZipFile

import h5py

from bnserve.checkpoints.keys import Keys, find_layers
from bnserve.checkpoints.source import (
    Limits,
    Source,
    StoredLayer,
    as_numbers,
    check_json_size,
    require_numbers,
    under_prefix,
    unzipped,
)
from bnserve_kernels import conventions
from bnserve_kernels.arrays import Array, Shape

CONFIG, WEIGHTS = "config.json", "model.weights.h5"
_DEFAULT_NAME = re.compile(r"batch_normalization(_\d+)?")
_NO_LAYER = re.compile(r"(^|/)_?(optimizer|metrics|auc(_\d+)?)(/|$)")
_RENORM_VARIABLES = 3
"""What `renorm=True` stores after the variance."""

Config = dict[str, Any]


def read_archive(archive: ZipFile, limits: Limits, files: ExitStack) -> Source:
    """Open a .keras file."""
    check_json_size(CONFIG, archive.getinfo(CONFIG).file_size)
    limits.check_bytes(WEIGHTS, archive.getinfo(WEIGHTS).file_size)
    model = json.loads(unzipped(archive, CONFIG).getvalue())
    return KerasSource([unzipped(archive, WEIGHTS)], files, model)


class KerasSource(Source):
    def __init__(
        self, shards: Iterable[Path | IO[bytes]], files: ExitStack, model: Config | None = None
    ) -> None:
        self._datasets: dict[str, h5py.Dataset] = {}
        self._names: dict[str, str] = {}
        """The name of the layer in each group."""
        for shard in shards:
            file = files.enter_context(h5py.File(shard, "r"))
            file.visititems(self._add)  # It follows no link to another file.
            model = model or json.loads(file.attrs.get("model_config", "{}"))
        config = (model or {}).get("config", {})
        self._names = dict(_group_names(config, "")) | self._names
        self._configs = dict(_layer_configs(config, ""))
        self.keys = self._datasets.keys()

    def shape(self, key: str) -> Shape:
        dataset = self._datasets[key]
        if dataset.external or dataset.is_virtual:
            raise ValueError(f"{key!r} is stored in another file")
        require_numbers(key, dataset.dtype)
        if dataset.chunks and math.prod(dataset.chunks) > dataset.size:
            raise ValueError(f"{key!r} is stored in chunks that are larger than itself")
        return tuple(dataset.shape)

    def read(self, key: str) -> Array:
        return as_numbers(self._datasets[key][...])

    def layers(self, prefix: str) -> dict[str, StoredLayer]:
        layers = {}
        for name, keys in (*self._positional_layers(), *self._named_layers()):
            if name in layers:
                raise ValueError(f"two layers are named {name!r}")
            config = self._configs.get(name, {})
            settings = conventions.chosen(
                axes=config.get("axis"), epsilon=config.get("epsilon"), decay=config.get("momentum")
            )
            layers[name] = StoredLayer(keys, settings, "keras")
        return under_prefix(layers, prefix)

    def _add(self, path: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            self._datasets[path] = item
        elif path.endswith("/vars") and "name" in item.attrs:
            self._names[path.removesuffix("/vars")] = str(item.attrs["name"])

    def _positional_layers(self) -> Iterator[tuple[str, Keys]]:
        sizes = Counter(key.rpartition("/vars/")[0] for key in self._datasets if "/vars/" in key)
        for path, size in sizes.items():
            group, keys = PurePosixPath(path), [f"{path}/vars/{at}" for at in range(size)]
            outer = (self._names.get(str(parent)) for parent in reversed(group.parents))
            own = self._names.get(path, group.name)
            name = "/".join([*filter(None, outer), own]) if path in self._names else path
            config = self._configs.get(name, {})
            is_known = config or _DEFAULT_NAME.fullmatch(group.name) or _DEFAULT_NAME.fullmatch(own)
            if is_known or (self._are_four_vectors(keys) and not _NO_LAYER.search(f"{path}/{own}")):
                yield name, dict(zip(_fields(name, size, config), keys, strict=False))

    def _named_layers(self) -> Iterator[tuple[str, Keys]]:
        for path, keys in find_layers(self._datasets).items():
            # The group of the outermost layer comes first, and then the variable's own path.
            outermost, _, rest = path.removeprefix("model_weights/").partition("/")
            is_repeated = rest.partition("/")[0] == outermost
            yield rest if is_repeated else f"{outermost}/{rest}".strip("/"), keys

    def _are_four_vectors(self, keys: list[str]) -> bool:
        """Recognize a layer that is another's attribute. No other layer of Keras has this form."""
        if len(keys) != 4 or not all(key in self._datasets for key in keys):
            return False
        shapes = {self._datasets[key].shape for key in keys}
        return len(shapes) == 1 and len(shapes.pop()) == 1


def _fields(name: str, size: int, config: Config) -> list[str]:
    """Return what each of a layer's variables is, in their stored order."""
    size -= _RENORM_VARIABLES * (size > 4)
    if size == 3 and not config:
        raise ValueError(
            f"the layer {name!r} has a scale or a bias, and the file does not say which: "
            "save the model as .keras"
        )
    affine = {"scale": config.get("scale", size == 4), "bias": config.get("center", size == 4)}
    fields = [*(field for field, is_stored in affine.items() if is_stored), "mean", "variance"]
    if len(fields) != size:
        raise ValueError(f"the layer {name!r} has {size} variables, not {len(fields)}")
    return fields


def _layer_configs(node: Any, path: str) -> Iterator[tuple[str, Config]]:
    """Yield the name and config of each batch normalization layer within a model's config."""
    if isinstance(node, dict):
        config = node.get("config")
        if isinstance(config, dict) and "name" in config:
            path += config["name"]
            if {"momentum", "epsilon", "center", "scale"} <= config.keys():
                yield path, config
            yield from _layer_configs(config, f"{path}/")
        else:
            yield from _layer_configs(list(node.values()), path)
    elif isinstance(node, list):
        for child in node:
            yield from _layer_configs(child, path)


def _group_names(model: Config, path: str) -> Iterator[tuple[str, str]]:
    """Yield each layer's group and name. Early versions of Keras 3 put no names in the weights."""
    seen: Counter[str] = Counter()
    for layer in model.get("layers", ()):
        if isinstance(layer, dict) and "class_name" in layer:
            kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", layer["class_name"]).lower()
            group = f"{path}layers/{kind}" + (f"_{seen[kind]}" if seen[kind] else "")
            seen[kind] += 1
            yield group, layer["config"]["name"]
            yield from _group_names(layer["config"], f"{group}/")
