"""Defines the `Draft`, which is the result of the processor's first stage."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hpu_mm.multimodal.sources import Sources
from hpu_mm.request import Request


class Draft(NamedTuple):
    """A draft is a request whose text is tokenized, and whose media has not been opened yet."""

    request: Request  # Its prompt has one placeholder token for each media item.
    sources: Sources
    settings: Mapping[str, Any]  # the request's `mm_processor_kwargs`
