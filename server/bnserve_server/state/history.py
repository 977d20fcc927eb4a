"""The one way to create, set and delete layers. It records each replacement in the same commit.

Updates from batches do not pass through here, and so pay nothing for history.
"""

import functools
import logging
from collections.abc import Mapping

from bnserve_protos import v1 as pb
from bnserve_protos.wire.values import Record
from bnserve_server.callers import Caller
from bnserve_server.observability.logs import log
from bnserve_server.store.transaction import LIVE, Transaction

Place = tuple[str, str]
"""(model, snapshot)."""
Stored = Mapping[str, Record | None]
"""Layers as the store has them. A damaged one is None, and may only be replaced or deleted."""

FREEZES = "freeze", "unfreeze"
"""The actions that are recorded although they discard nothing."""


def write_layers(
    transaction: Transaction,
    caller: Caller,
    action: str,
    place: Place,
    before: Stored,
    after: Stored,
    undoes: int = 0,
) -> None:
    """Turn the layers `before`, which have been read, into `after`. For a snapshot, give all."""
    model, snapshot = place
    changed = [layer for layer in before if layer not in after]
    changed += (layer for layer in after if before.get(layer) is not after[layer])
    snapshots = (snapshot != LIVE) * (bool(after) - bool(before))
    transaction.put({(*place, layer): after.get(layer) for layer in changed}, snapshots, caller)
    if not undoes and not any(_is_replaced(layer, place, before, after) for layer in changed):
        return
    entry = pb.HistoryEntry(
        time=transaction.now,
        caller=caller.name,
        action=action,
        layers=sorted(changed),
        snapshot=snapshot,
        undoes=undoes,
    )
    # A snapshot stands for one instant, so it comes back whole.
    discarded = before if snapshot else {layer: before[layer] for layer in before.keys() & changed}
    transaction.history.add(model, entry, None if action in FREEZES else discarded)
    transaction.on_commit.append(functools.partial(_log, model, entry))


def _is_replaced(layer: str, place: Place, before: Stored, after: Stored) -> bool:
    """Say whether a layer lost its statistics or its epoch, or began with given statistics."""
    old, new = before.get(layer), after.get(layer)
    if layer not in before:
        return place[1] == LIVE and new is not None and new.state.primed
    return not (old and new and (old.id, old.epoch) == (new.id, new.epoch))


def _log(model: str, entry: pb.HistoryEntry) -> None:
    log(
        logging.INFO,
        "model changed",
        caller=entry.caller,
        action=entry.action,
        model=model,
        snapshot=entry.snapshot,
        layers=len(entry.layers),
        entry=entry.id,
        kept=entry.kept,
    )
