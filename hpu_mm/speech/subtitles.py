"""Writes a transcript as subtitles, in the SRT or the WebVTT format."""

import html
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from hpu_mm.outputs import Segment, Transcript, Word

# A cue has the usual size for broadcast subtitles. A Chinese or Japanese character takes two columns.
LINE_COLUMNS = 42
CUE_LINES = 2

# SRT has no escapes, so the characters of its arrows, tags and overrides become their full-width forms.
_SRT_MARKUP = {ord(character): ord(character) + 0xFEE0 for character in "<>{}\\"}


def subtitles(transcript: Transcript, vtt: bool) -> str:
    """Returns a WebVTT or SRT file of short cues, escaped so that no text reads as markup."""

    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        whole = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}"
        return f"{whole}{'.' if vtt else ','}{milliseconds % 1000:03}"

    console = Console()
    cues = (cue for segment in transcript.segments for cue in _cues(segment, vtt, console))
    blocks = ["WEBVTT\n"] if vtt else []
    for number, (start, end, text) in enumerate(cues, 1):
        blocks.append(f"{number}\n{clock(start)} --> {clock(end)}\n{text}\n")
    return "\n".join(blocks)


def _cues(segment: Segment, vtt: bool, console: Console) -> Iterator[tuple[float, float, str]]:
    """Cuts a segment into cues, and yields the start, the end and the escaped text of each."""
    text = " ".join(segment.text.split())  # An empty line would end the cue.
    lines = _balanced_lines(text if vtt else text.translate(_SRT_MARKUP), console)
    texts = ["\n".join(lines[first : first + CUE_LINES]) for first in range(0, len(lines), CUE_LINES)]
    cuts = list(accumulate(map(_num_letters, texts)))[:-1]
    edges = [segment.start, *(_time_of_letter(segment.words, cut) for cut in cuts), segment.end]
    # Without word times that lie inside the segment, the text is spread evenly over the segment's time.
    if not all(start < end for start, end in pairwise(edges)):
        whole = [Word(text, segment.start, segment.end)]
        edges[1:-1] = (_time_of_letter(whole, cut) for cut in cuts)
    for (start, end), cue in zip(pairwise(edges), texts, strict=False):
        yield start, end, html.escape(cue, quote=False) if vtt else cue


def _balanced_lines(text: str, console: Console) -> list[str]:
    """Wraps a text into as few lines as it needs, of about equal width, so that no last word stands alone."""

    def wrapped(columns: int) -> list[str]:
        return [line for piece in Text(text).wrap(console, columns) if (line := piece.plain.strip())]

    count = len(wrapped(LINE_COLUMNS))
    # Only a word that is wider than a line may be broken, as text in a script without spaces is.
    longest_word = max((n for n in map(cell_len, text.split()) if n <= LINE_COLUMNS), default=0)
    widths = range(max(longest_word, LINE_COLUMNS // 2), LINE_COLUMNS + 1)
    return wrapped(widths[bisect_left(widths, True, key=lambda columns: len(wrapped(columns)) <= count)])


def _time_of_letter(words: Sequence[Word], index: int) -> float:
    """Returns when the letter at `index` is spoken, or 0 if the words end before it. Spaces do not count."""
    for word in words:
        if index < (count := _num_letters(word.word)):
            return word.start + (word.end - word.start) * index / count
        index -= count
    return 0.0


def _num_letters(text: str) -> int:
    return sum(map(len, text.split()))
