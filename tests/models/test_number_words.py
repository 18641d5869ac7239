"""SmolVLM2's video prompt spells the frame count. The expected words are those of num2words 0.5.14."""

import pytest

from hpu_mm.models.smolvlm import number_in_words


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (1, "one"),
        (19, "nineteen"),
        (20, "twenty"),
        (64, "sixty-four"),
        (100, "one hundred"),
        (128, "one hundred and twenty-eight"),
        (1001, "one thousand and one"),
        (1100, "one thousand, one hundred"),
        (32768, "thirty-two thousand, seven hundred and sixty-eight"),
        (101_000, "one hundred and one thousand"),
        (2_001_040, "two million, one thousand and forty"),
    ],
)
def test_frame_counts_are_spelled_as_the_published_processor_spells_them(number, words):
    assert number_in_words(number) == words
