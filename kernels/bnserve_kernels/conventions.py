"""A layer's settings, and the values that each framework gives them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from bnserve_kernels import checks
from bnserve_kernels.arrays import Shape
from bnserve_kernels.checks import Axes
from bnserve_kernels.errors import invalid

Averaging: TypeAlias = Literal["exponential", "cumulative", "pooled"]
Convention: TypeAlias = Literal["onnx", "caffe2", "torch", "keras", "flax", "singa", "running"]
Channels: TypeAlias = int | Sequence[int]


class Overrides(TypedDict, total=False):
    """Departures from a convention. None is the same as leaving one out."""

    axes: Axes | None
    epsilon: float | None
    decay: float | None
    """The weight that exponential averaging keeps on the old value."""
    unbiased: bool | None
    averaging: Averaging | None


@dataclass(frozen=True, slots=True)
class Settings:
    convention: Convention
    channels: Shape
    axes: tuple[int, ...] | None
    """None keeps every axis but the first."""
    epsilon: float
    decay: float
    unbiased: bool = False
    averaging: Averaging = "exponential"

    @property
    def epsilon_outside(self) -> bool:
        return self.convention == "singa"

    def axes_for(self, rank: int) -> tuple[int, ...]:
        return tuple(range(1, rank)) if self.axes is None else self.axes


CONVENTIONS = {
    settings.convention: settings
    for settings in (
        Settings("onnx", (), axes=(1,), epsilon=1e-5, decay=0.9),
        Settings("caffe2", (), axes=(1,), epsilon=1e-5, decay=0.9),
        Settings("torch", (), axes=(1,), epsilon=1e-5, decay=0.9, unbiased=True),
        Settings("keras", (), axes=(-1,), epsilon=1e-3, decay=0.99),
        Settings("flax", (), axes=(-1,), epsilon=1e-5, decay=0.99),
        Settings("singa", (), axes=None, epsilon=1e-6, decay=0.1),
        Settings("running", (), axes=(), epsilon=1e-8, decay=0.9, averaging="pooled"),
    )
}

Choices: TypeAlias = dict[str, Any]
"""Some of the fields of `Settings`, checked: those that a caller has chosen."""


def chosen(**given: Any) -> Choices:
    """The settings among `given` that are not None, each checked and in its one spelling."""
    choices = {name: value for name, value in given.items() if value is not None}
    for name, value in choices.items():
        if name == "convention":
            choices[name] = _one_of(name, value, get_args(Convention))
        elif name == "averaging":
            choices[name] = _one_of(name, value, get_args(Averaging))
        elif name in ("channels", "axes"):
            choices[name] = checks.integers(name, value)
        elif name == "epsilon":
            choices[name] = checks.number(name, value)
        elif name == "decay":
            choices[name] = checks.number(name, value, at_most=1)
        elif name == "unbiased":
            choices[name] = bool(value)
        else:
            raise invalid("settings", f"one of {', '.join(Overrides.__annotations__)}", repr(name))
    return choices


def create(choices: Choices) -> Settings:
    """The settings of a new layer. `choices` must hold its channels."""
    base = CONVENTIONS[choices.get("convention", "onnx")]
    if base.convention == "running":
        base = dataclasses.replace(base, axes=tuple(range(-len(choices["channels"]), 0)))
    return change(base, choices)


def change(settings: Settings, choices: Choices) -> Settings:
    changed = dataclasses.replace(settings, **choices)
    channels, axes = changed.channels, changed.axes
    if any(size < 1 for size in channels):
        raise invalid("channels", "sizes ≥ 1", channels)
    if axes is not None and len(set(axes)) != len(axes):
        raise invalid("axes", "distinct axes", axes)
    if axes is not None and len(channels) not in (len(axes), 1):
        raise invalid("axes", f"one axis for each size in channels={channels}", axes)
    return changed


def differences(settings: Settings, choices: Choices) -> list[str]:
    """Where `choices` contradict `settings`, in words."""
    return [
        f"{name} is {getattr(settings, name)!r}, not {value!r}"
        for name, value in choices.items()
        if getattr(settings, name) != value
    ]


def _one_of(name: str, value: object, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in allowed:
        raise invalid(name, f"one of {', '.join(allowed)}", repr(value))
    return value.lower()
