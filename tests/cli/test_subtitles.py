"""Subtitles have short lines, keep every word, and follow the times at which the words are spoken."""

import re
import unicodedata
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm import Segment, Transcript, Word
from hpu_mm.speech.subtitles import subtitles

SENTENCE = "The quarterly report shows that revenue grew in every region, while costs stayed flat all year."
_CUE = re.compile(r"\d+\n00:00:(\d\d)[.,](\d{3}) --> 00:00:(\d\d)[.,](\d{3})\n(.+)", re.DOTALL)


def cues_of(segment, vtt=False):
    """Returns the start and the end in milliseconds, and the lines, of each cue of a segment."""
    written = subtitles(Transcript("", "en", 30, [segment]), vtt).removeprefix("WEBVTT\n").strip("\n")
    found = [_CUE.fullmatch(block) for block in written.split("\n\n") if block]
    return [(int(cue[1] + cue[2]), int(cue[3] + cue[4]), cue[5].split("\n")) for cue in found]


def columns(line):
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in line)


@given(
    st.lists(st.text("abé.", min_size=1, max_size=50) | st.text("日本語", min_size=1), max_size=30),
    st.booleans(),
)
def test_cues_are_short_and_fill_the_segment_with_all_its_text(words, vtt):
    cues = cues_of(Segment(2, 29, " ".join(words)), vtt)
    lines = [line for _, _, lines in cues for line in lines]
    assert "".join(lines).replace(" ", "") == "".join(words)
    assert all(0 < columns(line) <= 42 for line in lines)
    assert all(start < end and len(lines) <= 2 for start, end, lines in cues)
    assert all(earlier[1] == later[0] for earlier, later in pairwise(cues))
    assert not words or (cues[0][0], cues[-1][1]) == (2000, 29000)
    if all(columns(word) <= 42 for word in words):
        assert " ".join(lines).split() == words


def test_a_last_word_does_not_stand_alone():
    ((_, _, lines),) = cues_of(Segment(0, 3, " I would like a cup of coffee and a glass, please."))
    assert lines == ["I would like a cup of", "coffee and a glass, please."]


@pytest.mark.parametrize("vtt", [False, True])
def test_a_cue_starts_when_its_first_word_is_spoken(vtt):
    said = SENTENCE.split()
    words = [Word(word, index * index / 10, index * index / 10 + 0.1) for index, word in enumerate(said)]
    _, (start, _, lines) = cues_of(Segment(0, 29, SENTENCE, words=words), vtt)
    assert start == round(1000 * words[-len(" ".join(lines).split())].start)


def test_word_times_outside_the_segment_are_ignored():
    words = [Word(word, 20, 21) for word in SENTENCE.split()]
    assert cues_of(Segment(0, 9, SENTENCE, words=words)) == cues_of(Segment(0, 9, SENTENCE))
