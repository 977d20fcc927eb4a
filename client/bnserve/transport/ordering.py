"""Which calls may pass a bulky one, on a second connection, without changing any result."""

from collections.abc import Collection

from bnserve.transport.call import Call

Scope = tuple[str, ...] | None
"""What a call reads or writes: (model, layer), (model,), () for anything, or None for nothing."""

_BULKY_BYTES = 16 << 20
_QUICK_BYTES = 4 << 20
_STATELESS = frozenset(("forward", "backward", "moments", "moments_backward"))


def is_bulky(call: Call) -> bool:
    """Whether a call takes longer than opening a second connection does."""
    return call.nbytes >= _BULKY_BYTES


def is_small(call: Call) -> bool:
    """Whether an event loop can move a call's tensors without being held up."""
    return not call.inputs or call.nbytes <= _QUICK_BYTES


def should_pass(call: Call, ahead: Collection[Call], passed: Collection[Call]) -> bool:
    """Whether `call` goes with those that have `passed`, and not behind those `ahead`."""
    scope = _scope(call)
    if any(_overlap(scope, _scope(other)) for other in ahead):
        return False
    if any(_overlap(scope, _scope(other)) for other in passed):
        return True
    return not is_bulky(call) and any(map(is_bulky, ahead))


def _scope(call: Call) -> Scope:
    field = call.message.WhichOneof("request") or "open"
    request = getattr(call.message, field)
    if hasattr(request, "session") and request.HasField("session"):
        return request.session.model, request.session.layer or "default"
    if field in ("get_model", "set_model", "delete_model"):
        return (request.model.model,)
    return None if field in _STATELESS else ()


def _overlap(one: Scope, other: Scope) -> bool:
    if one is None or other is None:
        return False
    return one[: len(other)] == other[: len(one)]
