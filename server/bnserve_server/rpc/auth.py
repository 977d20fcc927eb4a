"""Bearer tokens, read-write or read-only, checked before any message is read."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from bnserve_kernels.errors import FailedPrecondition, Unauthenticated
from bnserve_protos.wire.tokens import tokens_in
from bnserve_server.config import Config
from bnserve_server.rpc.watched_files import Watched


class Tokens:
    """Only digests are kept and compared, so no timing depends on a token's own bytes."""

    def __init__(self, config: Config) -> None:
        files = config.token_file, config.read_token_file
        self._known = Watched("tokens", files, _rights) if any(files) else None
        if self._known and not self._known.current():
            raise FailedPrecondition("the token files hold no token")

    @property
    def required(self) -> bool:
        return self._known is not None

    def presented(self, context: Any) -> bytes:
        """The digest of the token in a call's metadata."""
        return _presented(context.invocation_metadata()) if self._known else b""

    def check(self, digest: bytes) -> bool:
        """Whether the token may write. Raises unless it may at least read."""
        if self._known is None:
            return True
        writable = self._known.current().get(digest)
        if writable is None:
            raise Unauthenticated(
                f"the server needs a valid token, and got {'another' if digest else 'none'}"
            )
        return writable

    def may_write(self, context: Any) -> bool:
        return self.check(self.presented(context))


class Guard(grpc.aio.ServerInterceptor):
    """Gives callers without a valid token the handler that `refusal` makes, whatever the method."""

    def __init__(self, tokens: Tokens, refusal: Callable[[str, Unauthenticated], Any]) -> None:
        self._tokens, self._refusal = tokens, refusal

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        try:
            self._tokens.check(_presented(handler_call_details.invocation_metadata))
        except Unauthenticated as error:
            return handler and self._refusal(
                handler_call_details.method, error.with_traceback(None)
            )
        return handler


def _rights(read_write: bytes | None, read_only: bytes | None) -> dict[bytes, bool]:
    """A token in both files is read-only."""
    files = (read_write, True), (read_only, False)
    return {_digest(token): writes for text, writes in files for token in tokens_in(text or b"")}


def _presented(metadata: Any) -> bytes:
    for key, value in metadata or ():
        if key == "authorization" and value[:7].lower() == "bearer ":
            return _digest(value[7:].strip())
    return b""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
