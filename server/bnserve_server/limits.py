"""Checks of names, shapes and the options themselves against the configured limits."""

import dataclasses
import math

from bnserve_kernels.arrays import Shape
from bnserve_kernels.errors import ResourceExhausted, invalid
from bnserve_protos.wire.tensors import Spec
from bnserve_server.config import Config

_MOST_NAME_BYTES = 800
"""Three names make a key, and PostgreSQL indexes none over 2,704 bytes."""


def exceeded(config: Config, option: str, what: str) -> ResourceExhausted:
    flag = "--" + option.replace("_", "-")
    message = f"{what} is over the server's limit of {getattr(config, option)} ({flag})"
    return ResourceExhausted(message, option.upper())


def check_options(config: Config) -> None:
    for field in dataclasses.fields(config):
        value, least = getattr(config, field.name), field.metadata["least"]
        if isinstance(value, int | float) and not least <= value < math.inf:
            raise invalid(field.name, f"at least {least}", value)
    if config.max_name_bytes > _MOST_NAME_BYTES:
        raise invalid("max_name_bytes", f"at most {_MOST_NAME_BYTES}", config.max_name_bytes)
    if config.device not in ("auto", "cpu", "cuda"):
        raise invalid("device", "auto, cpu or cuda", repr(config.device))


def name(config: Config, argument: str, text: str) -> str:
    """Return a name if it fits the limit and has no NUL, which PostgreSQL cannot store."""
    if not 0 < len(text.encode()) <= config.max_name_bytes or "\0" in text:
        expected = f"1 to {config.max_name_bytes} bytes of text without NUL"
        raise invalid(argument, expected, repr(text[:60]) + f" ({len(text.encode())} bytes)")
    return text


def tensor(config: Config, argument: str, spec: Spec) -> Spec:
    if len(spec.shape) > config.max_rank:
        raise invalid(argument, f"rank ≤ {config.max_rank}", f"rank {len(spec.shape)}")
    if spec.span > config.max_tensor_bytes:
        raise exceeded(config, "max_tensor_bytes", f"{argument}, of {spec.span} bytes,")
    return spec


def channels(config: Config, shape: Shape) -> None:
    if len(shape) > config.max_rank:
        raise invalid("channels", f"at most {config.max_rank} sizes", f"{len(shape)} sizes")
    if math.prod(shape) > config.max_channels:
        raise exceeded(config, "max_channels", f"a count of {math.prod(shape)} channels")
