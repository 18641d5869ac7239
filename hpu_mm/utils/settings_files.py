"""Reads settings in YAML or JSON with PyYAML, and keeps each value's line and spelling."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import yaml
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from hpu_mm.env import BOOLEANS
from hpu_mm.errors import ConfigError
from hpu_mm.utils.files import without_code_fence
from hpu_mm.utils.validation import brief, describe, plain_type, validate

_NUMBER = TypeAdapter(FiniteFloat)
_THOUSANDS = r"\s*\d+([.,]\d{3})+\s*"  # or decimals: it depends on the country
_TAG = "tag:yaml.org,2002:"
_CURLY_QUOTED = re.compile(
    r"""([“”][^“”\n]*?[“”"]|[\u2018\u2019].*?[\u2018\u2019'])(?=[^\S\n]*([,:\]}#\n\0]))"""
)
_STRING_OR_COMMENT = re.compile(
    r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*'|“[^”\n]*”|://)|//.*|(?<![\w/*.~])/\*(?s:.*?)\*/"""
)
# These settings hold only our own keys, numbers and switches, so any spelling of those is understood.
_SPELLED_FREELY = (
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "override_generation_config",
)


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Takes tabs, no-break spaces and curly quotes as syntax, and leaves them as they are inside a text.

    Numbers are JSON's, so that 1e-3 is one, and a date, a time of day or 007 stays text.
    """

    yaml_implicit_resolvers: ClassVar[dict[str, Any]] = {
        first: [(tag, form) for tag, form in listed if tag.endswith(("bool", "null", "merge"))]
        for first, listed in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        self._text = text + "\0"
        self._quotes: dict[int, str] = {}  # by index, the straight quote that a curly one stands for
        super().__init__(text)

    def peek(self, index: int = 0) -> str:
        character = self._quotes.get(self.index + index) or super().peek(index)
        return " " if character in "\t\xa0" else character

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Keeps each key as text, such as `no`, and refuses one that is given twice."""
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"]
        counts = Counter(key.value for key in keys)
        for key in keys:
            key.tag = f"{_TAG}str"
            if counts[key.value] > 1:
                raise KeyError(key.value)
        return super().construct_mapping(node, deep)

    def scan_to_next_token(self) -> None:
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
    """Removes what YAML lacks, and keeps the lines: a code fence, JSON's comments, and tabs that indent."""
    text = without_code_fence(text)
    blanked = _STRING_OR_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    if blanked.lstrip().startswith(("{", "[")):
        return blanked
    indent = min(re.findall(r"(?m)^ +(?=\S)", text), default="    ")
    return re.sub(r"(?m)^\t+", lambda tabs: indent * len(tabs[0]), text)


def parse_json(text: str, origin: str) -> Any:
    """Returns the value of JSON that a person may have typed. `origin` names it in errors."""
    with suppress(ValueError, RecursionError):  # YAML would split a surrogate pair, and takes far longer
        return json.loads(text)
    return Value.parse(text, origin).plain("it")


@dataclass(frozen=True)
class Value:
    origin: str
    node: yaml.Node

    @classmethod
    def parse(cls, text: str, origin: str) -> "Value":
        try:
            node = yaml.compose(_as_yaml(text), _Loader)
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or " ".join(str(error).split())
            where = f", line {mark.line + 1}" if mark else ""
            raise ConfigError(f"{origin}{where}: {problem}; correct it") from None
        if node is None:
            raise ConfigError(f"{origin} is empty; restore it")
        return cls(origin, node)

    @property
    def is_null(self) -> bool:
        return self.node.tag == f"{_TAG}null"

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def error(self, cause: str) -> ConfigError:
        return ConfigError(f"{self.origin}, line {self.node.start_mark.line + 1}: {cause}")

    def entries(self, name: str, keep_null: bool = False) -> dict[str, "Value"]:
        """Returns the values by key, in lower case and with underscores. What follows a dot stays as it is.

        By default, a null value counts as left out.
        """
        if not isinstance(self.node, yaml.MappingNode):
            raise self._not(name, "keys with values")
        found: dict[str, Value] = {}
        for key_node, node in self.node.value:
            key = replace(self, node=key_node)
            setting, dot, path = key.text("a key").strip().partition(".")
            spelled = re.sub(r"[\s-]+", "_", setting.lower()) + dot + path
            if spelled in found:
                raise key.error(f"{spelled} appears twice; keep one")
            found[spelled] = replace(self, node=node)
        return {key: value for key, value in found.items() if keep_null or not value.is_null}

    def items(self, name: str) -> list["Value"]:
        if not self.is_list:
            raise self._not(name, "a list")
        return [replace(self, node=node) for node in self.node.value]

    def text(self, name: str) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self._not(name, "a single value")
        return str(self.node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def number(self, name: str, low: float = 0) -> float:
        with suppress(ValidationError):
            if low <= (value := _NUMBER.validate_python(self.text(name).strip())):
                return value
        raise self._not(name, f"a number of at least {low:g}")

    def integer(self, name: str, low: int = 0) -> int:
        value = self.number(name, low)
        if not value.is_integer() or re.fullmatch(_THOUSANDS, self.text(name)):
            raise self._not(name, "a whole number in plain digits")
        return int(value)

    def checked(self, name: str, annotation: Any) -> Any:
        """Converts the value to the type of the setting `name`, and validates it against `annotation`."""
        kind = plain_type(annotation)
        readers: dict[type, Any] = {int: self.integer, float: self.number, bool: self.flag, str: self.text}
        try:
            value = readers.get(kind, self.nested)(name)
        except ConfigError:
            if kind not in (int, float) or re.fullmatch(_THOUSANDS, self.text(name)):
                raise
            raise self._not(name, describe(annotation)) from None
        if isinstance(value, str) and name != "chat_template":  # Whitespace matters in a template.
            value = value.strip()
        try:
            return validate(name, value, annotation, ConfigError)
        except ConfigError as error:
            raise self.error(str(error)) from None

    def flag(self, name: str) -> bool:
        if (value := BOOLEANS.get(self.text(name).strip().lower())) is None:
            raise self._not(name, "true or false")
        return value

    def plain(self, name: str) -> Any:
        """Returns the value as it is written, with its nulls, its keys' case and its quoted numbers."""
        try:
            return json.loads(json.dumps(_Loader("").construct_document(self.node)))
        except KeyError as error:
            raise self.error(f"{name} has {brief(error.args[0])} twice; keep one") from None
        except (yaml.YAMLError, ValueError, TypeError, RecursionError):
            raise self.error(f"{name} holds something that JSON cannot; write it out plainly") from None

    def nested(self, name: str) -> Any:
        """Returns the list or the keys and values of the setting `name`."""
        written = self.plain(name)  # it refuses an anchor that contains itself
        return self._respelled(name) if name in _SPELLED_FREELY else written

    def as_argument(self, name: str) -> str:
        """Returns the value as it would be typed after the flag of the setting `name`."""
        return self.text(name) if isinstance(self.node, yaml.ScalarNode) else json.dumps(self.nested(name))

    def _respelled(self, name: str) -> Any:
        if self.is_list:
            return [item._respelled(name) for item in self.items(name)]
        if isinstance(self.node, yaml.MappingNode):
            return {key: value._respelled(key) for key, value in self.entries(name).items()}
        return unquoted(self.text(name))

    def _not(self, name: str, expected: str) -> ConfigError:
        scalar = isinstance(self.node, yaml.ScalarNode)
        found = brief(self.node.value) if scalar else "a list" if self.is_list else "keys with values"
        return self.error(f"{name} must be {expected}, not {found}")


def unquoted(text: str) -> Any:
    """Returns the number or the boolean that a text spells, or else the text."""
    with suppress(ValidationError):
        return int(number) if (number := _NUMBER.validate_python(text.strip())).is_integer() else number
    return BOOLEANS.get(text.strip().lower(), text)
