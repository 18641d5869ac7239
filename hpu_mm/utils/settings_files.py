"""Reads typed values from YAML or JSON settings files, with the file and the line in every error."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import yaml
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from hpu_mm.env import BOOLEANS
from hpu_mm.errors import ConfigError
from hpu_mm.utils import lenient_yaml
from hpu_mm.utils.validation import brief, describe, plain_type, validate

_NUMBER = TypeAdapter(FiniteFloat)
# A number such as 8.192 or 8,192 is ambiguous: its separator marks thousands or decimals, by country.
_THOUSANDS = r"\s*\d+([.,]\d{3})+\s*"
# These settings hold only keys that hpu-mm defines, with numbers and booleans. So the case and the dashes of
# their keys can be normalized, and their quoted numbers unquoted, without changing a user's text.
_RESPELLED_SETTINGS = (
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "override_generation_config",
)


def parse_json(text: str, origin: str) -> Any:
    """Parses JSON that may have comments, trailing commas or odd quotes. `origin` names it in errors."""
    # Strict JSON is tried first, because PyYAML splits surrogate pairs and is far slower.
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return Value.parse(text, origin).plain("the JSON")


@dataclass(frozen=True)
class Value:
    """A `Value` wraps one value of a settings file, and remembers its line and how it was spelled.

    Each method reads the value as one type. If the value has another, the method raises a `ConfigError` whose
    message calls the value `name`.
    """

    origin: str  # This text names the file in error messages.
    node: yaml.Node

    @classmethod
    def parse(cls, text: str, origin: str) -> "Value":
        """Parses a YAML or JSON text, and returns the top-level value. `origin` names the file in errors."""
        try:
            node = lenient_yaml.compose(text)
        except (yaml.YAMLError, RecursionError) as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or " ".join(str(error).split())
            where = f", line {mark.line + 1}" if mark else ""
            raise ConfigError(f"{origin}{where}: {problem}; correct the syntax") from None
        if node is None:
            raise ConfigError(f"{origin} is empty; restore the file's content")
        return cls(origin, node)

    @property
    def is_null(self) -> bool:
        return self.node.tag == "tag:yaml.org,2002:null"

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    def error(self, cause: str) -> ConfigError:
        """Returns a `ConfigError` whose message is the file, this value's line and `cause`."""
        return ConfigError(f"{self.origin}, line {self.node.start_mark.line + 1}: {cause}")

    def entries(self, name: str, keep_null: bool = False) -> dict[str, "Value"]:
        """Returns a mapping's values by key, with each key in lower case and with underscores for dashes.

        The part of a key after a dot keeps its spelling. Null values are dropped unless `keep_null` is set.
        """
        if not isinstance(self.node, yaml.MappingNode):
            raise self._wrong_type(name, "keys with values")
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
            raise self._wrong_type(name, "a list")
        return [replace(self, node=node) for node in self.node.value]

    def text(self, name: str) -> str:
        """Returns a scalar as it is written, so that the version 1.10 does not become the number 1.1."""
        if not isinstance(self.node, yaml.ScalarNode):
            raise self._wrong_type(name, "a single value")
        # The round trip through UTF-16 joins the surrogate pairs that PyYAML leaves split.
        return str(self.node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def number(self, name: str, low: float = 0) -> float:
        with suppress(ValidationError):
            if low <= (value := _NUMBER.validate_python(self.text(name).strip())):
                return value
        raise self._wrong_type(name, f"a number of at least {low:g}")

    def integer(self, name: str, low: int = 0) -> int:
        value = self.number(name, low)
        if not value.is_integer() or re.fullmatch(_THOUSANDS, self.text(name)):
            raise self._wrong_type(name, "a whole number in plain digits")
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
            raise self._wrong_type(name, describe(annotation)) from None
        if isinstance(value, str) and name != "chat_template":  # Whitespace matters in a template.
            value = value.strip()
        try:
            return validate(name, value, annotation, ConfigError)
        except ConfigError as error:
            raise self.error(str(error)) from None

    def flag(self, name: str) -> bool:
        """Reads a boolean, spelled as true/false, yes/no, on/off or 1/0."""
        if (value := BOOLEANS.get(self.text(name).strip().lower())) is None:
            raise self._wrong_type(name, "true or false")
        return value

    def plain(self, name: str) -> Any:
        """Returns the value as JSON data, keeping nulls, the case of keys, and quoted numbers as strings."""
        try:
            return json.loads(json.dumps(lenient_yaml.construct(self.node)))
        except KeyError as error:
            raise self.error(f"{name} has {brief(error.args[0])} twice; keep one") from None
        except (yaml.YAMLError, ValueError, TypeError, RecursionError):
            raise self.error(
                f"{name} holds something that JSON cannot express; "
                "write the value without YAML tags or recursive anchors"
            ) from None

    def nested(self, name: str) -> Any:
        """Returns the list or dict that is the value of the setting `name`, as plain Python data.

        Where hpu-mm defines the keys, as in `limit_mm_per_prompt`, they are put in lower case with
        underscores, and quoted numbers and booleans are unquoted.
        """
        written = self.plain(name)  # This call refuses a recursive anchor, on which _respelled would not end.
        return self._respelled(name) if name in _RESPELLED_SETTINGS else written

    def as_argument(self, name: str) -> str:
        """Returns the value as it would be typed after the flag of the setting `name`."""
        return self.text(name) if isinstance(self.node, yaml.ScalarNode) else json.dumps(self.nested(name))

    def _respelled(self, name: str) -> Any:
        if self.is_list:
            return [item._respelled(name) for item in self.items(name)]
        if isinstance(self.node, yaml.MappingNode):
            return {key: value._respelled(key) for key, value in self.entries(name).items()}
        return unquoted(self.text(name))

    def _wrong_type(self, name: str, expected: str) -> ConfigError:
        scalar = isinstance(self.node, yaml.ScalarNode)
        found = brief(self.node.value) if scalar else "a list" if self.is_list else "keys with values"
        return self.error(f"{name} must be {expected}, not {found}")


def unquoted(text: str) -> Any:
    """Converts a string that spells a number or a boolean to that value, and returns any other unchanged."""
    with suppress(ValidationError):
        return int(number) if (number := _NUMBER.validate_python(text.strip())).is_integer() else number
    return BOOLEANS.get(text.strip().lower(), text)
