"""Groups a segment's tokens into words, each with the times of its first and last token."""

from collections.abc import Sequence

from hpu_mm.hf.tokenizer import Tokenizer
from hpu_mm.outputs import Word

UNSPACED_LANGUAGES = ("zh", "ja", "th", "lo", "my", "yue")
_OPENING_MARKS = set("\"'“¡¿([{-")
_CLOSING_MARKS = set("\"'.。,\uff0c!\uff01?\uff1f:\uff1a”)]}、")


def timed_words(
    token_ids: Sequence[int], edges: Sequence[float], tokenizer: Tokenizer, is_unspaced: bool
) -> list[Word]:
    """Token i lasts from `edges[i]` to `edges[i + 1]`. A script without spaces is split into characters."""
    words: list[Word] = []
    first = 0
    for end in range(1, len(token_ids) + 1):
        text = tokenizer.decode(token_ids[first:end])
        if text.endswith("\N{REPLACEMENT CHARACTER}") and end < len(token_ids):
            continue  # the next token has the rest of this character
        start = edges[first]
        if words and _continues(words[-1].word, text, is_unspaced):
            earlier = words.pop()
            text, start = earlier.word + text, earlier.start
        words.append(Word(text, start, edges[end]))
        first = end
    return [Word(word.word.strip(), word.start, word.end) for word in words if word.word.strip()]


def _continues(word: str, text: str, is_unspaced: bool) -> bool:
    """Tells whether `text` belongs to the word before it. Punctuation stays with its word."""
    if word.startswith(" ") and word.strip() in _OPENING_MARKS:
        return True
    return text in _CLOSING_MARKS if is_unspaced else not text.startswith(" ")
