"""Backing up every model and snapshot through a running server, and bringing them back.

A backup is a zip file with one member for each model or snapshot: a ModelRef and then its Sessions,
each a length-prefixed bnserve.v1 message. It does not depend on the kind of store.
"""

import contextlib
import io
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf import proto
from google.protobuf.message import DecodeError

from bnserve.calls import models
from bnserve.checkpoints import Layer
from bnserve.files import replacing
from bnserve.handles import ClientHandle
from bnserve.results import ModelSummary
from bnserve.transport.call import Plan
from bnserve.transport.endpoint import File
from bnserve_kernels.errors import Conflict, InvalidArgument, NotFound
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE, NO_ATTACHMENTS
from bnserve_protos.wire.values import Record

Progress = Callable[[int, int], object]
"""Told how many models and snapshots are done, and of how many."""

_MARK = b"bnserve backup, format 1, %d members"
"""With the count, since no checksum covers a zip file's list of its members."""


def backup(
    self: ClientHandle, path: File, *, progress: Progress = lambda done, total: None
) -> Plan[list[ModelSummary]]:
    """Write every model and snapshot to one file. Each is as of one instant."""
    listed, written = (yield from models.all_models(self)), []
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for index, entry in enumerate(listed):
            ref = pb.ModelRef(model=entry.model, snapshot=entry.snapshot or "")
            with contextlib.suppress(NotFound):  # Deleted since the listing.
                records = yield from models.records(self, ref)
                archive.writestr(f"{index}.pb", _pack(ref, records))
                written.append(_summary(ref, records))
            progress(index + 1, len(listed))
        archive.comment = _MARK % len(written)
    return written


def recover(
    self: ClientHandle,
    path: File,
    *,
    overwrite: bool = False,
    progress: Progress = lambda done, total: None,
) -> Plan[list[ModelSummary]]:
    """Bring back all of a backup, or nothing if the file is damaged or a model is in the way.

    Sessions keep their versions and get new ids, so clients must open them again.
    """
    contents = [_summary(ref, records) for ref, records in _read(path)]
    if not overwrite:
        present = {(entry.model, entry.snapshot) for entry in (yield from models.all_models(self))}
        if clashes := sorted(
            {entry.model for entry in contents if (entry.model, entry.snapshot) in present}
        ):
            raise Conflict(
                f"{len(clashes)} of the backup's models exist already, {clashes[0]!r} among them: "
                "recover with overwrite to replace them",
                "MODEL_EXISTS",
            )
    for done, (ref, records) in enumerate(_read(path), start=1):
        layers = (
            Layer(
                record.layer,
                values.choices_of(record.settings),
                values.fields_of(record.state),
                record.frozen,
            )
            for record in records
        )
        yield from models.set_layers(self, ref, layers, replace=True, request_id=None)
        progress(done, len(contents))
    return contents


def _pack(ref: pb.ModelRef, records: list[Record]) -> bytes:
    member = io.BytesIO()
    proto.serialize_length_prefixed(ref, member)
    for record in records:
        session = pb.Session()
        values.put_record(INLINE, session, record)
        proto.serialize_length_prefixed(session, member)
    return member.getvalue()


def _read(path: File) -> Iterator[tuple[pb.ModelRef, list[Record]]]:
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            if archive.comment != (mark := _MARK % len(archive.infolist())):
                raise ValueError(f"it is marked {archive.comment[:60]!r}, not {mark!r}")
            for entry in archive.infolist():
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("it has a compressed member")
                member, records = io.BytesIO(archive.read(entry)), []
                ref = proto.parse_length_prefixed(pb.ModelRef, member) or pb.ModelRef()
                while session := proto.parse_length_prefixed(pb.Session, member):
                    records.append(values.take_record(NO_ATTACHMENTS, session))
                yield ref, records
    except (
        OSError,
        ValueError,
        TypeError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        DecodeError,
    ) as error:
        raise InvalidArgument(f"cannot read {path} as a bnserve backup: {error}") from None


def _summary(ref: pb.ModelRef, records: list[Record]) -> ModelSummary:
    return ModelSummary(ref.model, ref.snapshot or None, len(records))
