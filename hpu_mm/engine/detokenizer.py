"""Turns tokens into text as they come, without ever splitting a character."""

from collections.abc import Callable, Sequence

_CONTEXT_TOKENS = 4  # some tokenizers decode a first token differently, without its space
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt_ids: Sequence[int],
        alone: Callable[[int], str] | None = None,
    ) -> None:
        """`alone` is a quick way to one token's text, for a tokenizer that writes it alike everywhere."""
        self._decode, self._alone = decode, alone
        context = list(prompt_ids[-_CONTEXT_TOKENS:])
        self._context = [] if decode(context).endswith(_INCOMPLETE) else context
        self._pending: list[int] = []

    def push(self, token_id: int) -> str:
        """The text that this token completes."""
        if self._alone and not self._pending and not (text := self._alone(token_id)).endswith(_INCOMPLETE):
            return text
        self._pending.append(token_id)
        text = self._pending_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """What was held back, when no more tokens will come."""
        text = self._pending_text() if self._pending else ""
        self._pending = []
        return text

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
