"""This module finds the thinking that a reasoning model writes between <think> and </think>."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from hpu_mm.loading.tokenizer import Tokenizer

_OPENING = "<think>"
_CLOSING = "</think>"


class ThinkingPhase(Enum):
    """A thinking phase says where a reasoning model's output stands relative to its thinking."""

    MAY_THINK = auto()  # Nothing is written yet, so the model may open its thinking or answer at once.
    THINKS = auto()  # The output is between <think> and </think>.
    HAS_THOUGHT = auto()  # Only blank lines have followed </think> so far.
    ANSWERS = auto()  # The output is in the answer itself.


class Thinking(NamedTuple):
    """This tuple holds the ids of the tokens that delimit a reasoning model's thinking."""

    opening_id: int
    closing_id: int
    gap_id: int  # the token of the blank line between </think> and the answer
    turn_ids: frozenset[int]  # all special tokens, among which are those that separate the turns

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Thinking | None":
        """Returns the model's thinking tokens, or None unless <think> and </think> are one token each."""
        opening, closing, gap = map(tokenizer.encode, (_OPENING, _CLOSING, "\n\n"))
        if not len(opening) == len(closing) == 1:
            return None
        special = (key for key, token in tokenizer.reference.added_tokens_decoder.items() if token.special)
        return cls(opening[0], closing[0], gap[-1], frozenset(special))

    def phase_after(self, prompt_ids: Sequence[int]) -> ThinkingPhase:
        """Returns the phase in which generation starts after this prompt.

        The prompt's last turn may have opened the thinking. It may also have closed it, which is how a chat
        template switches thinking off.
        """
        for token in reversed(prompt_ids):
            if token in (self.opening_id, self.closing_id):
                return ThinkingPhase.THINKS if token == self.opening_id else ThinkingPhase.ANSWERS
            if token in self.turn_ids:
                break
        return ThinkingPhase.MAY_THINK


class ThinkingReader:
    """A thinking reader splits streamed text into the thinking and the answer.

    The tags <think> and </think> are dropped, as are the newlines around them.
    """

    def __init__(self, phase: ThinkingPhase) -> None:
        self.phase = phase
        self._held = ""
        self._has_thinking = False

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Reads newly generated text, and returns its thinking and its visible answer, in that order.

        Text that may be the start of a tag is held back until a later call, unless `is_last` is true.
        """
        text = self._held + text
        self._held = ""
        thinking = ""
        if self.phase is ThinkingPhase.MAY_THINK:
            start = text.lstrip()
            if start.startswith(_OPENING):
                self.phase = ThinkingPhase.THINKS
                text = start.removeprefix(_OPENING)
            elif _OPENING.startswith(start) and not is_last:
                self._held = text
                return "", ""
            else:
                self.phase = ThinkingPhase.ANSWERS
        if self.phase is ThinkingPhase.THINKS:
            thinking, closing, text = text.partition(_CLOSING)
            if closing:
                self.phase = ThinkingPhase.HAS_THOUGHT
            thinking = self._certain(thinking, is_whole=bool(closing) or is_last)
        if self.phase is ThinkingPhase.HAS_THOUGHT and (text := text.lstrip("\n")):
            self.phase = ThinkingPhase.ANSWERS
        return thinking, text

    def _certain(self, thinking: str, is_whole: bool) -> str:
        """Returns the thinking text that can be sent, and holds back an end that may lead into </think>."""
        if not self._has_thinking:
            thinking = thinking.lstrip("\n")
        tag_start = 0 if is_whole else max(n for n in range(len(_CLOSING)) if thinking.endswith(_CLOSING[:n]))
        certain = thinking[: len(thinking) - tag_start].rstrip("\n")
        self._held = "" if is_whole else thinking[len(certain) :]
        self._has_thinking |= bool(certain)
        return certain
