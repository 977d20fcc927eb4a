"""Who makes a call, and what it may do."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from bnserve_kernels.errors import PermissionDenied

_MOST_PATTERNS = 256
"""A scope becomes an SQL condition, and SQLite takes only so many terms."""


class Scope(NamedTuple):
    """A set of models, given by whole names and by the starts of names."""

    names: frozenset[str]
    prefixes: tuple[str, ...]

    @classmethod
    def of(cls, patterns: Collection[str]) -> "Scope":
        """Make a scope from names, of which one that ends with * stands for all that start so."""
        if len(patterns) > _MOST_PATTERNS:
            raise ValueError(f"expected at most {_MOST_PATTERNS} models, got {len(patterns)}")
        names, prefixes = set[str](), set[str]()
        for pattern in patterns:
            if not pattern or "*" in pattern[:-1]:
                raise ValueError(f"expected a name, or its start and then *, got {pattern!r}")
            (prefixes if pattern.endswith("*") else names).add(pattern.removesuffix("*"))
        return EVERY_MODEL if "" in prefixes else cls(frozenset(names), tuple(sorted(prefixes)))

    def has(self, model: str) -> bool:
        return model.startswith(self.prefixes) or model in self.names


EVERY_MODEL = Scope(frozenset(), ("",))


@dataclass(frozen=True, slots=True)
class Caller:
    """A caller's name and rights. The defaults are those of a server without tokens."""

    name: str = "anonymous"
    """What logs, metrics and history call it. It is never a secret."""
    writable: bool = True
    scope: Scope = EVERY_MODEL
    max_bytes: int | None = None
    """The size beyond which its writes may not grow the models in its scope."""

    def require_write(self) -> None:
        if not self.writable:
            raise PermissionDenied(
                "the token is read-only, so the call may not write, sync or keep x"
            )

    def require_model(self, model: str) -> None:
        if not self.scope.has(model):
            raise self.refusal(model)

    def refusal(self, model: str) -> PermissionDenied:
        """Return the error for a model that is out of scope, whether or not it exists."""
        message = f"the token {self.name!r} does not reach the model {model[:300]!r}"
        return PermissionDenied(message, "OUT_OF_SCOPE")
