"""Configures PyYAML to read YAML and JSON as people type and paste them.

One reader serves both formats, because YAML's flow style covers JSON with bare keys, single quotes and
trailing commas. PyYAML's nodes also keep each value's line and spelling, which a JSON5 parser would lose.
"""

import re
from collections import Counter
from typing import Any, ClassVar

import yaml

from hpu_mm.utils.files import without_code_fence

_TAG = "tag:yaml.org,2002:"
# This pattern matches a whole key or value in curly quotes.
_CURLY_QUOTED = re.compile(
    r"""([“”][^“”\n]*?[“”"]|[\u2018\u2019].*?[\u2018\u2019'])(?=[^\S\n]*([,:\]}#\n\0]))"""
)
# Group 1 matches a string or the "://" of a URL, so that a comment marker inside either is kept.
_STRING_OR_COMMENT = re.compile(
    r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*'|“[^”\n]*”|://)|//.*|(?<![\w/*.~])/\*(?s:.*?)\*/"""
)


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """This safe loader reads tabs and no-break spaces as spaces, and curly quotes as straight ones.

    Inside a string those characters are kept. Numbers follow JSON's syntax and not YAML 1.1's, so 1e-3 is a
    number, while a date, a time of day and 007 stay strings.
    """

    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {
        first: [(tag, form) for tag, form in listed if tag.endswith(("bool", "null", "merge"))]
        for first, listed in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        self._text = text + "\0"
        # The positions of the current string's curly quotes map to the straight quotes that they stand for.
        self._quotes: dict[int, str] = {}
        super().__init__(text)

    def peek(self, index: int = 0) -> str:
        """Returns the character `index` places ahead, with tabs, no-break spaces and curly quotes made plain.

        PyYAML's scanner finds the syntax through this method, but copies a string's content from the original
        text.
        """
        character = self._quotes.get(self.index + index) or super().peek(index)
        return " " if character in "\t\xa0" else character

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Builds a dict whose keys all stay strings, even `no`, and raises `KeyError` for a repeated key."""
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        counts = Counter(key.value for key in keys)
        for key in keys:
            key.tag = f"{_TAG}str"
            if counts[key.value] > 1:
                raise KeyError(key.value)
        return super().construct_mapping(node, deep)

    def scan_to_next_token(self) -> None:
        """Skips to the next token, and records the quotes of that token if they are curly."""
        super().scan_to_next_token()
        if quoted := _CURLY_QUOTED.match(self._text, self.index):
            straight = '"' if quoted[0][0] in "“”" else "'"
            self._quotes = {quoted.start(): straight, quoted.end() - 1: straight}


_Loader.add_implicit_resolver(f"{_TAG}null", re.compile("None$"), "N")
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?(0|[1-9]\d*)$"), "-+0123456789")
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?$"), "-+.0123456789"
)


def _as_yaml(text: str) -> str:
    """Removes a Markdown code fence, and then the comments of JSON, or else turns YAML's tabs into spaces.

    YAML allows no fence, no // or /* */ comment and no indenting tab. A text counts as JSON if it starts with
    { or [. Every line keeps its number, for error messages.
    """
    text = without_code_fence(text)
    blanked = _STRING_OR_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    if blanked.lstrip().startswith(("{", "[")):
        return blanked
    indent = min(re.findall(r"(?m)^ +(?=\S)", text), default="    ")
    return re.sub(r"(?m)^\t+", lambda tabs: indent * len(tabs[0]), text)


def compose(text: str) -> Any:
    """Parses `text` into a tree of PyYAML nodes, or returns None if the text holds no value."""
    return yaml.compose(_as_yaml(text), _Loader)


def construct(node: yaml.Node) -> Any:
    """Converts a tree of nodes to Python values, and raises `KeyError` for a key that appears twice."""
    return _Loader("").construct_document(node)
