"""This module rewrites JSON schema keywords that pydantic and zod emit, and llguidance does not support.

No rewrite allows an answer that the original schema forbids. A keyword without a supported equivalent is left
in place, so that llguidance refuses the schema.
"""

from collections.abc import Mapping
from typing import Any

from hpu_mm.utils.nesting import referenced

Schema = dict[str, Any]

_ENFORCED_FORMATS = {
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
}
_UUID = "^[0-9a-fA-F]{{8}}-[0-9a-fA-F]{{4}}-{}[0-9a-fA-F]{{3}}-[89abAB][0-9a-fA-F]{{3}}-[0-9a-fA-F]{{12}}$"
_UUID_FORMATS = {f"uuid{version}": _UUID.format(version) for version in range(1, 9)}
_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_DAY = r"(19|20)(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
DATE = rf"([1-9][0-9]{{3}}-({_MONTH_AND_DAY})|{_LEAP_DAY})"
UUID = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_KEY_FORMATS = {
    **_UUID_FORMATS,
    "uuid": _UUID.format("[1-8]"),
    "date": f"^{DATE}$",
}
# This maps a lookahead at the start of a pattern to an equivalent pattern without lookaheads.
_LOOKAHEADS = {
    r"(?!\.)": r"^[^.]|^$",  # from zod's email pattern
    r"(?!.*\.\.)": r"^([^.]|\.[^.])*\.?$",
    r"(?!^[-+.]*$)": r"[^-+.]",  # from pydantic's Decimal pattern
}
# These keywords hold one subschema, a list of subschemas, and subschemas by name, respectively.
_WITH_ONE = ("additionalItems", "additionalProperties", "contains", "items", "not", "unevaluatedProperties")
_WITH_LISTED = ("allOf", "anyOf", "items", "oneOf", "prefixItems")
_WITH_NAMED = ("$defs", "definitions", "patternProperties", "properties")
# These keywords do not restrict an object's key, which is always a string.
_ANNOTATIONS = {"title", "description", "type"}


def for_llguidance(schema: Any, root: Mapping[str, Any] | None = None) -> Any:
    """Returns a copy of a JSON schema that uses llguidance's keywords wherever an equivalent exists.

    `root` is the enclosing schema against which $ref is resolved.
    """
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") in ({}, True):  # zod writes its types never and undefined this way.
        return False
    root = schema if root is None or "$id" in schema else root
    schema = dict(schema)
    for key, value in schema.items():
        if key in _WITH_NAMED and isinstance(value, dict):
            schema[key] = {name: for_llguidance(inner, root) for name, inner in value.items()}
        elif key in _WITH_LISTED and isinstance(value, list):
            schema[key] = [for_llguidance(inner, root) for inner in value]
        elif key in _WITH_ONE:
            schema[key] = for_llguidance(value, root)
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    _rewrite_format(schema)
    _rewrite_lookaheads(schema)
    _rewrite_property_names(schema, root)
    return schema


def _rewrite_format(schema: Schema) -> None:
    """Removes a `format` that llguidance cannot enforce, which JSON Schema treats as only an annotation.

    A format for one UUID version becomes a pattern.
    """
    if isinstance(name := schema.get("format"), str) and name not in _ENFORCED_FORMATS:
        del schema["format"]
        if name in _UUID_FORMATS:
            _also_require(schema, _UUID_FORMATS[name])


def _rewrite_lookaheads(schema: Schema) -> None:
    """Removes known lookaheads from the start of the schema's `pattern`, because llguidance has none.

    An equivalent pattern for each is added under `allOf`, so the schema allows the same strings.
    """
    for lookahead, equal in _LOOKAHEADS.items():
        if isinstance(pattern := schema.get("pattern"), str) and pattern.startswith(f"^{lookahead}"):
            schema["pattern"] = "^" + pattern.removeprefix(f"^{lookahead}")
            _also_require(schema, equal)


def _also_require(schema: Schema, pattern: str) -> None:
    """Makes the schema require `pattern` in addition to its other rules."""
    schema["allOf"] = [*schema.get("allOf", ()), {"pattern": pattern}]


def _rewrite_property_names(schema: Schema, root: Mapping[str, Any]) -> None:
    """Replaces `propertyNames`, the rule for a dict's keys, with `properties` or `patternProperties`.

    The schema is changed in place. A rule that neither can express stays, so that llguidance refuses it.
    """
    names = schema.get("propertyNames")
    if isinstance(names, dict) and set(names) - _ANNOTATIONS == {"$ref"}:
        reference = str(names["$ref"])
        names = referenced(reference, root) if reference.startswith(("#/$defs/", "#/definitions/")) else None
    if not isinstance(names, dict):
        return
    rules = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
    if set(rules) == {"anyOf"} and all(isinstance(x, dict) and "const" in x for x in rules["anyOf"]):
        rules = {"enum": [option["const"] for option in rules["anyOf"]]}
    if str(rules.get("format")) not in (*_ENFORCED_FORMATS, *_UUID_FORMATS):
        rules.pop("format", None)
    if rules and ("properties" in schema or "patternProperties" in schema):
        return
    values = schema.get("additionalProperties", True)
    if "enum" in rules or "const" in rules:
        listed = rules.pop("enum") if "enum" in rules else [rules.pop("const")]
        if rules:
            return
        schema |= {"properties": dict.fromkeys(map(str, listed), values), "additionalProperties": False}
    elif rules:
        if (pattern := _key_pattern(rules)) is None:
            return
        schema |= {"patternProperties": {pattern: values}, "additionalProperties": False}
    del schema["propertyNames"]


def _key_pattern(rules: Schema) -> str | None:
    """Returns a regular expression for the keys that these `propertyNames` rules allow, or None."""
    name = rules.pop("format", None)
    if set(rules) == {"pattern"} and name is None:
        return str(rules["pattern"])
    if not rules:
        return _KEY_FORMATS.get(str(name))
    if set(rules) <= {"minLength", "maxLength"} and name is None:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None
