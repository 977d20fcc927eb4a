"""What the writes to sessions and models have in common."""

import copy
import math
import secrets
from collections.abc import Callable, Collection

import numpy as np
from google.protobuf.message import Message

from bnserve_kernels import conventions, running
from bnserve_kernels.conventions import Choices
from bnserve_kernels.errors import Conflict, FailedPrecondition, ResourceExhausted
from bnserve_kernels.running import Fields
from bnserve_protos import v1 as pb
from bnserve_protos.wire.values import Record
from bnserve_server import limits
from bnserve_server.context import CallContext, Later
from bnserve_server.services import Services
from bnserve_server.state import receipts
from bnserve_server.store import rows
from bnserve_server.store.cache import Name
from bnserve_server.store.transaction import Transaction

Write = (
    pb.CreateSessionRequest
    | pb.UpdateSessionRequest
    | pb.DeleteSessionRequest
    | pb.SetModelRequest
    | pb.CopyModelRequest
    | pb.DeleteModelRequest
    | pb.UpdateModelRequest
    | pb.MergeModelsRequest
    | pb.UndoRequest
    | pb.ObserveManyRequest
)

BYTES_A_CHANNEL = 96
"""The memory for a new state, and for its copies on the way into the store."""
_BULKY_BYTES = 1024


def once(
    services: Services,
    call: CallContext,
    request: Write,
    response: Message,
    name: Name,
    act: Callable[[Transaction], Message],
    also: Collection[str] = (),
) -> Later:
    """Queue `act`, which makes the response. A retry gets the stored response instead.

    `name` has an empty layer for a model-wide write, and `also` lists other models that it reads.
    """
    write = services.receipts.identify(
        call, name, request.request_id, lambda: digest_of(call, request)
    )

    def run(transaction: Transaction) -> bytes:
        if receipt := write.find_receipt(transaction):
            return receipt.answer or receipts.whole_answer(receipt)
        answer = act(transaction).SerializeToString()
        write.record(transaction, *((b"", answer) if len(answer) > _BULKY_BYTES else (answer,)))
        return answer

    committed = services.receipts.submit(write, run, (name[0], *also))

    async def finish() -> None:
        response.MergeFromString(await call.committed(committed))

    return finish


def digest_of(call: CallContext, request: Write) -> bytes:
    asked = copy.deepcopy(request)
    if hasattr(asked, "session"):
        asked.session.ClearField("min_version")  # It rises between a write and its replay.
    if isinstance(asked, pb.SetModelRequest):
        asked.ClearField("action")  # It is only a label.
    serialized = asked.SerializeToString(deterministic=True)
    return receipts.digest(asked.DESCRIPTOR.name.encode(), serialized, *call.attachments)


def changed(
    transaction: Transaction,
    old: Record,
    choices: Choices,
    fields: Fields,
    *,
    reset: bool = False,
    frozen: bool | None = None,
) -> Record:
    """Return the next version of a session: reconfigured, then reset, then given `fields`."""
    agreeing(old, {name: choices[name] for name in choices.keys() & {"convention", "channels"}})
    was, settings = old.settings, conventions.change(old.settings, choices)
    state = running.reset(old.state) if reset else running.reconfigured(old.state, was, settings)
    state = running.assign(state, settings, fields)
    if settings.averaging == "pooled" != was.averaging and state.primed and not np.any(state.count):
        raise FailedPrecondition(
            "pooled averaging would drop the session's statistics, whose count is 0: "
            "set their count, or reset them"
        )
    new = transaction.successor(old, state)
    new.settings, new.frozen = settings, old.frozen if frozen is None else frozen
    new.epsilon_assumed &= "epsilon" not in choices
    new.epoch += (
        reset
        or bool(fields.keys() - {"scale", "bias"})
        or (settings.averaging, settings.unbiased) != (was.averaging, was.unbiased)
        or new.frozen != old.frozen
    )
    return new


def new_session(
    services: Services, transaction: Transaction, name: Name, choices: Choices
) -> Record:
    settings = conventions.create(choices)
    limits.channels(services.config, settings.channels)
    # A recovery sends the whole state, on top of what the write itself takes.
    channels = math.prod(settings.channels)
    if (needed := BYTES_A_CHANNEL * channels + rows.size_of_row(32 * channels)) > services.room:
        raise ResourceExhausted(
            f"a session of {channels} channels needs {needed} bytes to be recovered, and the "
            f"server's memory budget of {services.budget.total} (--memory-budget) allows "
            f"{services.room}",
            "MEMORY_BUDGET",
        )
    state = running.initial(settings.channels)
    return Record(*name, new_id(), settings, state, written_at=transaction.now)


def new_id() -> str:
    return secrets.token_hex(12)


def agreeing(session: Record, choices: Choices) -> Record:
    """Return `session`, or raise `Conflict` if `choices` contradict its settings."""
    if differences := conventions.differences(session.settings, choices):
        raise Conflict(
            f"the session {session.model!r}/{session.layer!r} exists, and its "
            + ", its ".join(differences),
            "SETTINGS_DIFFER",
        )
    return session
