"""What the writes to sessions and models have in common."""

import copy
import secrets
from collections.abc import Callable, Collection

from google.protobuf.message import Message

from bnserve_kernels import conventions, running
from bnserve_kernels.conventions import Choices
from bnserve_kernels.errors import Conflict
from bnserve_protos import v1 as pb
from bnserve_protos.wire.values import Record
from bnserve_server import limits, receipts
from bnserve_server.core import Core
from bnserve_server.exchange import Exchange, Later
from bnserve_server.sessions import Name
from bnserve_server.store.transaction import Transaction

Write = (
    pb.CreateSessionRequest
    | pb.UpdateSessionRequest
    | pb.DeleteSessionRequest
    | pb.SetModelRequest
    | pb.CopyModelRequest
    | pb.DeleteModelRequest
)

BYTES_A_CHANNEL = 96
"""A new state, and its copies on the way into the store."""


def once(
    core: Core,
    call: Exchange,
    request: Write,
    response: Message,
    name: Name,
    act: Callable[[Transaction], Message],
    also: Collection[str] = (),
) -> Later:
    """Queue `act`, which makes the response, unless this request has been answered before.

    `name` has an empty layer for a model-wide write, and `also` lists other models that it reads.
    """
    key = receipts.key(core.config, *name, request.request_id)
    attachments, asked = call.attachments, copy.deepcopy(request)
    if hasattr(asked, "session"):
        asked.session.ClearField("min_version")  # It rises between a write and its replay.

    def write(transaction: Transaction) -> bytes:
        serialized = asked.SerializeToString(deterministic=True)
        digest = receipts.digest(asked.DESCRIPTOR.name.encode(), serialized, *attachments)
        answer = receipts.recall(transaction, key, digest)
        if answer is None:
            answer = act(transaction).SerializeToString()
            transaction.add_receipt(key, digest, answer)
        return answer

    committed = core.store.write(write, (name[0], *also), key)

    async def finish() -> None:
        response.MergeFromString(await call.committed(committed))

    return finish


def new_session(core: Core, transaction: Transaction, name: Name, choices: Choices) -> Record:
    settings = conventions.create(choices)
    limits.channels(core.config, settings.channels)
    state = running.initial(settings.channels)
    return Record(*name, new_id(), settings, state, written_at=transaction.now)


def new_id() -> str:
    return secrets.token_hex(12)


def agreeing(session: Record, choices: Choices) -> Record:
    """`session`, provided that `choices` do not contradict it."""
    if differences := conventions.differences(session.settings, choices):
        raise Conflict(
            f"the session {session.model!r}/{session.layer!r} exists, and its "
            + ", its ".join(differences),
            "SETTINGS_DIFFER",
        )
    return session
