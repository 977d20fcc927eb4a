"""Structured logs: one line for each event, as logfmt or JSON."""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Literal

_logger = logging.getLogger("bnserve_server")
_PLAIN = re.compile(r"[\w./:@+-]+", re.ASCII)


def log(level: int, event: str, error: BaseException | None = None, **fields: object) -> None:
    _logger.log(level, event, exc_info=error, extra={"fields": fields})


def to_stderr(style: Literal["logfmt", "json"], level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(style))
    handler.addFilter(_is_worth_logging)
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    # On a full disk, a complaint about the line that was lost would go the same way.
    logging.raiseExceptions = False
    _logger.setLevel(level.upper())


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop the error that gRPC logs for each client that hangs up before its status is sent."""
    return not (record.exc_info and 'Failed "execute_batch"' in str(record.exc_info[1]))


class _Formatter(logging.Formatter):
    def __init__(self, style: str) -> None:
        super().__init__()
        self._json = style == "json"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "event": record.getMessage()}
        fields |= getattr(record, "fields", {})
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._json:
            return json.dumps(fields, default=str)
        return " ".join(f"{name}={_quoted(str(value))}" for name, value in fields.items())


def _quoted(text: str) -> str:
    """Quote text as JSON does, so that no name can start a line or steer a terminal."""
    return text if _PLAIN.fullmatch(text) else json.dumps(text)
