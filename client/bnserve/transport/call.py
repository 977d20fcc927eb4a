"""One request on its way to a server, and the answer that comes back."""

import threading
from collections.abc import Callable, Generator, Sequence
from typing import ParamSpec, Protocol, TypeAlias, TypeVar

import numpy as np

from bnserve.transport.tracing import add_trace_context
from bnserve_kernels import checks, layout
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import DeadlineExceeded, Error
from bnserve_protos import v1 as pb
from bnserve_protos.wire.tensors import INLINE_BYTES, Reader, Spec, StreamWriter

P = ParamSpec("P")
T = TypeVar("T")


class Answer(Reader):
    """The server's reply to a `Call`, with its attached tensors."""

    __slots__ = ("reply",)

    def __init__(self, reply: pb.Reply, attachments: Sequence[Array]) -> None:
        self.reply, self.attachments = reply, attachments

    def output(self, message: pb.Tensor, spec: Spec, out: Array | None) -> Array:
        """Return y or dx, in `out` if there is one. Only now may an input be overwritten."""
        array = self.take("output", message, spec)
        if out is None:
            return array
        if not np.may_share_memory(array, out):
            np.copyto(out, array)
        return out


class Target(Protocol):
    """What a driver hands a call to: a connection, or something in this process to wait for."""

    def submit(self, call: "Call", deadline: float = 0.0) -> None:
        """Start `call`. Its `notify` runs, on any thread, once it has an `outcome`."""

    def abandon(self, call: "Call") -> None:
        """Note that nobody will take the outcome of `call`."""

    def time_out(self, call: "Call") -> Error:
        """Give up on `call`, and return the error to raise."""


class Call(StreamWriter):
    """A request message with its attached tensors, and what is needed to send it again."""

    __slots__ = (
        "body",
        "extra_seconds",
        "first_sent",
        "id",
        "inlined",
        "inputs",
        "is_write",
        "message",
        "notify",
        "out_bytes",
        "outcome",
        "output",
        "receipt_bytes",
        "reusable_input",
        "target",
    )

    body: bytes
    """The message, serialized."""
    notify: Callable[[], object]
    outcome: Answer | Exception

    def __init__(self, target: Target | None = None, extra_seconds: float = 0.0) -> None:
        self.message = pb.Call()
        add_trace_context(self.message)
        self.inputs: list[tuple[Array, Spec]] = []
        """The attachments, which are read again if the call must be sent again."""
        self.output: Spec | None = None
        self.out_bytes: Array | None = None
        """The bytes of the caller's `out`, if the output can go straight there."""
        self.reusable_input: int | None = None
        """The input whose copy in shared memory the output may be written over."""
        self.extra_seconds = extra_seconds
        """Seconds that the server may rightly take, beyond the client's timeout."""
        self.target = target
        """Takes the call in place of the client's connection."""
        self.is_write = False
        self.first_sent = 0.0
        self.receipt_bytes = 0
        """Roughly the bytes that the server stores to answer a retry, until the call is settled."""
        self.id = self.inlined = 0

    @property
    def nbytes(self) -> int:
        return self.inlined + sum(spec.nbytes for _, spec in self.inputs)

    def attach(self, array: Array, spec: Spec) -> int:
        self.inputs.append((array, spec))
        return len(self.inputs) - 1

    def expect(self, output: Spec, out: Array | None, *inputs: Array, reuse: bool = True) -> None:
        """Declare the output, once every input is put.

        `out` must not overwrite `inputs` early. With `reuse`, the server may write the output over
        its copy of the last input.
        """
        if out is not None:
            checks.out(out, output.shape, output.dtype)
        if output.nbytes <= INLINE_BYTES:
            return
        self.output = output
        if reuse and self.inputs and self.inputs[-1][1].matches(output):
            self.reusable_input = len(self.inputs) - 1
        if out is not None and layout.fits(out, output.dtype, output.order):
            others = [*inputs, *(array for array, _ in self.inputs)]
            if not any(np.may_share_memory(out, array) for array in others):
                self.out_bytes = output.raw(out)


Plan: TypeAlias = Generator[Call, Answer, T]
"""A client method with no I/O of its own: it yields calls, and gets their answers or errors."""

DONE = Answer(pb.Reply(), ())
"""The outcome of a call that has no reply to give."""


def offload(work: Callable[[], T]) -> Plan[T]:
    """Run blocking `work` within a plan. The async client runs it on another thread."""
    results: list[T] = []
    yield Call(_Worker(lambda: results.append(work())), 1e6)
    return results.pop()


class _Worker:
    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work

    def submit(self, call: Call, deadline: float = 0.0) -> None:
        if deadline:
            self._run(call)
        else:
            threading.Thread(target=self._run, args=(call,), name="bnserve-work").start()

    def abandon(self, call: Call) -> None:
        pass

    def time_out(self, call: Call) -> Error:
        return DeadlineExceeded("work in this process did not finish")

    def _run(self, call: Call) -> None:
        try:
            self._work()
            call.outcome = DONE
        except Exception as error:
            call.outcome = error
        call.notify()
