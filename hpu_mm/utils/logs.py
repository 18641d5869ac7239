"""Sets up logging, as text or JSON lines with a time, a level and a request id."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from hpu_mm import env
from hpu_mm.errors import ConfigError
from hpu_mm.utils.validation import option, validate_fields

# The server sets this variable while it handles a request, and every log line then carries the id.
request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_LOGGERS = ("hpu_mm", "uvicorn", "asyncio", "opentelemetry", "py.warnings")
_Level = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    BeforeValidator(lambda level: str(level).lower()),
]
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class LogSettings:
    """These settings give the log's level and format. Every command takes them as flags."""

    log_level: _Level | None = option(
        None, "the lowest level to log: debug, info, warning or error (default: VLLM_LOGGING_LEVEL, or info)"
    )
    log_format: Literal["text", "json"] = option(
        "text", "the format of the log: text, or json for one object on each line"
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "log_level", self.log_level or env.log_level() or "info")
        validate_fields(self, ConfigError)

    @classmethod
    def of_this_process(cls) -> "LogSettings":
        """Returns the log settings in effect in this process, so that child processes can log alike."""
        package_logger = logging.getLogger("hpu_mm")
        is_json = any(isinstance(handler.formatter, _JsonFormatter) for handler in package_logger.handlers)
        level = min(max(package_logger.getEffectiveLevel() // 10 * 10, logging.DEBUG), logging.CRITICAL)
        name: Any = logging.getLevelName(level)
        return cls(name, "json" if is_json else "text")


def _time_of(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Formats one log line, escaping control characters so that a client's text cannot forge a line."""
        about = f"[{current_id}] " if (current_id := request_id.get()) else ""
        about += f"[engine {engine}] " if (engine := env.engine_number()) else ""
        message = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], record.message.strip())
        return f"{_time_of(record)} {record.levelname} {about}{message}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time_of(record), "level": record.levelname, "message": record.getMessage()}
        line |= {"request_id": current_id} if (current_id := request_id.get()) else {}
        line |= {"engine": engine} if (engine := env.engine_number()) else {}
        line |= {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | getattr(record, "fields", {}))


def log_to_stderr(settings: LogSettings) -> logging.Handler:
    """Sends hpu-mm's log to stderr, with the warnings of the serving libraries, and returns the handler."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if settings.log_format == "json" else _TextFormatter())
    logging.getLogger("hpu_mm").setLevel(str(settings.log_level).upper())
    logging.captureWarnings(True)
    for name in _LOGGERS:
        logging.getLogger(name).addHandler(handler)
    return handler


@contextmanager
def logging_to_stderr(settings: LogSettings) -> Iterator[None]:
    """Sends the log to stderr inside a `with` statement, and removes the handler afterwards."""
    handler = log_to_stderr(settings)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        for name in _LOGGERS:
            logging.getLogger(name).removeHandler(handler)
