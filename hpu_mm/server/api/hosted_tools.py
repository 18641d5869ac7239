"""Handles hosted tools, such as web search, which OpenAI and Anthropic run on their own servers.

Agents offer such tools by default and work without them. So a hosted tool is left out of the prompt with a
notice in the log, and only a request that forces one is refused.
"""

import logging
from collections.abc import Iterable

from hpu_mm.errors import RequestError
from hpu_mm.utils.validation import brief

logger = logging.getLogger(__name__)

_MAX_NOTICES = 64  # Clients choose the names, so this limit keeps them from flooding the log.
_noted: set[str] = set()


def note_left_out(types: Iterable[str]) -> None:
    """Logs that a request is served without the hosted tools of these types, once for each type."""
    for name in map(brief, types):
        if name not in _noted and len(_noted) < _MAX_NOTICES:
            _noted.add(name)
            logger.warning("The hosted tool %s does not run here, so requests are served without it", name)


def forced(kind: str) -> RequestError:
    """Returns the error for a `tool_choice` that only a hosted tool could satisfy."""
    return RequestError(
        f"tool_choice forces the hosted tool {brief(kind)}, and this server runs no tools; "
        "set tool_choice to auto, or offer a tool that the client runs"
    )
