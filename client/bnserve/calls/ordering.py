"""Putting a call after the batches that the same client's converted nets have yet to send."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from bnserve.handles import ClientHandle, ModelHandle, SessionHandle
from bnserve.transport.call import Plan

P = ParamSpec("P")
T = TypeVar("T")
Handle = TypeVar("Handle", bound=ClientHandle | ModelHandle | SessionHandle)


def after_nets(
    plan: Callable[Concatenate[Handle, P], Plan[T]],
) -> Callable[Concatenate[Handle, P], Plan[T]]:
    """Make a call wait for those batches first, so that a snapshot, say, holds the last step."""

    @functools.wraps(plan)
    def ordered(self: Handle, /, *args: P.args, **kwargs: P.kwargs) -> Plan[T]:
        client = self if isinstance(self, ClientHandle) else self.client
        yield from client.queue.settle(self.model if isinstance(self, SessionHandle) else None)
        return (yield from plan(self, *args, **kwargs))

    return ordered
