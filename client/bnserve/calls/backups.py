"""Backing up every model and snapshot through a running server, and bringing them back.

A backup is a zip file with one member for each model or snapshot: a ModelRef and then its Sessions,
each a length-prefixed bnserve.v1 message. It does not depend on the kind of store.
"""

import contextlib
import functools
import io
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import numpy as np
from google.protobuf import proto
from google.protobuf.message import DecodeError

from bnserve.calls import models
from bnserve.calls.requests import after_nets
from bnserve.checkpoints import Layer
from bnserve.files import replacing
from bnserve.handles import ClientHandle
from bnserve.results import ModelSummary
from bnserve.transport.call import Call, Plan, offload
from bnserve.transport.endpoint import File
from bnserve_kernels.errors import Conflict, Error, InvalidArgument, NotFound, ResourceExhausted
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE, NO_ATTACHMENTS
from bnserve_protos.wire.values import Record

Progress = Callable[[int, int], object]
"""Told how many models and snapshots are done, and of how many."""

_MARK = b"bnserve backup, format 1, %d members"
"""With the count, since no checksum covers a zip file's list of its members."""
_TOO_LARGE = ("MEMORY_BUDGET", "MAX_MESSAGE_BYTES")
"""The reasons for a refusal that a smaller call may escape."""


@after_nets
def backup(
    self: ClientHandle,
    path: File,
    *,
    overwrite: bool = False,
    progress: Progress = lambda done, total: None,
) -> Plan[list[ModelSummary]]:
    """Write every model and snapshot to one file, which only its owner may read.

    Each is as of one instant, if it fits in the server's memory budget. A layer that is damaged
    in the store is left out, with a warning.
    """
    written, omissions = [], []
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(replacing(path, overwrite=overwrite, private=True))
        archive = stack.enter_context(contextlib.closing(_Archive(file)))
        listed = yield from models.all_models(self)
        for done, entry in enumerate(listed, start=1):
            ref = pb.ModelRef(model=entry.model, snapshot=entry.snapshot or "")
            records, damaged = yield from _fetch(ref)
            if records:
                yield from offload(functools.partial(archive.add, ref, records))
                written.append(_summary(ref, records))
            omissions += [f"the layer {layer!r} of {_words(ref)}" for layer in damaged]
            progress(done, len(listed))
        yield from offload(stack.pop_all().close)
    for omission in omissions:
        warnings.warn(f"{omission} is damaged in the store, and is not in {path}", stacklevel=5)
    return written


@after_nets
def recover(
    self: ClientHandle,
    path: File,
    *,
    overwrite: bool = False,
    progress: Progress = lambda done, total: None,
) -> Plan[list[ModelSummary]]:
    """Bring back all of a backup, or nothing if the file is damaged or a model is in the way.

    A recovery that was cut short may be run again. Sessions keep their versions and get new ids,
    so clients must open them again.
    """
    present = {(entry.model, entry.snapshot) for entry in (yield from models.all_models(self))}
    contents: list[ModelSummary] = []
    recovered: dict[ModelSummary, set[str]] = {}
    members = _read(path)
    while member := (yield from offload(lambda: next(members, None))):
        contents.append(entry := _summary(*member))
        if not overwrite and (entry.model, entry.snapshot) in present:
            recovered[entry] = yield from _recovered_layers(*member)

    members = _read(path)
    for done, entry in enumerate(contents, start=1):
        ref, records = yield from offload(lambda: next(members))
        layers = [_layer(one) for one in records if one.layer not in recovered.get(entry, ())]
        try:
            yield from _store(self, ref, layers, replace=overwrite)
        except Error as error:
            raise type(error)(f"cannot recover {_words(ref)}: {error}", error.reason) from None
        progress(done, len(contents))
    return contents


def contents_of(path: File) -> list[ModelSummary]:
    """List the models and snapshots in a backup."""
    return [_summary(*member) for member in _read(path)]


def _fetch(ref: pb.ModelRef) -> Plan[tuple[list[Record], list[str]]]:
    """Return a model's sound layers, and the names of the damaged ones."""
    records: list[Record] = []
    damaged: list[str] = []
    token = ""
    with contextlib.suppress(NotFound):  # Deleted since it was listed.
        while True:
            call = Call()
            request = pb.GetModelRequest(model=ref, partial=True, page_token=token)
            call.message.get_model.CopyFrom(request)
            answer = yield call
            page = answer.reply.get_model
            records += (values.take_record(answer, session) for session in page.sessions)
            damaged += page.damaged
            if not (token := page.next_page_token):
                return records, damaged
    return [], []


def _recovered_layers(ref: pb.ModelRef, records: list[Record]) -> Plan[set[str]]:
    """Return the layers of a model that exists, provided that each is as the backup has it."""
    stored, damaged = yield from _fetch(ref)
    wanted = {record.layer: record for record in records}
    if damaged or not (
        yield from offload(lambda: all(_is_same(one, wanted.get(one.layer)) for one in stored))
    ):
        raise Conflict(
            f"{_words(ref)} exists already, and differs from the backup's: recover with overwrite "
            "(--overwrite) to replace it",
            "MODEL_EXISTS",
        )
    return {record.layer for record in stored}


def _is_same(one: Record, other: Record | None) -> bool:
    if other is None or (one.settings, one.frozen) != (other.settings, other.frozen):
        return False
    fields = values.fields_of(one.state).values(), values.fields_of(other.state).values()
    return all(map(np.array_equal, *fields))


def _store(
    client: ClientHandle, ref: pb.ModelRef, layers: list[Layer], replace: bool
) -> Plan[None]:
    """Write `layers` in one call, or in several if the server has no room for one."""
    most = len(layers)
    while layers:
        try:
            yield from models.set_layers(client, ref, layers[:most], replace, None, "recover")
        except ResourceExhausted as error:
            if error.reason not in _TOO_LARGE or most == 1:
                raise
            most //= 2
        else:
            layers, replace = layers[most:], False


class _Archive:
    """A backup that is being written. Closing it waits for an `add` on another thread."""

    def __init__(self, file: Path) -> None:
        self._zip = zipfile.ZipFile(file, "w")
        self._lock = threading.Lock()

    def add(self, ref: pb.ModelRef, records: list[Record]) -> None:
        name = f"{len(self._zip.infolist())}.pb"
        with self._lock, self._zip.open(name, "w", force_zip64=True) as opened:
            member = cast(io.BytesIO, opened)  # protobuf only writes to it.
            proto.serialize_length_prefixed(ref, member)
            for record in records:
                session = pb.Session()
                values.put_record(INLINE, session, record)
                proto.serialize_length_prefixed(session, member)

    def close(self) -> None:
        with self._lock:
            self._zip.comment = _MARK % len(self._zip.infolist())
            self._zip.close()


def _read(path: File) -> Iterator[tuple[pb.ModelRef, list[Record]]]:
    file = Path(path).expanduser()
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.comment != (mark := _MARK % len(archive.infolist())):
                raise ValueError(f"it is marked {archive.comment[:60]!r}, not {mark!r}")
            size = file.stat().st_size
            for entry in archive.infolist():
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it has a compressed member")
                if (claimed := max(entry.compress_size, entry.file_size)) > size:
                    raise ValueError(f"a member claims {claimed} bytes, and the file has {size}")
                yield _unpack(io.BytesIO(archive.read(entry)))
    except (
        OSError,
        ValueError,
        TypeError,
        EOFError,
        OverflowError,
        RuntimeError,
        zipfile.BadZipFile,
        DecodeError,
    ) as error:
        raise InvalidArgument(f"cannot read {path} as a bnserve backup: {error}") from None


def _unpack(member: io.BytesIO) -> tuple[pb.ModelRef, list[Record]]:
    ref, records = proto.parse_length_prefixed(pb.ModelRef, member) or pb.ModelRef(), []
    while session := proto.parse_length_prefixed(pb.Session, member):
        record = values.take_record(NO_ATTACHMENTS, session)
        if (claimed := record.settings.channels) != (held := record.state.mean.shape):
            raise ValueError(
                f"the layer {record.layer!r} claims {claimed} channels, and has {held}"
            )
        records.append(record)
    return ref, records


def _layer(record: Record) -> Layer:
    choices, fields = values.choices_of(record.settings), values.fields_of(record.state)
    return Layer(record.layer, choices, fields, record.frozen, record.epsilon_assumed)


def _summary(ref: pb.ModelRef, records: list[Record]) -> ModelSummary:
    return ModelSummary(ref.model, ref.snapshot or None, len(records))


def _words(ref: pb.ModelRef) -> str:
    return f"the snapshot {ref.snapshot!r} of " * bool(ref.snapshot) + f"the model {ref.model!r}"
