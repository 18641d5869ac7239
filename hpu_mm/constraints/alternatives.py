"""This module flattens a JSON schema into alternatives that each have one type and no combining keyword.

llguidance does the same for JSON, but keeps the result to itself. Tool calls that are not JSON need it too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from hpu_mm.chat.tagged_arguments import JSON_TYPES
from hpu_mm.errors import RequestError
from hpu_mm.utils.nesting import referenced
from hpu_mm.utils.validation import brief

# An alternative is a schema with one `type`, and only that type's keywords. Its `pattern` is a list.
Alternative = dict[str, Any]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_OBJECT_KEYWORDS = ("properties", "required", "additionalProperties", "patternProperties")
_KEYWORDS = {
    "null": (),
    "boolean": (),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": (*_OBJECT_KEYWORDS, "minProperties", "maxProperties"),
}
ALL_TYPES = frozenset(_KEYWORDS)
_MAX_DEPTH = 100  # the most subschemas that may lie within each other, counting those behind a $ref
_VISIT_COST = 64  # A visit to one subschema takes about as long as writing this many characters of a grammar.


class Budget:
    """A budget limits the work on one request's schemas, which $ref and allOf can expand exponentially."""

    def __init__(self, characters: int) -> None:
        self._left = characters

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise RequestError(
                "the tools' schemas expand to too large a grammar; simplify them, or raise max_schema_bytes"
            )


class ToolSchema:
    """A tool schema gives the alternatives of each subschema of one tool's arguments."""

    def __init__(self, name: str, root: Any, budget: Budget) -> None:
        self.name = name
        self.root = root
        self._budget = budget
        self._depth = 0

    def refuse(self, what: str) -> NoReturn:
        raise RequestError(
            f"this model's format for tool calls cannot enforce {what} in the tool {brief(self.name)}; "
            "change the tool, or offer it without strict and with tool_choice auto"
        )

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Counts one level of recursion into the schema, and refuses a schema that has too many."""
        self._budget.spend(_VISIT_COST)
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            self.refuse(f"over {_MAX_DEPTH} levels of subschemas and $ref")
        yield
        self._depth -= 1

    def alternatives(self, schema: Any) -> list[Alternative]:
        """Returns alternatives that together allow the values that the schema allows.

        oneOf counts as anyOf, since llguidance has already refused a oneOf whose branches may overlap.
        """
        if not isinstance(schema, dict):
            return _own_alternatives({}) if schema else []
        with self.nested():
            groups = [[part] for part in schema.get("allOf", ())]
            groups += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
            groups += [[self._target(schema["$ref"])]] if "$ref" in schema else []
            found = _own_alternatives(schema)
            for group in groups:
                others = [other for part in group for other in self.alternatives(part)]
                found = [both for other in others for one in found if (both := self._merged(one, other))]
            self._budget.spend(
                sum(len(one.get("enum", ())) + len(one.get("properties", ())) for one in found)
            )
            return found

    def _target(self, reference: str) -> Any:
        if reference.partition("/")[0] != "#" or (target := referenced(reference, self.root)) is None:
            self.refuse(f"the $ref {brief(reference)}")
        return target

    def _merged(self, one: Alternative, other: Alternative) -> Alternative | None:
        """Returns the alternative for the values that both allow, or None if their types or values differ."""
        self._budget.spend(_VISIT_COST // 8)
        types = {one["type"], other["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        merged = one | other | {"type": min(types)}
        if len(one) > 1 and len(other) > 1:
            self._budget.spend(len(repr((one, other))))
            if positional := merged.keys() & {"prefixItems", "patternProperties"}:
                self.refuse(f"{min(positional)} together with allOf, anyOf or $ref")
            for key in one.keys() & other.keys() - {"type", "properties"}:
                merged[key] = self._stricter(key, one[key], other[key])
            if names := [*one.get("properties", ()), *other.get("properties", ())]:
                merged["properties"] = {key: _both(member(one, key), member(other, key)) for key in names}
        if "enum" in merged:
            merged["enum"] = _of_type(merged["enum"], merged["type"])
        return None if merged.get("enum") == [] else merged

    def _stricter(self, key: str, one: Any, other: Any) -> Any:
        """Returns the value of a keyword that allows only what both of its values allow."""
        if key in ("pattern", "required"):
            return list(dict.fromkeys([*one, *other]))
        if key in ("items", "additionalProperties"):
            return _both(one, other)
        if key == "enum":
            listed = set(map(repr, other))
            return [value for value in one if repr(value) in listed]
        if key.startswith(("min", "exclusiveMin", "max", "exclusiveMax")):
            return max(one, other) if "min" in key.lower() else min(one, other)
        return one if one == other else self.refuse(f"two values of {key}")


def member(alternative: Alternative, key: str) -> Any:
    """Returns the schema of an object's member."""
    return alternative.get("properties", {}).get(key, alternative.get("additionalProperties", True))


def _own_alternatives(schema: dict[str, Any]) -> list[Alternative]:
    """Returns an alternative for each of a schema's types, without regard to its $ref, allOf and anyOf."""
    if isinstance(schema.get("items"), list):  # Drafts before 2020 write a tuple this way.
        schema = schema | {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    if "pattern" in schema:
        schema = schema | {"pattern": [schema["pattern"]]}
    types = schema.get("type", sorted(ALL_TYPES - {"integer"}))
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    found = []
    for kind in [types] if isinstance(types, str) else types:
        alternative = {"type": kind} | {key: schema[key] for key in _KEYWORDS[kind] if key in schema}
        if values is None:
            found.append(alternative)
        elif listed := _of_type(values, kind):
            found.append(alternative | ({} if kind == "null" else {"enum": listed}))
    return found


def _of_type(values: list[Any], kind: str) -> list[Any]:
    return [value for value in values if kind in JSON_TYPES[type(value)]]


def _both(one: Any, other: Any) -> Any:
    return other if one is True else one if other is True or one == other else {"allOf": [one, other]}
