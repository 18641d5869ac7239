"""This module guesses the next token where a grammar leaves a choice, as a draft for speculative decoding.

A grammar forces only a key's middle. The quote that opens a value may merge with the value, and a value may
end anywhere. Guessing those tokens joins the forced runs, so that one step can verify a whole field. A guess
changes no mask, so a wrong one costs only its place in the step.
"""

import re

import numpy as np
from llguidance import LLTokenizer

from hpu_mm.chat.delimited_arguments import DELIMITER
from hpu_mm.constraints.matchers import Prefix
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import TokenMask

# These lists have the likeliest text first. Each text counts only if it is one token.
_STRING_ENDS = ('",', '"},', '"],', '"}}', '"]}', '"}', '"]', '":')
_STRING_STARTS = (' "', ' {"', ' ["', '{"')
_COMPACT = ('","', '":"', '":{"', ',"')  # These come first once the answer has left out an optional space.
_SEPARATORS = (",", "},", "}}", "}", "]", " ", '"', "\n")
_TAGGED_END = "\n</parameter>\n"

_VALUE_START = re.compile(re.escape(DELIMITER).encode() + rb'|"|>\n')
_WORD = re.compile(rb"[A-Za-z]{2}")
_NO_SPACE = re.compile(rb'"[:,]["{\d]')
_SHORT_VALUE_TOKENS = 3  # A longer value is taken for prose, whose end is not worth a guess at each token.
_STYLE_TOKENS = 16  # This many of the latest tokens show whether the answer has spaces after its separators.
_FEW_TOKENS = 64  # A mask with more tokens than this leaves too many words to guess from.
_FREE_TEXT_SHARE = 0.25  # A mask is one of free text if at least this share of its bytes allow a token.


class Guesser:
    """A guesser knows one vocabulary's punctuation in JSON and in tool calls. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: LLTokenizer) -> None:
        def tokens_of(texts: tuple[str, ...]) -> list[int]:
            spellings = map(vocabulary.tokenize_str, texts)
            return [token_ids[0] for token_ids in spellings if len(token_ids) == 1]

        self._text_of = vocabulary.decode_bytes
        self._string_ends = [*tokenizer.ids_of_special([DELIMITER]), *tokens_of(_STRING_ENDS)]
        self._quotes = tokens_of(_STRING_STARTS) + self._string_ends
        self._compact = tokens_of(_COMPACT)
        self._separators = tokens_of(_SEPARATORS)
        self._tagged_end = vocabulary.tokenize_str(_TAGGED_END)

    def guess(self, prefix: Prefix, mask: TokenMask) -> int | None:
        """Returns a token that `mask` allows and that is likely to follow `prefix`, or None."""
        latest = prefix.last(_STYLE_TOKENS)
        bits = np.frombuffer(mask.bits, np.uint8)
        width = np.count_nonzero(bits)
        compact = self._compact if _NO_SPACE.search(self._text_of(latest)) else []
        if width >= _FREE_TEXT_SHARE * len(bits):
            candidates = self._value_ends(latest, compact)
        else:
            words = self._longest_word(bits) if width <= _FEW_TOKENS else []
            candidates = compact + self._quotes + words + self._separators
        return next(filter(mask.allows, candidates), None)

    def _value_ends(self, latest: list[int], compact: list[int]) -> list[int]:
        """Returns the tokens that would end the free text, or none if it is likely to go on."""
        for count in range(len(self._tagged_end) - 1, 0, -1):
            if latest[-count:] == self._tagged_end[:count]:
                # The newline that follows a parameter's tag does not begin the closing tag.
                return [] if self._text_of(latest[-2:]).endswith(b">\n") else [self._tagged_end[count]]
        text = self._text_of(latest[-1 - _SHORT_VALUE_TOKENS :])
        *before, value = _VALUE_START.split(text)
        if not (before and value):
            return []
        return self._tagged_end[:1] if b">\n" in text else compact + self._string_ends

    def _longest_word(self, bits: np.ndarray) -> list[int]:
        """Returns the longest word among a few tokens: one value of an enum, a boolean, a key or a tag."""
        places = np.flatnonzero(bits)
        rows, offsets = np.nonzero(np.unpackbits(bits[places, None], axis=1, bitorder="little"))
        texts = {token: self._text_of([token]) for token in (8 * places[rows] + offsets).tolist()}
        words = [token for token, text in texts.items() if _WORD.search(text)]
        return [max(words, key=lambda token: len(texts[token]))] if words else []
