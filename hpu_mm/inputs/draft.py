"""Defines the `Draft`, which is the result of the processor's first stage."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hpu_mm.inputs.truncation import History
from hpu_mm.multimodal.sources import Sources
from hpu_mm.request import Request


class TruncatedChat(NamedTuple):
    """A truncated chat can be drafted again with less media, if its items turn out to fill the context."""

    history: History
    sources: Sources  # the draft's sources before any download
    redraft: Callable[[History], "Draft"]


class Draft(NamedTuple):
    """A draft is a request whose text is tokenized, and whose media has not been opened yet."""

    request: Request  # Its prompt has one placeholder token for each media item.
    sources: Sources
    settings: Mapping[str, Any]  # the request's `mm_processor_kwargs`
    can_truncate: bool = False  # True for a chat whose `truncation` is off, so that errors can advise it
    truncated: TruncatedChat | None = None  # This is set for a chat whose `truncation` is on.
