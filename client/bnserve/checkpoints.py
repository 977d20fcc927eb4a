"""Finding batch normalization layers in safetensors files, and writing them out."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from bnserve.files import replacing
from bnserve.transport.endpoint import File
from bnserve_kernels import conventions
from bnserve_kernels.arrays import Array
from bnserve_kernels.conventions import Choices
from bnserve_kernels.errors import InvalidArgument, invalid
from bnserve_kernels.running import VECTORS, Fields
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record

FORMAT = 1
_METADATA = "bnserve"
_SIGNS_OF_DAMAGE = AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError

# PyTorch's name, which `write` uses, then Keras's and Flax's.
_NAMES = {
    "mean": ("running_mean", "moving_mean", "mean"),
    "variance": ("running_var", "moving_variance", "var"),
    "scale": ("weight", "gamma", "scale"),
    "bias": ("bias", "beta"),
    "batches": ("num_batches_tracked",),
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names}
# Flax files a layer under two collections, and TensorFlow ends a variable's name with ":0".
_KEY = re.compile(
    r"(?:(?:params|batch_stats)[./])?(?:(?P<layer>.*)[./])?(?P<name>\w+)(?::\d+)?", re.S
)
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
"""What DistributedDataParallel, torch.compile, activation checkpointing and FSDP add to a path."""

Keys = dict[str, dict[str, str]]
"""The key of each field of each layer."""


class Layer(NamedTuple):
    name: str
    choices: Choices
    fields: Fields
    frozen: bool | None = None
    epsilon_assumed: bool = False
    if_epoch: int | None = None
    """Leaves an existing session as it is, unless this is its epoch."""
    configure: bool = False
    """Whether `choices` change an existing session's settings, rather than having to agree."""


class Checkpoint(NamedTuple):
    layers: list[Layer]
    skipped: list[str]
    is_recorded: bool
    """Whether the file holds its layers' settings."""


def layer_name(path: str) -> str:
    """Return the name of the layer at a module's path, less the names that wrappers add."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS) or "default"


def find_layers(keys: Iterable[str]) -> Keys:
    """A layer is whatever has both a mean and a variance."""
    found: Keys = {}
    twice = []
    for key in sorted(keys):
        if (parts := _KEY.fullmatch(key)) and (field := _FIELDS.get(parts["name"].lower())):
            layer = layer_name(parts["layer"] or "")
            if (first := found.setdefault(layer, {}).setdefault(field, key)) != key:
                twice.append((layer, f"{first!r} and {key!r} both give the {field} of {layer!r}"))
    layers = {
        name: fields for name, fields in found.items() if {"mean", "variance"} <= fields.keys()
    }
    for layer, problem in twice:
        if layer in layers:
            raise InvalidArgument(f"the keys {problem}")
    return layers


def read(path: File, choices: Choices) -> Checkpoint:
    """`choices` apply to every layer, over anything that the file records."""
    try:
        with safetensors.safe_open(Path(path).expanduser(), "numpy") as file:
            keys, recorded = set(file.keys()), (file.metadata() or {}).get(_METADATA)

            def take(key: str) -> Array:
                keys.discard(key)
                return np.asarray(file.get_tensor(key))

            if recorded is None:
                layers = _foreign_layers(path, find_layers(keys), take, choices)
            else:
                layers = _recorded_layers(path, json.loads(recorded), take, choices)
    except InvalidArgument:
        raise
    except (OSError, safetensors.SafetensorError) as error:
        raise InvalidArgument(f"cannot read {path} as safetensors: {error}") from None
    except _SIGNS_OF_DAMAGE as error:
        raise InvalidArgument(
            f"{path} has a damaged layer or record of settings: {error!r}"
        ) from None
    if not layers:
        names = " or ".join(map("/".join, zip(_NAMES["mean"], _NAMES["variance"], strict=True)))
        raise InvalidArgument(f"{path} holds no batch normalization layer: no keys end in {names}")
    return Checkpoint(layers, sorted(keys), recorded is not None)


def write(path: File, records: Iterable[Record]) -> None:
    tensors, layers = {}, {}
    for record in records:
        state = record.state
        for field, (name, *_) in _NAMES.items():
            tensors[f"{record.layer}.{name}"] = np.asarray(getattr(state, field))
        tensors[f"{record.layer}.count"] = np.asarray(state.count, np.int64)
        settings = values.choices_of(record.settings)
        layers[record.layer] = {
            "settings": settings,
            "primed": state.primed,
            "frozen": record.frozen,
            "epsilon_assumed": record.epsilon_assumed,
        }
    metadata = {_METADATA: json.dumps({"format": FORMAT, "layers": layers})}
    with replacing(path) as partial:
        try:
            # Unlike `save`, this copies nothing and lets other threads run.
            safetensors.numpy.save_file(tensors, partial, metadata)
        except safetensors.SafetensorError as error:
            raise InvalidArgument(f"cannot write {path}: {error}") from None


def _foreign_layers(
    path: File, found: Keys, take: Callable[[str], Array], choices: Choices
) -> list[Layer]:
    if found and "convention" not in choices:
        names = ", ".join(conventions.CONVENTIONS)
        raise invalid("convention", f"one of {names}, since {path} records none", None)
    layers = []
    for name, keys in found.items():
        fields: Fields = {field: take(key) for field, key in keys.items()}
        shape = fields["mean"].shape
        for field in fields.keys() & VECTORS:
            if fields[field].shape != shape:
                raise invalid(
                    repr(keys[field]), f"shape {shape}, like the mean", fields[field].shape
                )
        if "batches" in fields:
            # Casting a whole model to float16 can take this counter along.
            fields["batches"] = int(fields["batches"].item())
        defaults = {"scale": np.ones(shape), "bias": np.zeros(shape), "version": 1}
        assumed = "epsilon" not in choices
        layers.append(Layer(name, choices | {"channels": shape}, defaults | fields, None, assumed))
    return layers


def _recorded_layers(
    path: File, record: Any, take: Callable[[str], Array], choices: Choices
) -> list[Layer]:
    if record["format"] > FORMAT:
        raise InvalidArgument(f"{path} has format {record['format']}, from a newer bnserve")
    layers = []
    for name, layer in record["layers"].items():
        settings = conventions.chosen(**layer["settings"])
        if choices.get("convention", settings["convention"]) != settings["convention"]:
            expected = f"{settings['convention']!r}, which {path} records, or none"
            raise invalid("convention", expected, repr(choices["convention"]))
        fields: Fields = {field: take(f"{name}.{names[0]}") for field, names in _NAMES.items()}
        fields |= {"count": take(f"{name}.count"), "primed": layer["primed"], "version": 1}
        if (claimed := settings.get("channels")) != (held := fields["mean"].shape):
            raise ValueError(f"the layer {name!r} claims {claimed} channels, and has {held}")
        frozen = bool(layer["frozen"]) or None
        assumed = bool(layer.get("epsilon_assumed")) and "epsilon" not in choices
        layers.append(Layer(name, settings | choices, fields, frozen, assumed))
    return layers
