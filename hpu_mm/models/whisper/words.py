"""This module groups a segment's tokens into words, and gives each word a start and an end time."""

from collections.abc import Sequence

import numpy as np

from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import SAMPLE_RATE, Audio
from hpu_mm.outputs import Word

_FRAME_SECONDS = 0.02
_FRAME_SAMPLES = round(_FRAME_SECONDS * SAMPLE_RATE)
_PAUSE_FRAMES = 50  # A quiet stretch of this many frames, one second, counts as a pause.
_QUIET = 0.01  # A frame is quiet below this share of the energy of the word's loudest frame (-20 dB).
UNSPACED_LANGUAGES = ("zh", "ja", "th", "lo", "my", "yue")
_OPENING_MARKS = set("\"'“¡¿([{-")
_CLOSING_MARKS = set("\"'.。,\uff0c!\uff01?\uff1f:\uff1a”)]}、")


def timed_words(
    token_ids: Sequence[int], edges: Sequence[float], tokenizer: Tokenizer, is_unspaced: bool
) -> list[Word]:
    """Groups tokens into timed words, where token i lasts from `edges[i]` to `edges[i + 1]` seconds.

    With `is_unspaced`, for a script without spaces, each token that completes a character ends a word.
    """
    words: list[Word] = []
    first = 0
    for end in range(1, len(token_ids) + 1):
        text = tokenizer.decode(token_ids[first:end])
        if text.endswith("\N{REPLACEMENT CHARACTER}") and end < len(token_ids):
            continue  # The next token holds the remaining bytes of this character.
        start = edges[first]
        if words and _continues(words[-1].word, text, is_unspaced):
            earlier = words.pop()
            text, start = earlier.word + text, earlier.start
        words.append(Word(text, start, edges[end]))
        first = end
    return [Word(word.word.strip(), word.start, word.end) for word in words if word.word.strip()]


def _continues(word: str, text: str, is_unspaced: bool) -> bool:
    """Returns whether `text` belongs to the preceding `word`. Punctuation stays with its word."""
    if word.startswith(" ") and word.strip() in _OPENING_MARKS:
        return True
    return text in _CLOSING_MARKS if is_unspaced else not text.startswith(" ")


def without_pause(word: Word, window: Audio) -> Word:
    """Returns the word with its times trimmed to its loudest stretch, if the word spans a pause.

    Dynamic time warping gives every moment to some token, so a pause lands in the word before or after it.
    """
    first, last = (max(0, round((time - window.start) / _FRAME_SECONDS)) for time in (word.start, word.end))
    samples = window.samples[first * _FRAME_SAMPLES : last * _FRAME_SAMPLES]
    if (count := len(samples) // _FRAME_SAMPLES) <= _PAUSE_FRAMES:
        return word
    energy = samples[: count * _FRAME_SAMPLES].reshape(count, -1).var(1)
    loud = np.flatnonzero(energy >= _QUIET * energy.max())
    stretches = np.split(loud, np.flatnonzero(np.diff(loud) > _PAUSE_FRAMES) + 1)
    spoken = max(stretches, key=lambda frames: energy[frames].sum())
    start, end = (round(word.start + int(at) * _FRAME_SECONDS, 2) for at in (spoken[0], spoken[-1] + 1))
    return Word(
        word.word,
        start if spoken[0] >= _PAUSE_FRAMES else word.start,
        end if count - spoken[-1] > _PAUSE_FRAMES else word.end,
    )
