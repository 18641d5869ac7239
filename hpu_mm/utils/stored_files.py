"""Guards the files that hpu-mm stores: a newer format is not read, and another kind is not overwritten."""

import re
from collections.abc import Callable
from enum import Enum
from pathlib import Path

from hpu_mm.errors import ConfigError
from hpu_mm.utils.files import without_byte_order_mark

_HEAD_BYTES = 4096


class Kind(Enum):
    """This enum lists the kinds of file that hpu-mm stores, so that one kind never overwrites another.

    Each value is the kind's name in errors and a regex for the file's first bytes. A file has the first kind
    whose regex matches.
    """

    ROWS = "the rows of a batch or a folder", rb'\{"id": "batch_req_'
    SHEET = "the rows of a folder", rb'"?file"?[,;\t]"?page"?[,;\t]"?error\b'
    VECTORS = "vectors", rb'PK\x03\x04.{26}format\.npy|\{"format": \d+, "file": .*"embedding"'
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
    TEXT = "a file of another kind", rb""  # Any other text matches, such as an answer or a transcript.


def require_known_format(
    name: str, version: int, newest: int, error: Callable[[str], Exception] = ConfigError
) -> None:
    """Raises `error` if the stored file `name` has a later format version than this release can read."""
    if version > newest:
        raise error(
            f"{name} has format {version}; upgrade hpu-mm, as this release reads up to format {newest}"
        )


def kind_in(path: str | Path) -> Kind | None:
    """Returns the kind of an output's present content, or None unless it is a regular file with content."""
    target = Path(path).expanduser()
    try:
        if not target.is_file():
            return None
        with target.open("rb") as file:
            head = without_byte_order_mark(file.read(_HEAD_BYTES)).strip()
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}; choose another path") from error
    return next(known for known in Kind if re.match(known.value[1], head, re.DOTALL)) if head else None


def require_replaceable(path: str | Path, kind: Kind) -> None:
    """Raises if `path` is a non-empty file of another kind than `kind`, which writing would destroy."""
    if (found := kind_in(path)) and found is not kind:
        raise ConfigError(
            f"{path} holds {found.value[0]}, which would be lost; choose another path, or remove the file"
        )
