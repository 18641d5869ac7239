"""Turns tokens into text as they come, without ever splitting a character."""

import codecs
from collections.abc import Sequence

from hpu_mm.loading.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4


class Detokenizer:
    """Incremental UTF-8 decoding of the tokens' bytes."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skips = skip_special_tokens
        self._starts_text = not tokenizer.decode(prompt_ids[-_CONTEXT_TOKENS:], skip_special_tokens)
        self._incomplete = b""

    def bytes_of(self, token_id: int) -> bytes:
        """What that token would add next."""
        added = self._tokenizer.token_bytes(token_id, self._skips)
        if self._starts_text and not self._tokenizer.decode([token_id]).startswith(" "):
            return added.removeprefix(b" ")  # SentencePiece's dummy prefix
        return added

    def spell(self, token_id: int) -> str:
        """What `push` would return. But a special token that would be skipped has its name."""
        if not self._tokenizer.token_bytes(token_id, self._skips):
            return self._tokenizer.token_text(token_id)
        return codecs.utf_8_decode(self._incomplete + self.bytes_of(token_id), "replace", False)[0]

    def push(self, token_id: int) -> str:
        pending = self._incomplete + self.bytes_of(token_id)
        text, used = codecs.utf_8_decode(pending, "replace", False)
        self._incomplete = pending[used:]
        if self._starts_text and self._tokenizer.token_bytes(token_id, self._skips):
            self._starts_text = False
        return text

    def flush(self) -> str:
        """What was held back, when no more tokens will come."""
        text = self._incomplete.decode(errors="replace")
        self._incomplete = b""
        return text
