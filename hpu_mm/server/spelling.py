"""Lines logprobs up with their text, so that the tokens, joined, spell it exactly."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpu_mm.engine.detokenizer import Detokenizer
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.outputs import CompletionOutput, Logprob


class Spelled(NamedTuple):
    """A token adds no text where it is skipped, is cut by a stop string, or ends inside a character."""

    token_id: int
    text: str
    utf8: bytes
    entries: Mapping[int, Logprob] | None


class AnswerSpeller:
    """A token is held back for as long as its text is."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt_ids, skip_special_tokens)
        self._held: deque[Spelled] = deque()
        self._text = ""  # which no token has spelled yet

    def add(self, delta: CompletionOutput) -> list[Spelled]:
        for token_id, entries in zip(delta.token_ids, delta.logprobs or (), strict=False):
            utf8 = self._detokenizer.bytes_of(token_id)
            self._held.append(Spelled(token_id, self._detokenizer.push(token_id), utf8, entries))
        self._text += delta.text
        if delta.finish_reason:
            return self._cut_to_the_text()
        count = length = used = 0
        for index, token in enumerate(self._held, 1):
            if (length := length + len(token.text)) > len(self._text):
                break
            if token.text or (not token.utf8 and count == index - 1):
                count = index
                used = length
        self._text = self._text[used:]
        return [self._held.popleft() for _ in range(count)]

    def _cut_to_the_text(self) -> list[Spelled]:
        text = self._text
        spelled = []
        bytes_left = len(text.encode())
        for token in self._held:
            spelled.append(token._replace(text=text[: len(token.text)], utf8=token.utf8[:bytes_left]))
            text = text[len(token.text) :]
            bytes_left = max(0, bytes_left - len(token.utf8))
        return _with_the_rest(spelled, text)


def spell_prompt(
    text: str, token_ids: Sequence[int], entries: Sequence[Mapping[int, Logprob] | None], tokenizer: Tokenizer
) -> list[Spelled]:
    """The tokenizer may have added a start token or a space, which the text lacks."""
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens=False)
    spelled = []
    position = 0
    for token_id, listed in zip(token_ids, entries, strict=False):
        piece = detokenizer.push(token_id)
        if not text.startswith(piece, position):
            piece = piece.removeprefix(" ") if tokenizer.token_bytes(token_id, True) else ""
        spelled.append(Spelled(token_id, text[position : position + len(piece)], b"", listed))
        position += len(piece)
    return _with_the_rest(spelled, text[position:])


def _with_the_rest(spelled: list[Spelled], rest: str) -> list[Spelled]:
    return [*spelled[:-1], *(last._replace(text=last.text + rest) for last in spelled[-1:])]
