"""The bnserve client: batch normalization on a server that keeps the running statistics."""

import importlib
import importlib.metadata
from typing import Any

from bnserve import aio
from bnserve.blocking import Client, Local, Model, Session, connect
from bnserve.normalizer import Normalizer
from bnserve.results import (
    HistoryEntry,
    LayerDiff,
    Loaded,
    ModelSummary,
    Result,
    SessionSummary,
    State,
    Sync,
    Update,
    UpdateWarning,
)
from bnserve.transport.endpoint import TLS
from bnserve_kernels.conventions import Settings
from bnserve_kernels.errors import (
    Conflict,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from bnserve_kernels.results import Gradients, GradientSums, Moments

__version__: str

__all__ = [
    "TLS",
    "Client",
    "Conflict",
    "DeadlineExceeded",
    "Error",
    "FailedPrecondition",
    "GradientSums",
    "Gradients",
    "HistoryEntry",
    "InvalidArgument",
    "LayerDiff",
    "Loaded",
    "Local",
    "Model",
    "ModelSummary",
    "Moments",
    "Normalizer",
    "NotFound",
    "PermissionDenied",
    "ResourceExhausted",
    "Result",
    "Session",
    "SessionSummary",
    "Settings",
    "State",
    "Sync",
    "Unauthenticated",
    "Unavailable",
    "Update",
    "UpdateWarning",
    "aio",
    "connect",
]


def __getattr__(name: str) -> Any:
    """Load the version or a submodule on first use, so that what they need stays optional."""
    if name == "__version__":
        return importlib.metadata.version("bnserve")
    if name in ("gymnasium", "ops", "sb3", "torch"):
        return importlib.import_module(f"bnserve.{name}")
    raise AttributeError(f"module 'bnserve' has no attribute {name!r}")
