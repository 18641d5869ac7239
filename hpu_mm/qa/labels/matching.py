"""This module decides whether an answer matches its label: as text, as a number, or field by field."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import regex

from hpu_mm.utils.validation import is_number

# Unicode's terminal punctuation ends a sentence or a clause. It leaves out the signs that carry a value, as
# in 5%, A- and C#. The flag (?r) matches backwards from the end, which takes linear time.
_ENDING = regex.compile(r"(?r)[\s\p{Terminal_Punctuation}…]*")
# Word processors and web pages put these characters in place of the plain ones that a keyboard has.
_TYPOGRAPHY = str.maketrans("\xa0\u202f\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2212", "  ''\"\"----")
# East Asian keyboards type these wide forms of the characters of a number.
_WIDE_FORMS = {ord(character) + 0xFEE0: character for character in "0123456789+-.,"}
_FENCED = re.compile(r"```(?:json\w*)?(.*?)```", re.DOTALL | re.IGNORECASE)
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
_GROUPED_NUMBER = re.compile(r"([-+]?[1-9]\d{0,2}([,. '])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def normalized(text: str) -> str:
    """Returns a text without case, surrounding space and final punctuation, unless nothing else is in it."""
    text = unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())
    text = text.translate(_TYPOGRAPHY).strip()
    return text[: len(text) - len(_ENDING.match(text)[0])] or text


def number_in(text: str) -> Decimal | None:
    """Returns the number that a whole text spells, such as 1234.5, 1,234.50 or 1.234,5, or else None.

    The two forms that depend on the country are read as in English: 1,234 is whole, and 1.234 is not.
    """
    text = normalized(text).translate(_WIDE_FORMS)
    if _PLAIN_NUMBER.fullmatch(text):
        return Decimal(text)
    if grouped := _GROUPED_NUMBER.fullmatch(text):
        return Decimal(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    return Decimal(text.replace(",", ".")) if _DECIMAL_COMMA.fullmatch(text) else None


def truth_in(text: str) -> bool | None:
    """Returns the boolean that a whole text spells, as true, false, yes or no, or else None."""
    return _TRUTHS.get(normalized(text))


def json_in(text: str) -> Any:
    """Returns the JSON value that a text is, or holds in a Markdown code fence, or else the text itself."""
    fenced = _FENCED.search(text)
    for candidate in (text.strip().rstrip("."), *(fenced.groups() if fenced else ())):
        with suppress(ValueError, RecursionError):
            return json.loads(candidate, parse_float=_finite, parse_constant=_finite)
    return text


def _finite(digits: str) -> float:
    """Parses a number, and refuses NaN and infinity, which Python takes although JSON has neither."""
    if not math.isfinite(number := float(digits)):
        raise ValueError(f"{digits} is not a finite number")
    return number


def matches(expected: Any, given: Any) -> bool:
    """Tells whether the JSON value `given` is what a label expects.

    An object may have fields that the label leaves out, and a list must have the label's items in order.
    Null, a blank text and an absent field are all the same. Two texts are never read as numbers, so that the
    invoice number 007 differs from 7.
    """
    if _is_blank(expected) or _is_blank(given):
        return _is_blank(expected) and _is_blank(given)
    if isinstance(expected, dict) and expected:
        return isinstance(given, dict) and all(is_right for *_, is_right in fields_of(expected, given))
    if isinstance(expected, list):
        return isinstance(given, list) and len(given) == len(expected) and all(map(matches, expected, given))
    if isinstance(expected, bool) or isinstance(given, bool):
        return _as_truth(expected) is _as_truth(given)
    if is_number(expected) or is_number(given):
        return _as_number(expected) == _as_number(given)
    if isinstance(expected, str) and isinstance(given, str):
        return normalized(expected) == normalized(given)
    return bool(expected == given)


def fields_of(expected: dict[str, Any], given: Any) -> Iterator[tuple[str, Any, Any, bool]]:
    """Yields the name, the label, the answer and the verdict of each field that a label has.

    A nested field is named as in `vendor.name`, and a list is one field. If `given` is no object, every field
    is missed.
    """
    is_object = isinstance(given, dict)
    found = {unicodedata.normalize("NFC", name): x for name, x in given.items()} if is_object else {}
    for name, wanted in expected.items():
        value = found.get(name)
        if isinstance(wanted, dict) and wanted:
            inner = fields_of(wanted, {} if is_object and value is None else value)
            yield from ((f"{name}.{path}", label, answer, right) for path, label, answer, right in inner)
        else:
            yield name, wanted, value, is_object and matches(wanted, value)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _as_truth(value: Any) -> bool | None:
    return value if isinstance(value, bool) else truth_in(value) if isinstance(value, str) else None


def _as_number(value: Any) -> Decimal | None:
    return Decimal(repr(value)) if is_number(value) else number_in(value) if isinstance(value, str) else None
