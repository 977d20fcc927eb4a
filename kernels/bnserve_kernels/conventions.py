"""A layer's settings, and the values that each framework gives them."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, Shape
from bnserve_kernels.checks import Axes
from bnserve_kernels.errors import invalid
from bnserve_kernels.layout import Layout, layout_of

Averaging: TypeAlias = Literal["exponential", "cumulative", "pooled"]
Convention: TypeAlias = Literal["onnx", "caffe2", "torch", "keras", "flax", "singa", "running"]
Channels: TypeAlias = int | Sequence[int]

MAX_RANK = 64
"""NumPy's own limit."""


class Overrides(TypedDict, total=False):
    """The settings that a caller may choose in place of a convention's. None means unchosen."""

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

    def layout_for(self, x: Array, axes: Axes | None = None) -> Layout:
        """Return the layout of a batch, having checked that it has this layer's channels."""
        kept = self.axes_for(x.ndim) if axes is None else checks.integers("axes", axes)
        layout = layout_of(x.shape, x.strides, x.dtype, kept)
        self.require_channels(layout)
        return layout

    def require_channels(self, layout: Layout) -> None:
        """Check that a tensor's kept axes have the layer's channels, which may be listed flat."""
        if self.channels != layout.channel_shape and self.channels != (layout.channels,):
            expected = f"the session's {self.channels} channels on axes {layout.axes}"
            raise invalid("x", expected, f"{layout.channel_shape} in shape {layout.shape}")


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
    """Check the settings in `given` that are not None, and return them in canonical form."""
    choices = {name: value for name, value in given.items() if value is not None}
    for name, value in choices.items():
        if name == "convention":
            choices[name] = _one_of(name, value, get_args(Convention))
        elif name == "averaging":
            choices[name] = _one_of(name, value, get_args(Averaging))
        elif name == "channels":
            choices[name] = sizes = checks.integers(name, value)
            if len(sizes) > MAX_RANK or not all(0 < size <= checks.MAX_COUNT for size in sizes):
                raise invalid(name, "a shape with sizes ≥ 1", sizes)
        elif name == "axes":
            choices[name] = possible_axes(value)
        elif name == "epsilon":
            choices[name] = checks.number(name, value)
        elif name == "decay":
            choices[name] = checks.number(name, value, at_most=1)
        elif name == "unbiased":
            choices[name] = flag(name, value)
        elif name == "momentum":
            raise invalid(name, "decay in its place, the weight kept on the old value", value)
        else:
            raise invalid("settings", f"one of {', '.join(Overrides.__annotations__)}", repr(name))
    return choices


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise invalid(name, "True or False", repr(value))
    return bool(value)


def possible_axes(axes: Axes) -> tuple[int, ...]:
    """Check `axes` as far as is possible without a tensor, and return them as a tuple."""
    kept = checks.integers("axes", axes)
    if len(set(kept)) != len(kept) or any(abs(axis) > MAX_RANK for axis in kept):
        raise invalid("axes", "distinct axes that an array can have", axes)
    return kept


def create(choices: Choices) -> Settings:
    """Make the settings of a new layer. `choices` must hold its channels."""
    base = CONVENTIONS[choices.get("convention", "onnx")]
    if base.convention == "running":
        base = dataclasses.replace(base, axes=tuple(range(-len(choices["channels"]), 0)))
    return change(base, choices)


def change(settings: Settings, choices: Choices) -> Settings:
    """Return `settings` with `choices` applied."""
    changed = dataclasses.replace(settings, **choices)
    channels, axes = changed.channels, changed.axes
    if axes is not None and len(channels) not in (len(axes), 1):
        raise invalid("axes", f"one axis for each size in channels={channels}", axes)
    return changed


def differences(settings: Settings, choices: Choices) -> list[str]:
    """Describe each way in which `choices` contradict `settings`."""
    return [
        f"{name} is {getattr(settings, name)!r}, not {value!r}"
        for name, value in choices.items()
        if not _same(getattr(settings, name), value)
    ]


def _same(one: object, other: object) -> bool:
    """Compare two settings, allowing for an ε that was a float32 or a decay written 1 − 0.9."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-7)
    return one == other


def _one_of(name: str, value: object, allowed: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in allowed:
        raise invalid(name, f"one of {', '.join(allowed)}", repr(value))
    return value.lower()
