"""A fuzzer that sends mutated requests to every RPC, unary and streamed, and watches the server."""

import contextlib
import random
from collections import Counter

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from bnserve_protos import v1 as pb
from testing.clients import tensors_in
from testing.faults import mutations, raw
from testing.faults.rpcs import INFERENCE, METHODS
from testing.servers import wait_until

FLAGS = {"memory_budget": "256MiB", "max_channels": 4096, "stall_seconds": 2}
"""Small enough that a mutated size is refused, where a default would have it allocated."""

_CODES = {code.value[0]: code.name for code in grpc.StatusCode}
_EXPECTED_CODES = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "ABORTED", "FAILED_PRECONDITION"}
_EXPECTED_CODES |= {"RESOURCE_EXHAUSTED", "SYNC_TIMEOUT", "RETRY_EXPIRED"}
_CALLS_A_STREAM, _UNARY_AT_ONCE = 40, 10
_HANG_SECONDS = 60


def run(server, messages, seed=0):
    """Fuzz `server` until it has refused `messages`. Return the problems, and a tally of codes."""
    with server.connect() as client, raw.channel(server) as channel:
        bystander = client.session("bystander", channels=3)
        bystander.observe(np.arange(12.0).reshape(4, 3))
        before, fuzzer = repr(bystander.state()), _Fuzzer(channel, random.Random(seed))
        while refused(fuzzer.codes) < messages and server.process.poll() is None:
            fuzzer.send_round()
        problems = fuzzer.problems
        if server.process.poll() is not None:
            return [*problems, "the server died"], fuzzer.codes
        if repr(bystander.state()) != before:
            problems.append("the bystander changed")
        for entry in client.models():
            states = client.model(entry.model).states(snapshot=entry.snapshot).values()
            problems += [f"poisoned: {state}" for state in states if not _is_sound(state)]
    wait_until(lambda: raw.reserved(server) == 0)
    errors = [event for event in server.events() if event["level"] == "error"]
    return problems + [event.get("traceback", str(event)) for event in errors], fuzzer.codes


def refused(codes):
    """Count the refusals among `codes`. A mutated request may still be a valid one."""
    return codes.total() - codes["OK"]


def _is_sound(state):
    vectors = state.mean, state.variance, state.scale, state.bias
    return np.isfinite(vectors).all() and min(np.min(state.variance), np.min(state.count)) >= 0


class _Fuzzer:
    def __init__(self, channel, rng):
        self.problems, self.codes = [], Counter()
        self._channel, self._random = channel, rng
        self._examples = [pb.Call(**fields) for fields in mutations.examples("id")]
        self._repair = next(call for call in self._examples if call.HasField("set_model"))
        self._unary = {method.request: channel.unary_unary(method.path) for method in METHODS}
        self._unary |= {method.request: channel.unary_unary(method.path) for method in INFERENCE}

    def send_round(self):
        self._stream()
        requests = [_request(self._call()) for _ in range(_UNARY_AT_ONCE)]
        for request in self._random.choices(mutations.inference_examples(), (1, 1, 1, 6, 6), k=2):
            mutations.mutate(request, self._random)
            requests.append(request)
        for request, future in [(request, self._send_unary(request)) for request in requests]:
            self._note(future.code().name, future.details(), request)

    def _call(self):
        call = pb.Call()
        call.CopyFrom(self._random.choice(self._examples))
        request, id = _request(call), self._random.randbytes(8).hex()
        if hasattr(request, "request_id"):
            request.request_id = id
        if hasattr(request, "sync") and request.HasField("sync"):
            request.sync.group = id
        for _ in range(self._random.choice([1, 1, 1, 2, 3])):
            mutations.mutate(request, self._random)
        _shorten_sync_timeout(request)
        return call

    def _send_unary(self, request):
        data = request.SerializeToString()
        if self._random.random() < 0.3:
            data = self._mutated_bytes(request)
        return self._unary[request.DESCRIPTOR].future(data, timeout=_HANG_SECONDS)

    def _stream(self):
        kind = self._random.choice(raw.CHANNELS)
        with raw.RawStream(self._channel, kind, timeout=_HANG_SECONDS) as stream:
            memory = stream.shared_memory()
            # Earlier requests may rightly have deleted the target, or changed its channels.
            assert not stream.ask(self._repair).HasField("failure")
            calls = {id: self._call() for id in range(1, _CALLS_A_STREAM + 1)}
            writer = self._random.randbytes(16)
            for id, call in calls.items():
                call.id = id
                if self._random.random() < 0.3:
                    call.write.writer, call.write.number = writer, id
                    if self._random.random() < 0.5:
                        mutations.mutate(call.write, self._random)
                chunks = self._detach(call, memory) if self._random.random() < 0.6 else []
                stream.send(call)
                for chunk in chunks:
                    stream.send(chunk=chunk)
            stream.send(pb.Call(id=0))  # So that the last of them waits for no more chunks.
            for reply in stream.replies(len(calls) + 1):
                call = calls.pop(reply.id, None)
                self._note(_CODES[reply.failure.code], reply.failure.message, call)
            last = pb.StreamRequest(calls=[self._call()], release=[b"none"], shared_bytes=1)
            stream.send_bytes(self._mutated_bytes(last))
            stream.hang_up()
            code, text = stream.ending()
        self._note(code.name, text, last)
        if calls and code == grpc.StatusCode.OK:
            self.problems.append(f"no reply to {calls}")

    def _detach(self, call, memory):
        """Move some tensors to shared memory or to chunks, and perhaps misstate where they are."""
        chunks, offset = [], call.id << 14
        for tensor in tensors_in(call):
            if (data := tensor.data) and self._random.random() < 0.7:
                tensor.attachment, place = len(call.attachments), call.attachments.add()
                place.size = len(data)
                if self._random.random() < 0.5:
                    place.shared_offset = offset = offset + self._random.choice([0, 0, 1, 3])
                    memory[offset : offset + len(data)] = data
                    offset += 256
                else:
                    chunks += [data[:5], data[5:]]
        if self._random.random() < 0.4:
            call.output.size = 96
            call.output.shared_offset = offset - self._random.choice([0, 0, 1, 250, 256])
        if call.attachments and self._random.random() < 0.4:
            mutations.mutate(self._random.choice([*call.attachments, call.output]), self._random)
        if chunks and self._random.random() < 0.1:
            chunks[-1] = mutations.mutate_bytes(chunks[-1], self._random)
        return chunks

    def _mutated_bytes(self, message):
        """Return `message` as mutated bytes that, if they parse, start no long wait for ranks."""
        data = mutations.mutate_bytes(message.SerializeToString(), self._random)
        with contextlib.suppress(DecodeError):
            parsed = type(message).FromString(data)
            requests = map(_request, parsed.calls) if hasattr(parsed, "calls") else [parsed]
            if sum(map(_shorten_sync_timeout, requests)):
                return parsed.SerializeToString()
        return data

    def _note(self, code, text, message):
        code = "SYNC_TIMEOUT" if "timed out waiting for rank" in (text or "") else code
        code = "RETRY_EXPIRED" if "first sent too long ago" in (text or "") else code
        self.codes[code] += 1
        if code not in _EXPECTED_CODES:
            self.problems.append(f"{code} ({text}) for {str(message)[:2000]}")


def _request(call):
    return getattr(call, call.WhichOneof("request") or "open")


def _shorten_sync_timeout(request):
    """Keep a synced request from waiting for other ranks. Return whether it would have."""
    if waits := hasattr(request, "sync") and request.sync.size > 1:
        request.sync.timeout = 0.001
    return waits
