"""Listing sessions and models, a page at a time."""

from collections.abc import Sequence

from bnserve_kernels.errors import invalid
from bnserve_protos import v1 as pb
from bnserve_server import limits
from bnserve_server.callers import Scope
from bnserve_server.context import CallContext
from bnserve_server.handlers.models import place_of
from bnserve_server.services import Services
from bnserve_server.store import rows
from bnserve_server.store.database import Row

_PAGE_SIZE = 1000


async def list_sessions(
    services: Services,
    call: CallContext,
    request: pb.ListSessionsRequest,
    response: pb.ListSessionsResponse,
) -> None:
    place = place_of(services, request.model) if request.HasField("model") else None
    after, size = _page(request)
    found = await services.store.read(
        lambda transaction: transaction.summaries(place, call.caller.scope, after, size + 1)
    )
    response.sessions.extend(rows.decode_summary(*row) for row in found[:size])
    response.next_page_token = _token(found, size)


async def list_models(
    services: Services,
    call: CallContext,
    request: pb.ListModelsRequest,
    response: pb.ListModelsResponse,
) -> None:
    scope = call.caller.scope
    if request.model:
        scope = Scope(frozenset([limits.name(services.config, "model", request.model)]), ())
    after, size = _page(request)
    found = await services.store.read(
        lambda transaction: transaction.models(scope, after, size + 1)
    )
    for model, snapshot, layers in found[:size]:
        response.models.add(ref=pb.ModelRef(model=model, snapshot=snapshot), layers=layers)
    response.next_page_token = _token(found, size)


def _page(request: pb.ListSessionsRequest | pb.ListModelsRequest) -> tuple[Sequence[str], int]:
    """Return the two names after which the page starts, and its size."""
    if request.page_size < 0:
        raise invalid("page_size", "a number ≥ 0", request.page_size)
    after = (request.page_token or "\0").split("\0")
    if len(after) != 2:
        raise invalid("page_token", "the token of an earlier page", repr(request.page_token))
    return after, min(request.page_size or _PAGE_SIZE, _PAGE_SIZE)


def _token(found: list[Row], size: int) -> str:
    return "\0".join(found[size - 1][:2]) if len(found) > size else ""
