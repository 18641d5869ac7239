"""Validates settings against their pydantic annotations, and words the errors for users."""

import math
import re
import reprlib
from dataclasses import MISSING, Field, field, fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic
from pydantic.fields import FieldInfo

from hpu_mm.errors import HpuMmError

_ABRIDGED = reprlib.Repr()
_ABRIDGED.maxlevel = 2
_ABRIDGED.maxstring = _ABRIDGED.maxother = _ABRIDGED.maxlong = 200
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

_TYPE_WORDS = {bool: "True or False", int: "an integer", float: "a number", str: "a string", dict: "a dict"}
_BOUND_WORDS = {
    ("ge",): " of at least {ge}",
    ("gt",): " above {gt}",
    ("le",): " of at most {le}",
    ("ge", "le"): " from {ge} to {le}",
    ("gt", "le"): " above {gt} and at most {le}",
}


def is_integer(value: Any) -> bool:
    """Returns whether `value` is an integer of Python or NumPy. A bool is not one."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    """Returns whether `value` is a real number of Python or NumPy. A bool or NaN is not one."""
    return isinstance(value, Real) and not isinstance(value, bool) and value == value


def brief(value: Any) -> str:
    """Returns a repr of at most 60 characters, so that an error message never echoes a large payload."""
    text = _ABRIDGED.repr(value[:60] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def printable(text: str) -> str:
    """Returns the text with control characters and lone surrogates written as backslash escapes.

    XML cannot hold most of these characters, and a terminal would act on them.
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _from_numpy(value: Any) -> Any:
    return int(value) if is_integer(value) else float(value) if is_number(value) else value


# These types accept NumPy's scalars, and refuse bools and strings. The bound of -inf refuses NaN.
Integer = Annotated[int, pydantic.Field(strict=True), pydantic.BeforeValidator(_from_numpy)]
Number = Annotated[float, pydantic.Field(strict=True, ge=-math.inf), pydantic.BeforeValidator(_from_numpy)]
PositiveInteger = Annotated[Integer, pydantic.Field(ge=1)]
NonNegativeInteger = Annotated[Integer, pydantic.Field(ge=0)]


def validate(name: str, value: Any, annotation: Any, error: type[HpuMmError]) -> Any:
    """Returns `value` as pydantic converts it, or raises `error` with the setting's name and valid values.

    pydantic's own message is not used, because it echoes the whole input and lists every wrong item.
    """
    try:
        return _adapter(annotation).validate_python(value)
    except pydantic.ValidationError:
        raise error(f"{name} must be {describe(annotation)}, not {brief(value)}") from None


def validate_fields(settings: Any, error: type[HpuMmError]) -> None:
    """Validates and converts a dataclass's fields in place, and raises `error` for the first invalid one.

    A field that still holds its default is not checked. `__post_init__` calls this function.
    """
    for setting in fields(settings):
        if (value := getattr(settings, setting.name)) is not setting.default:
            object.__setattr__(settings, setting.name, validate(setting.name, value, setting.type, error))


def describe(annotation: Any) -> str:
    """Returns the words that complete "<setting> must be", such as "an integer of at least 1".

    A list, or any other compound type, supplies those words as its `Field(description=...)`.
    """
    base, infos = _unwrap(annotation)
    if descriptions := [info.description for info in infos if info.description]:
        return descriptions[-1]
    if get_origin(base) is Literal:
        return f"one of {', '.join(map(repr, get_args(base)))}"
    bounds = {
        name: f"{bound:g}" if isinstance(bound, float) else bound
        for name in ("ge", "gt", "le")
        for info in infos
        for constraint in info.metadata
        if math.isfinite(bound := getattr(constraint, name, math.inf))
    }
    noun = _TYPE_WORDS.get(plain_type(annotation), f"of the type {base}")
    return noun + _BOUND_WORDS.get(tuple(bounds), "").format(**bounds)


def plain_type(annotation: Any) -> Any:
    """Returns the type of an annotation without its constraints and None, such as int, str or dict."""
    base = _unwrap(annotation)[0]
    return type(get_args(base)[0]) if get_origin(base) is Literal else get_origin(base) or base


def _unwrap(annotation: Any) -> tuple[Any, list[FieldInfo]]:
    """Strips `Annotated` and `| None`, and returns the inner type with the `Field`s that were around it."""
    origin, arguments = (
        get_origin(annotation),
        [part for part in get_args(annotation) if part is not NoneType],
    )
    if origin is Annotated or (origin in (Union, UnionType) and len(arguments) == 1):
        base, infos = _unwrap(arguments[0])
        return base, infos + [part for part in arguments[1:] if isinstance(part, FieldInfo)]
    return annotation, []


@cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotation)


def option(default: Any, help_text: str, *, one_argument: bool = False) -> Any:
    """Declares a dataclass field that is also a command-line flag.

    The flag of a list takes several arguments, or with `one_argument` a single JSON or comma-separated list.
    """
    return field(default=default, metadata={"help": help_text, "one_argument": one_argument})


def options_of(settings: Any) -> dict[str, Field[Any]]:
    """Returns the fields of a dataclass that have a default, by name."""
    return {setting.name: setting for setting in fields(settings) if setting.default is not MISSING}
