"""Running plans: the only part of a call that differs between the blocking and async clients."""

from typing import Protocol, TypeVar

from bnserve.transport.call import Answer, Call, Plan, T
from bnserve.transport.connection import Connection


class Connected(Protocol):
    @property
    def connection(self) -> Connection: ...


Handle = TypeVar("Handle", bound=Connected)


def resume(plan: Plan[T], call: Call) -> Call:
    """Hand a plan its call's outcome. Like `send`, this ends in StopIteration."""
    outcome = call.outcome
    # An error's traceback holds the call, and a cycle between them would hold its tensors.
    del call.outcome
    try:
        return plan.send(outcome) if isinstance(outcome, Answer) else plan.throw(outcome)
    finally:
        del outcome
