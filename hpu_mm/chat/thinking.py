"""Models that think before they answer, between <think> and </think>."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from hpu_mm.loading.tokenizer import Tokenizer

_OPENING = "<think>"
_CLOSING = "</think>"


class ThinkingPhase(Enum):
    MAY_THINK = auto()
    THINKS = auto()
    HAS_THOUGHT = auto()  # and only the gap before the answer has come since
    ANSWERS = auto()


class Thinking(NamedTuple):
    opening_id: int
    closing_id: int
    gap_id: int  # the blank line after the thinking
    turn_ids: frozenset[int]  # the special tokens, some of which part the turns

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Thinking | None":
        """If the tags are tokens of this model."""
        opening, closing, gap = map(tokenizer.encode, (_OPENING, _CLOSING, "\n\n"))
        if not len(opening) == len(closing) == 1:
            return None
        special = (key for key, token in tokenizer.reference.added_tokens_decoder.items() if token.special)
        return cls(opening[0], closing[0], gap[-1], frozenset(special))

    def phase_after(self, prompt_ids: Sequence[int]) -> ThinkingPhase:
        """The last turn may have opened the thinking, or closed it, as a template does to switch it off."""
        for token in reversed(prompt_ids):
            if token in (self.opening_id, self.closing_id):
                return ThinkingPhase.THINKS if token == self.opening_id else ThinkingPhase.ANSWERS
            if token in self.turn_ids:
                break
        return ThinkingPhase.MAY_THINK


class ThinkingReader:
    """Parts a stream of text into thinking and answer, without the tags and the newlines around them."""

    def __init__(self, phase: ThinkingPhase) -> None:
        self.phase = phase
        self._held = ""
        self._has_thinking = False

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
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
        """It holds back what may yet turn out to end the thinking."""
        if not self._has_thinking:
            thinking = thinking.lstrip("\n")
        tag_start = 0 if is_whole else max(n for n in range(len(_CLOSING)) if thinking.endswith(_CLOSING[:n]))
        certain = thinking[: len(thinking) - tag_start].rstrip("\n")
        self._held = "" if is_whole else thinking[len(certain) :]
        self._has_thinking |= bool(certain)
        return certain
