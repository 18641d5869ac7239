import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpu_mm import RequestError
from hpu_mm.utils.page_ranges import MAX_PAGES, PageRanges

RANGES = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), min_size=1, max_size=6)
DASHES = st.sampled_from(["-", " - ", "\u2013", " \u2014 ", "\u2212", "--", "..", " to ", "\uff5e"])
SEPARATORS = st.sampled_from([",", ", ", " , ", ";", " ", "\n", "\u00a0", "\uff0c", "\u3001"])


@given(RANGES, DASHES, SEPARATORS, st.integers(1, 60))
def test_typed_ranges_give_each_page_once_in_order(ranges, dash, separator, count):
    text = separator.join(f"{first}{dash}{first + more}" if more else str(first) for first, more in ranges)
    wanted = sorted({page for first, more in ranges for page in range(first, first + more + 1)})
    pages = PageRanges.parse(text + separator)
    assert (list(pages), len(pages)) == (wanted, len(wanted))
    assert pages == PageRanges.parse(str(pages)) == PageRanges.parse(wanted[::-1])
    assert list(pages.within(count)) == [page for page in wanted if page <= count]
    assert (pages.exceeds(count), count in pages) == (wanted[-1] > count, count in wanted)


@given(st.text("0123456789-, .;teond\u0663\u00b2", max_size=12))
def test_any_text_is_pages_or_an_error(text):
    try:
        pages = PageRanges.parse(text)
    except RequestError:
        return
    assert PageRanges.parse(str(pages)).within(MAX_PAGES) == pages.within(MAX_PAGES)


@pytest.mark.parametrize(
    ("given_pages", "wanted"),
    [(3, [3]), ("4-", [4, 5]), ("1, 4-end", [1, 4, 5]), ("All", [1, 2, 3, 4, 5]), ("[2, 3]", [2, 3])],
)
def test_numbers_lists_and_open_ranges(given_pages, wanted):
    pages = PageRanges.parse(given_pages)
    assert (list(pages.within(5)), pages.exceeds(5)) == (wanted, False)


@pytest.mark.parametrize(
    ("given_pages", "words"),
    [
        *(
            (x, "such as 2-11,15")
            for x in ("", ",", "-3", "1-2-3", "1:5", "1.5", "two", True, 1.0, [], ["1"], {})
        ),
        *((x, "the first page is 1") for x in ("0-3", 0, [-1], "10001", "1-999999999")),
        ("11-2", "lower page first"),
        ("3-0", "lower page first"),
        (range(1, 2**17), "longer than"),
    ],
)
def test_mistakes_are_named(given_pages, words):
    with pytest.raises(RequestError, match=words):
        PageRanges.parse(given_pages)
