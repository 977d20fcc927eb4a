"""Statistics, settings and sessions to messages and back."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from bnserve_kernels import checks, conventions
from bnserve_kernels.arrays import Shape, as_array
from bnserve_kernels.conventions import Averaging, Choices, Settings
from bnserve_kernels.errors import invalid
from bnserve_kernels.results import Count, GradientSums, Moments
from bnserve_kernels.running import VECTORS, Fields, Skip, State
from bnserve_protos import v1 as pb
from bnserve_protos.wire.tensors import Reader, Writer

SKIP_CODES = {name: pb.Skip.Value(f"SKIP_{name.upper()}") for name in get_args(Skip)}
SKIP_NAMES = {code: name for name, code in SKIP_CODES.items()}
AVERAGING_CODES = {
    name: pb.Averaging.Value(f"AVERAGING_{name.upper()}") for name in get_args(Averaging)
}
_AVERAGING_NAMES = {code: name for name, code in AVERAGING_CODES.items()}


@dataclass(slots=True, eq=False)
class Record:
    """Everything that is stored of one session."""

    model: str
    layer: str
    id: str
    settings: Settings
    state: State
    frozen: bool = False
    written_at: float = 0.0
    epoch: int = 0
    epsilon_assumed: bool = False

    def __str__(self) -> str:
        return f"{self.model!r}/{self.layer!r}"


def put_count(writer: Writer, message: pb.Count, count: Count) -> None:
    if isinstance(
        count := checks.count("count", count, () if type(count) is int else np.shape(count)), int
    ):
        message.each = count
    else:
        writer.put(message.per_channel, count)


def take_count(reader: Reader, message: pb.Count, channels: Shape) -> Count:
    uneven = message.HasField("per_channel")
    count = reader.take("count", message.per_channel) if uneven else message.each
    return checks.count("count", count, channels)


def put_moments(writer: Writer, message: pb.Moments, moments: Moments) -> None:
    put_count(writer, message.count, moments.count)
    writer.put(message.mean, as_array("mean", moments.mean))
    writer.put(message.variance, as_array("variance", moments.variance))


def take_moments(reader: Reader, message: pb.Moments, channels: Shape) -> Moments:
    """Read moments. The variance is copied, so that it cannot turn negative once checked."""
    mean = reader.vector("mean", message.mean, channels)
    variance = reader.vector("variance", message.variance, channels).copy()
    checks.not_negative("variance", variance)
    return Moments(take_count(reader, message.count, channels), mean, variance)


def put_sums(writer: Writer, message: pb.GradientSums, sums: GradientSums) -> None:
    put_count(writer, message.count, sums.count)
    writer.put(message.dscale, as_array("dscale", sums.dscale))
    writer.put(message.dbias, as_array("dbias", sums.dbias))


def take_sums(reader: Reader, message: pb.GradientSums, channels: Shape) -> GradientSums:
    return GradientSums(
        take_count(reader, message.count, channels),
        reader.vector("dscale", message.dscale, channels),
        reader.vector("dbias", message.dbias, channels),
    )


def put_axes(message: pb.Axes, axes: tuple[int, ...]) -> None:
    message.SetInParent()
    message.kept.extend(axes)


def put_choices(message: pb.Settings, choices: Choices) -> None:
    for name, value in choices.items():
        if name == "channels":
            message.channels.SetInParent()
            message.channels.sizes.extend(value)
        elif name == "axes":
            put_axes(message.axes, value)
        elif name == "averaging":
            message.averaging = AVERAGING_CODES[value]
        else:
            setattr(message, name, value)


def take_choices(message: pb.Settings) -> Choices:
    return conventions.chosen(**_settings_fields(message))


def choices_of(settings: Settings) -> Choices:
    """Return the choices that create exactly `settings`."""
    fields = ((field.name, getattr(settings, field.name)) for field in dataclasses.fields(settings))
    return {name: value for name, value in fields if value is not None}


@functools.lru_cache(4096)
def _serialized(settings: Settings) -> bytes:
    put_choices(message := pb.Settings(), choices_of(settings))
    return message.SerializeToString()


def take_settings(message: pb.Settings) -> Settings:
    """Read the complete settings that a server wrote."""
    fields = _settings_fields(message)
    fields.setdefault("axes", None)
    return Settings(**fields)


def _settings_fields(message: pb.Settings) -> dict[str, Any]:
    fields = {field.name: value for field, value in message.ListFields()}
    if "channels" in fields:
        fields["channels"] = tuple(message.channels.sizes)
    if "axes" in fields:
        fields["axes"] = tuple(message.axes.kept)
    if "averaging" in fields:
        if message.averaging not in _AVERAGING_NAMES:
            raise invalid("averaging", "a value of the enum", message.averaging)
        fields["averaging"] = _AVERAGING_NAMES[message.averaging]
    return fields


def fields_of(state: State) -> Fields:
    return {field.name: getattr(state, field.name) for field in dataclasses.fields(State)}


def put_fields(writer: Writer, message: pb.State, fields: Fields) -> None:
    for name, value in fields.items():
        if name in VECTORS:
            writer.put(getattr(message, name), as_array(name, value))
        elif name == "count":
            put_count(writer, message.count, value)
        elif name == "primed":
            message.primed = bool(value)
        else:
            setattr(message, name, checks.count(name, value, ()))


def take_fields(reader: Reader, message: pb.State) -> Fields:
    """Read the fields that are set, except the version, which no caller may assign."""
    fields = {field.name: value for field, value in message.ListFields()}
    fields.pop("version", None)
    for name in fields.keys() & VECTORS:
        fields[name] = reader.take(name, fields[name])
    if "count" in fields:
        fields["count"] = take_count(reader, message.count, tuple(message.count.per_channel.shape))
    return fields


def put_summary(writer: Writer, message: pb.Session, record: Record) -> None:
    """Write a session without its four vectors."""
    state = record.state
    message.model, message.layer, message.id = record.model, record.layer, record.id
    message.frozen, message.written_at = record.frozen, record.written_at
    message.epoch, message.epsilon_assumed = record.epoch, record.epsilon_assumed
    message.settings.MergeFromString(_serialized(record.settings))
    put_count(writer, message.state.count, state.count)
    message.state.batches, message.state.version = state.batches, state.version
    message.state.primed = state.primed


def put_record(writer: Writer, message: pb.Session, record: Record) -> None:
    put_summary(writer, message, record)
    for name in VECTORS:
        writer.put(getattr(message.state, name), getattr(record.state, name))


def take_record(reader: Reader, message: pb.Session, vectors: Fields | None = None) -> Record:
    """Read a session, whose vectors are in `message` unless they are given."""
    fields = take_fields(reader, message.state) | (vectors or {})
    return Record(
        message.model,
        message.layer,
        message.id,
        take_settings(message.settings),
        State(**fields, version=message.state.version),
        message.frozen,
        message.written_at,
        message.epoch,
        message.epsilon_assumed,
    )
