"""Decides how much of the context an answer keeps, when media would fill it."""

from typing import NamedTuple

from hpu_mm.request import Request

_ANSWER_SHARE = 4  # Media leaves a quarter of the context to an answer that has no `max_tokens`.
_MIN_ANSWER_TOKENS = 256  # A request is refused if its shrunk media would leave the answer fewer tokens.


class AnswerRoom(NamedTuple):
    """The room of an answer is the part of the context that media should leave free, in tokens."""

    context: int
    wanted: int

    @classmethod
    def of(cls, request: Request, context: int) -> "AnswerRoom":
        if request.pooling is not None:
            return cls(context, 0)
        max_tokens = request.params.max_tokens or context
        wanted = min(max_tokens, context // 2) if max_tokens < context else context // _ANSWER_SHARE
        return cls(context, max(1, wanted))

    @property
    def least(self) -> int:
        """Returns the room below which an answer is hardly worth giving."""
        return min(self.wanted, _MIN_ANSWER_TOKENS, self.context // _ANSWER_SHARE)

    def share_of(self, spare: int) -> int:
        """Returns the room of an answer that shares `spare` tokens evenly with media."""
        return min(self.wanted, max(self.least, spare // 2))
