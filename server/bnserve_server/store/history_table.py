"""The table of history: an entry for each replacement, with the layers that it discarded."""

import zlib
from collections.abc import Mapping

from google.protobuf.message import DecodeError

from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE, NO_ATTACHMENTS
from bnserve_protos.wire.values import Record
from bnserve_server.config import Config
from bnserve_server.store import rows
from bnserve_server.store.database import Database

_ROW_BYTES = 128
"""What a row takes beyond its entry and layers, with its places in the indexes."""
_MOST_KEPT_BYTES = 768 << 20
"""Both databases refuse a value of 1 GB."""
_ROWS_PER_TRIM = 256


class HistoryTable:
    """The history as one transaction sees it, held to `max_history` and `max_history_bytes`."""

    def __init__(self, database: Database, config: Config) -> None:
        self._execute, self._config = database.execute, config

    def add(
        self, model: str, entry: pb.HistoryEntry, discarded: Mapping[str, Record | None] | None
    ) -> None:
        """Give `entry` its id and store it, with `discarded` unless that is too large to keep."""
        # This also locks the row of totals, so that replicas add and trim in turn.
        self._execute("UPDATE bnserve_store SET last_entry = last_entry + 1")
        [(entry.id, total)] = self._execute("SELECT last_entry, history_bytes FROM bnserve_store")
        room = min(self._config.max_history_bytes // 4, _MOST_KEPT_BYTES)
        layers = b""
        if discarded is not None and sum(map(rows.size_of, discarded.values())) < room:
            entry.kept, layers = True, _encode(discarded)
        message = entry.SerializeToString()
        nbytes = _ROW_BYTES + 2 * len(model.encode()) + len(message) + len(layers)
        self._execute(
            "INSERT INTO bnserve_history VALUES (?, ?, ?, ?, ?, ?)",
            [entry.id, model, nbytes, message, zlib.crc32(layers), layers],
        )
        total = self._trim_store(total + nbytes - self._trim_model(model))
        self._execute("UPDATE bnserve_store SET history_bytes = ?", [total])

    def entries(self, model: str) -> list[pb.HistoryEntry]:
        """Return a model's entries, the newest first."""
        sql = "SELECT entry FROM bnserve_history WHERE model = ? ORDER BY id DESC"
        try:
            entries = [pb.HistoryEntry.FromString(row[0]) for row in self._execute(sql, [model])]
        except DecodeError:
            raise rows.Damaged(f"the stored history of the model {model!r} is damaged") from None
        undone = set()
        for entry in entries:
            entry.undone = entry.id in undone
            if not entry.undone:
                undone.add(entry.undoes)
        return entries

    def discarded(self, id: int) -> dict[str, Record | None] | None:
        """Return the layers that an entry has kept, or None if the entry has gone meanwhile."""
        found = self._execute("SELECT checksum, layers FROM bnserve_history WHERE id = ?", [id])
        if not found:
            return None
        [(checksum, layers)] = found
        if zlib.crc32(layers) != checksum:
            raise rows.Damaged(f"the layers that history entry {id} has kept are damaged")
        message = pb.GetModelResponse.FromString(layers)
        sound = {each.layer: values.take_record(NO_ATTACHMENTS, each) for each in message.sessions}
        return dict.fromkeys(message.damaged) | sound

    def _trim_model(self, model: str) -> int:
        """Delete the model's entries beyond the newest `max_history`, and return their bytes."""
        sql = "SELECT id, bytes FROM bnserve_history WHERE model = ? ORDER BY id"
        excess = self._execute(sql, [model])[: -self._config.max_history]
        if excess:
            delete = "DELETE FROM bnserve_history WHERE model = ? AND id <= ?"
            self._execute(delete, [model, excess[-1][0]])
        return sum(nbytes for _, nbytes in excess)

    def _trim_store(self, total: int) -> int:
        """Delete the oldest entries until `total` fits `max_history_bytes`, and return the rest."""
        limit, sql = self._config.max_history_bytes, "SELECT id, bytes FROM bnserve_history"
        while total > limit:
            if not (oldest := self._execute(f"{sql} ORDER BY id LIMIT {_ROWS_PER_TRIM}")):
                return 0
            while oldest and total > limit:
                last, nbytes = oldest.pop(0)
                total -= nbytes
            self._execute("DELETE FROM bnserve_history WHERE id <= ?", [last])
        return total


def _encode(layers: Mapping[str, Record | None]) -> bytes:
    message = pb.GetModelResponse()
    for layer, session in layers.items():
        if session:
            values.put_record(INLINE, message.sessions.add(), session)
        else:
            message.damaged.append(layer)
    return message.SerializeToString()
