"""Tells the kinds of file that hpu-mm writes apart, so that no command replaces a file of another kind."""

import re
from enum import Enum
from pathlib import Path

from hpu_mm.errors import ConfigError

_HEAD_BYTES = 4096


class Kind(Enum):
    """Each has its name in messages, and a pattern for the start of such a file."""

    ROWS = "the rows of a batch or a folder", rb'\{"id": "batch_req_'
    GOLDEN = "a golden file", rb'\{\s*"format": \d+,\s*"model": "\w+",\s*"inputs"'
    TIMINGS = "timings", rb'\{\s*"format": \d+,.*"model_hash"'
    QA_RESULTS = "QA results", rb'\{\s*"format": \d+,.*"cards"'
    PLAN = "a bucket plan", rb'\{.*"(made_for|prefill|decode)"'
    TRACE = "a trace", rb"arrival_s,"
    JUNIT = "a JUnit report", rb"<\?xml[^>]*>\s*<testsuites"
    QA_PAGE = "a QA report", rb"<!doctype html>.*<title>hpu-mm QA"
    PLAN_PAGE = "a plan's report", rb"<!doctype html>.*<title>hpu-mm plan"
    CARD = "a QA card", rb"(.*\n)?(format|model|model_name): .*\n(model|engine|workload|checks|thresholds):"
    BATCH = "the requests of a batch", rb'\{[^\n]*"(custom_id|body)":[^\n]*"(custom_id|body)":'
    MODEL_CONFIG = "a model's config", rb'\{.*"(architectures|model_type|peft_type)":'
    BINARY = "a file that is not text", rb"%PDF-|.*\0"
    TEXT = "a file of another kind", rb""  # such as an answer or a transcript


def require_replaceable(path: str | Path, kind: Kind) -> None:
    """Refuses to go on if `path` holds anything but a file of that kind."""
    target = Path(path).expanduser()
    try:
        if not target.is_file():
            return
        with target.open("rb") as file:
            head = file.read(_HEAD_BYTES).removeprefix(b"\xef\xbb\xbf").strip()
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}; choose another path") from error
    found = next(own for own in Kind if re.match(own.value[1], head, re.DOTALL))
    if head and found is not kind:
        raise ConfigError(
            f"{path} holds {found.value[0]}, which would be lost; choose another path, or remove it"
        )
