"""Turning a checkpoint into the layers to store: sizes are checked first, and then values read."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bnserve.checkpoints.formats import open_file
from bnserve.checkpoints.keys import NAMES
from bnserve.checkpoints.mappings import MappingSource
from bnserve.checkpoints.source import Limits, Source, StoredLayer
from bnserve.transport.endpoint import File
from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, Shape, as_array
from bnserve_kernels.conventions import CONVENTIONS, Choices
from bnserve_kernels.errors import Error, InvalidArgument, invalid
from bnserve_kernels.results import Count
from bnserve_kernels.running import VECTORS, Fields

_NO_LIMITS = Limits()


class Layer(NamedTuple):
    """One layer of a SetModel."""

    name: str
    choices: Choices
    fields: Fields
    frozen: bool | None = None
    epsilon_assumed: bool = False
    if_epoch: int | None = None
    """Leaves an existing session as it is, unless this is its epoch."""
    configure: bool = False
    """Whether `choices` change an existing session's settings, rather than having to agree."""
    clear_count: bool = False
    """Whether the statistics have no count, so that an existing session's must not stay."""


class Checkpoint(NamedTuple):
    """A checkpoint's layers, and what the caller should be told about them, as in `Loaded`."""

    layers: list[Layer]
    skipped: list[str]
    missing: dict[str, list[str]]
    clamped: list[str]
    without_epsilon: list[str]


def read(
    path: File | Mapping[Any, Any], choices: Choices, prefix: str = "", limits: Limits = _NO_LIMITS
) -> Checkpoint:
    """Read every layer under `prefix`. `choices` apply to each, over what the file records."""
    if not isinstance(path, str | os.PathLike | Mapping):
        raise invalid("path", "a path, or a mapping such as a state_dict", type(path).__name__)
    if not isinstance(prefix, str):
        raise invalid("prefix", "text", type(prefix).__name__)
    label = "the mapping" if isinstance(path, Mapping) else str(path)
    try:
        with ExitStack() as files:
            if isinstance(path, Mapping):
                source: Source = MappingSource(path)
            else:
                source = open_file(Path(path).expanduser(), limits, files)
            if not (stored := source.layers(prefix)):
                raise InvalidArgument(f"{label} {_why_empty(source, prefix)}")
            return _read_layers(source, stored, choices, limits)
    except Error:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        cause = repr(error) if isinstance(error, LookupError | MemoryError) else str(error)
        raise InvalidArgument(f"cannot read {label}: {' '.join(cause.split())[:400]}") from error


def _read_layers(
    source: Source, stored: dict[str, StoredLayer], choices: Choices, limits: Limits
) -> Checkpoint:
    shapes = {name: _channels(source, name, layer, limits) for name, layer in stored.items()}
    limits.check_model(sum(map(math.prod, shapes.values())))
    used = {key for layer in stored.values() for key in layer.keys.values()}
    checkpoint = Checkpoint([], sorted(set(source.keys) - used), {}, [], [])
    for name, layer in stored.items():
        settings = _settings(name, layer, choices | {"channels": shapes[name]})
        fields: Fields = {"scale": np.ones(shapes[name]), "bias": np.zeros(shapes[name])}
        if missing := [field for field in fields if field not in layer.keys]:
            checkpoint.missing[name] = missing
        for field, key in layer.keys.items():
            array = as_array(repr(key), source.read(key))
            fields[field] = array.copy() if field in VECTORS else _whole_numbers(key, array)
        # Computing a variance as E[x²] − E[x]² can take it below 0, unnoticed while ε outweighs it.
        epsilon = settings.get("epsilon", CONVENTIONS[settings["convention"]].epsilon)
        variance = fields["variance"].astype(np.float64)
        if (is_rounding := (variance < 0) & (variance > -epsilon)).any():
            fields["variance"] = np.where(is_rounding, 0.0, variance)
            checkpoint.clamped.append(name)
        if "epsilon" not in layer.settings:
            checkpoint.without_epsilon.append(name)
        assumed = "epsilon" not in settings or (layer.epsilon_assumed and "epsilon" not in choices)
        fields |= {"primed": layer.primed, "version": 1}
        frozen, uncounted = layer.frozen or None, "count" not in fields
        checkpoint.layers.append(
            Layer(name, settings, fields, frozen, assumed, clear_count=uncounted)
        )
    return checkpoint


def _channels(source: Source, name: str, layer: StoredLayer, limits: Limits) -> Shape:
    """Return a layer's shape, once every size that its tensors claim is known to be allowed."""
    shape = source.shape(layer.keys["mean"])
    if min(shape, default=1) < 1:
        raise invalid(repr(layer.keys["mean"]), "a shape with sizes ≥ 1", shape)
    limits.check_layer(name, math.prod(shape))
    if (claimed := layer.settings.get("channels", shape)) != shape:
        raise ValueError(f"the layer {name!r} claims {claimed} channels, and has {shape}")
    for field, key in layer.keys.items():
        allowed = [shape] if field in VECTORS else [(), (1,), *[shape] * (field == "count")]
        if (found := source.shape(key)) not in allowed:
            like = ", like the mean" if field in VECTORS else ""
            raise invalid(repr(key), f"shape {allowed[0]}{like}", found)
    return shape


def _settings(name: str, layer: StoredLayer, choices: Choices) -> Choices:
    settings = {"convention": layer.convention} | layer.settings | choices
    if settings["convention"] is None:
        expected = f"one of {', '.join(CONVENTIONS)}, since the keys of {name!r} point to none"
        raise invalid("convention", expected, None)
    if (recorded := layer.settings.get("convention")) not in (None, settings["convention"]):
        expected = f"{recorded!r}, which the file records, or none"
        raise invalid("convention", expected, repr(settings["convention"]))
    return settings


def _whole_numbers(key: str, array: Array) -> Count:
    """Return a count. RL libraries start theirs at 0.0001, and a cast may have made it a float."""
    if array.dtype.kind not in "iu":
        rounded = np.rint(array.astype(np.float64))
        if not (abs(rounded) <= checks.MAX_COUNT).all():
            raise invalid(repr(key), "a count", array)
        array = rounded.astype(np.int64)
    return checks.count(repr(key), array.item() if array.size == 1 else array, array.shape)


def _why_empty(source: Source, prefix: str) -> str:
    if prefix and (others := list(source.layers(""))):
        return f"holds no layer under the prefix {prefix!r}: its layers begin with {others[:3]}"
    names = " or ".join(map("/".join, zip(NAMES["mean"], NAMES["variance"], strict=True)))
    return f"holds no batch normalization layer: no keys end in {names}"
