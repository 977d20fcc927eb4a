"""Telling from a checkpoint's keys which tensors make up which layer, in which framework."""

import re
from collections.abc import Iterable

from bnserve_kernels.errors import InvalidArgument

# PyTorch's name, which saved files use, then Keras's and Flax's.
NAMES = {
    "mean": ("running_mean", "moving_mean", "mean"),
    "variance": ("running_var", "moving_variance", "var"),
    "scale": ("weight", "gamma", "scale"),
    "bias": ("bias", "beta"),
    "batches": ("num_batches_tracked",),
    "count": ("count",),
}
_FIELDS = {name: field for field, names in NAMES.items() for name in names}
# Flax files a layer under two collections. Its NNX ends a key with ".value", TensorFlow with ":0".
_COLLECTION = re.compile(r"^(?:params|batch_stats)[./]")
_KEY = re.compile(r"(?:(?P<layer>.*?)[./])??(?P<name>\w+)(?P<value>[./]value)?(?::\d+)?", re.S)
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
"""What DistributedDataParallel, torch.compile, activation checkpointing and FSDP add to a path."""

Keys = dict[str, str]
"""The key of each field of one layer."""


def layer_name(path: str) -> str:
    """Return the name of the layer at a module's path, less the names that wrappers add."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS) or "default"


def without_prefix(key: str, prefix: str) -> str | None:
    """Return what follows `prefix` in `key`, or None if the key does not start with it.

    The prefix may leave out wrappers and Flax's collections. "net" means "net." and not "net2.".
    """
    starts = (f"{prefix}.", f"{prefix}/") if prefix[-1:].isalnum() else (prefix,)
    for spelling in key, layer_name(_COLLECTION.sub("", key)):
        if spelling.startswith(starts):
            return spelling[len(starts[0]) :]
    return None


def parse(key: str) -> tuple[str, str] | None:
    """Return the layer and the field that a key names, if it names a field."""
    parts = _KEY.fullmatch(_COLLECTION.sub("", key))
    if parts and (field := _FIELDS.get(parts["name"].lower())):
        return layer_name(parts["layer"] or ""), field
    return None


def find_layers(keys: Iterable[str], prefix: str = "") -> dict[str, Keys]:
    """Group keys into layers. A layer is whatever has both a mean and a variance."""
    found: dict[str, Keys] = {}
    twice = []
    for key in sorted(keys):
        if named := parse(without_prefix(key, prefix) or ""):
            layer, field = named
            if (first := found.setdefault(layer, {}).setdefault(field, key)) != key:
                twice.append((layer, f"{first!r} and {key!r} both give the {field} of {layer!r}"))
    layers = {
        name: fields for name, fields in found.items() if {"mean", "variance"} <= fields.keys()
    }
    for layer, problem in twice:
        if layer in layers:
            raise InvalidArgument(f"the keys {problem}")
    return layers


def convention_of(keys: Keys) -> str | None:
    """Return the convention that a layer's keys point to, or None if they could be anyone's."""
    if keys.keys() == {"mean", "variance", "count"}:
        return "running"
    parts = _KEY.fullmatch(keys["mean"])
    if parts and (name := parts["name"].lower()) != "mean":
        return "torch" if name.endswith("running_mean") else "keras"
    is_flax = (parts and parts["value"]) or _COLLECTION.match(keys["mean"]) or "scale" in keys
    return "flax" if is_flax else None
