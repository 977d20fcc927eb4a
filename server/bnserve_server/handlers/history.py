"""GetHistory and Undo."""

from bnserve_kernels.errors import FailedPrecondition, NotFound
from bnserve_protos import v1 as pb
from bnserve_server import limits
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import models, writing
from bnserve_server.services import Services
from bnserve_server.state.history import FREEZES, write_layers
from bnserve_server.store.transaction import Transaction


async def get_history(
    services: Services,
    call: CallContext,
    request: pb.GetHistoryRequest,
    response: pb.GetHistoryResponse,
) -> None:
    model = limits.name(services.config, "model", request.model)
    entries = await services.store.read(lambda transaction: transaction.history.entries(model))
    await call.admit_reply(sum(entry.ByteSize() for entry in entries))
    response.entries.extend(entries)


async def undo(
    services: Services, call: CallContext, request: pb.UndoRequest, response: pb.UndoResponse
) -> Later:
    """Make an entry's layers what they were before it, in a replacement of its own."""
    model = limits.name(services.config, "model", request.model)

    def take_back(transaction: Transaction) -> pb.UndoResponse:
        entry = _chosen(request, transaction.history.entries(model))
        discarded = transaction.history.discarded(entry.id) if entry.kept else None
        if discarded is None:
            raise FailedPrecondition(
                f"what history entry {entry.id} discarded was not kept, as there was no room for "
                "it (--max-history-bytes)",
                "NOT_KEPT",
            )
        place = model, entry.snapshot
        before = transaction.layers(*place)
        written = {
            layer: models.copied(transaction, place, before.get(layer), original)
            for layer, original in discarded.items()
            if original
        }
        # What was damaged cannot come back, so the layer that took its place stays.
        gone = set(before if entry.snapshot else entry.layers) - discarded.keys()
        after = {layer: old for layer, old in before.items() if layer not in gone} | written
        write_layers(transaction, call.caller, "undo", place, before, after, undoes=entry.id)
        entry.undone = True
        return models.with_summaries(pb.UndoResponse(entry=entry), written)

    return writing.once(services, call, request, response, (model, ""), take_back)


def _chosen(request: pb.UndoRequest, entries: list[pb.HistoryEntry]) -> pb.HistoryEntry:
    """Return the entry that `request` asks to take back."""
    history = f"the history of the model {request.model!r}"
    if not request.HasField("entry"):
        for entry in entries:
            if not (entry.undone or entry.undoes or entry.action in FREEZES):
                return entry
        raise FailedPrecondition(f"{history} has no replacement left to undo", "NOTHING_TO_UNDO")
    named = next((entry for entry in entries if entry.id == request.entry), None)
    if named is None:
        raise NotFound(f"{history} has no entry {request.entry}", "NO_ENTRY")
    if named.undone or named.action in FREEZES:
        problem = "has been undone already" if named.undone else "discarded nothing"
        raise FailedPrecondition(f"history entry {named.id} {problem}", "NOTHING_TO_UNDO")
    return named
