"""The grammars of tagged and delimited calls allow what the templates write, and only valid arguments."""

import datetime
import decimal
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from hpu_mm import RequestError
from hpu_mm.constraints.call_grammars import CallGrammars
from hpu_mm.constraints.grammars import GrammarCache, GrammarSpec
from hpu_mm.constraints.schemas import for_llguidance
from tests.support.inputs.call_formats import chatters
from tests.support.inputs.random_chats import random_calls, random_tools

FAMILIES = ["qwen3.5", "gemma4"]


class Node(pydantic.BaseModel, extra="forbid"):
    size: Annotated[int, pydantic.Field(ge=3, le=40)]
    below: "Node | None" = None


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    good: bool


class Order(pydantic.BaseModel, extra="forbid"):
    tree: Node
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    pair: tuple[int, Annotated[str, pydantic.Field(max_length=2)]]
    day: datetime.date | None
    key: uuid.UUID
    price: decimal.Decimal
    names: str | Annotated[list[bool], pydantic.Field(min_length=2, max_length=3)]
    counts: dict[str, Literal[1, 2]]


def taking(**properties):
    return {"properties": properties, "required": list(properties), "additionalProperties": False}


def string(**rules):
    return {"type": "string", **rules}


SCHEMAS = [
    Order.model_json_schema(),
    taking(**{x: string(format=x) for x in ("date-time", "time", "email", "ipv4", "uri", "hostname")}),
    taking(
        a=string(pattern=r"^\d{2}$|x/$|^[$|]", maxLength=4), b=string(minLength=2, maxLength=3, pattern="é")
    ),
    taking(
        a=string(pattern=r"^(?!\.)(?!.*\.\.)[a.]{1,5}@b$"),
        b={"enum": ["1", 2, None, "", [True], {"k:": "v"}]},
    ),
    taking(
        a={},
        b={"type": ["string", "integer", "null"]},
        c={"const": False},
        d={"multipleOf": 5, "type": "integer"},
    ),
    taking(
        a={
            "type": "array",
            "prefixItems": [{"const": 1}, {"const": 2}],
            "items": {"type": "null"},
            "maxItems": 4,
        }
    ),
    taking(
        a={"type": "array", "items": [{"const": 1}], "additionalItems": False}, b={"$ref": "#/properties/a"}
    ),
    {
        "properties": {"a": {"const": 1}, "b": {"const": 2}, "c": False},
        "additionalProperties": string(maxLength=1),
    },
    {
        "allOf": [
            taking(a={"type": "number", "minimum": 4}),
            {"properties": {"a": {"type": "integer", "maximum": 6}}},
        ]
    },
    {"anyOf": [taking(a={"const": 1}), taking(b={"type": "array", "items": {"$ref": "#"}, "maxItems": 1})]},
    {"additionalProperties": False},
]


@pytest.fixture(scope="module")
def chatter(tmp_path_factory):
    return chatters(tmp_path_factory)


def compiled(model, schemas, names=None):
    checked = {name: for_llguidance(schema) for name, schema in schemas.items()}
    calls = CallGrammars(model.form, model.tokenizer, names or list(schemas), checked, 2**17)
    return GrammarCache(model.tokenizer, 512).get(GrammarSpec((calls.whole_answer(is_parallel=bool(names)),)))


def accepts(grammar, token_ids):
    matcher = grammar.starts[0].deep_copy()
    return matcher.try_consume_tokens(token_ids) == len(token_ids) and matcher.is_accepting()


def tokens_of_calls(model, calls):
    text = model.written({"role": "assistant", "content": "", "tool_calls": calls})
    return model.tokenizer.encode(text[text.index(model.form.opening) :])


def allows(model, schema, **arguments):
    calls = [{"function": {"name": "f", "arguments": arguments}}]
    return accepts(compiled(model, {"f": schema}), tokens_of_calls(model, calls))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("is_strict", [True, False])
def test_what_the_template_writes_is_allowed(chatter, name, is_strict):
    model = chatter(name)
    for seed in range(30):
        rng = random.Random(seed)
        tools = random_tools(rng)
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        grammar = compiled(model, schemas if is_strict else {}, list(schemas))
        assert accepts(grammar, tokens_of_calls(model, random_calls(rng, tools)))


def random_walk(model, grammar, rng):
    """Returns random tokens that the grammar allows. It prefers those that end a value, so that it ends."""
    closers = model.tokenizer.encode('<|"|>' if model.is_gemma else "\n")
    closers += model.spelled('"]}:@.>')
    end = model.spelled("\n</parameter>")
    matcher, token_ids = grammar.starts[0].deep_copy(), []
    while not matcher.is_accepting() and len(token_ids) < 1500:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()
        assert not matcher.is_error(), matcher.get_error()
        preferred = [[token] for token in closers if token in allowed]
        if not model.is_gemma and matcher.validate_tokens(end) == len(end):
            preferred = [end]
        preferred = preferred[: rng.choice([1, None])]
        chosen = rng.choice(preferred) if preferred and rng.random() < 0.4 else [rng.choice(allowed)]
        assert matcher.consume_tokens(chosen)
        token_ids += chosen
    return token_ids if matcher.is_accepting() else None


def check_walks(model, schema, count):
    grammar, rng = compiled(model, {"f": schema}), random.Random(0)
    walks = list(filter(None, (random_walk(model, grammar, rng) for _ in range(count))))
    assert len(walks) > count / 2
    for token_ids in walks:
        tools = [{"function": {"name": "f", "parameters": schema}}]
        _, content, calls = next(model.readings(token_ids, tools, enable_thinking=False))
        assert (content, len(calls)) == ("", 1)
        is_old = "additionalItems" in str(schema)
        kind = jsonschema.Draft7Validator if is_old else jsonschema.Draft202012Validator
        kind(schema, format_checker=kind.FORMAT_CHECKER).validate(calls[0][1])


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("index", range(len(SCHEMAS)))
def test_whatever_is_allowed_parses_to_valid_arguments(chatter, name, index):
    check_walks(chatter(name), SCHEMAS[index], 8)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"type": ["string", "integer"]}, ["123e-4 b", 12, ""], []),
        ({"anyOf": [string(pattern="^a"), {"type": "number"}, {"type": "null"}]}, ["ab", -1.5, None], ["b"]),
        ({}, ["[section]", "{", [1], True], []),
        (string(pattern="b+c|^d$"), ["abbcd", "d"], ["dd", "ac"]),
        (string(format="date"), ["2024-02-29"], ["2023-02-29"]),
        ({"type": "array", "minItems": 2, "maxItems": 3}, [[1, "a"], [1, 2, {}]], [[1], [1, 2, 3, 4]]),
        ({"type": "array", "prefixItems": [{}, string()], "minItems": 1}, [[1], [1, "a", 2]], [[], [1, 2]]),
        (
            {"type": "object", "properties": {"b": string(), "c": string()}},
            [{}, {"c": ""}, {"d": 1}],
            [{"b": 1}],
        ),
    ],
)
def test_the_edges_of_a_schema(chatter, name, schema, allowed, forbidden):
    found = [value for value in allowed + forbidden if allows(chatter(name), taking(a=schema), a=value)]
    assert found == allowed


@pytest.mark.parametrize("name", FAMILIES)
def test_a_key_that_the_parser_would_strip_is_forbidden(chatter, name):
    assert [allows(chatter(name), {}, **{key: 1}) for key in ("a b", " a", "\x1c")] == [True, False, False]


def chain(length, link):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return taking(a={"$ref": "#/$defs/d0"}) | {"$defs": definitions | {f"d{length}": string()}}


@pytest.mark.parametrize(
    ("names", "schema", "named"),
    [
        (FAMILIES, taking(a=string(format="ipv6")), "the format ipv6 in the tool 'f'"),
        (FAMILIES, taking(a=string(pattern="(^a|b)c")), "inside parentheses"),
        (["gemma4"], taking(a={"prefixItems": [{}] * 65}), "over 64 prefixItems"),
        (FAMILIES, {"minProperties": 1}, "minProperties"),
        (FAMILIES, {"patternProperties": {"^a": {}}}, "patternProperties"),
        (FAMILIES, taking(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (FAMILIES, taking(a={"oneOf": [string(), string(minLength=1)]}), "oneOf"),
        (FAMILIES, {"type": "string"}, "not an object"),
        (FAMILIES, {"properties": 3}, "not valid"),
        (FAMILIES, chain(120, lambda ref: ref), "over 100 levels"),
        (FAMILIES, chain(40, lambda ref: {"anyOf": [ref, ref]}), "too large a grammar"),
        (["gemma4"], taking(a={"type": "object", "maxProperties": 1}), "maxProperties"),
        (["qwen3.5"], taking(**{"a>b": {}}), "the parameter name 'a>b'"),
        (["qwen3.5"], taking(a={"anyOf": [string(), {"type": "integer", "minimum": 1}]}), "a choice between"),
    ],
)
def test_what_a_format_cannot_express_is_refused_by_name(chatter, names, schema, named):
    for name in names:
        with pytest.raises(RequestError, match=named):
            compiled(chatter(name), {"f": schema})


@pytest.mark.parametrize("name", FAMILIES)
def test_thousands_of_optional_parameters(chatter, name):
    schema = {
        "properties": {f"k{i}": {"type": "boolean"} for i in range(3000)},
        "additionalProperties": False,
    }
    assert allows(chatter(name), schema, k1=True, k2999=False)
