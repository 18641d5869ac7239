"""This module writes JSON schemas, regular expressions and choices as llguidance's grammar definitions."""

import json
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, grammar_from

from hpu_mm.config import EngineConfig
from hpu_mm.constraints.grammars import as_request_error
from hpu_mm.constraints.schemas import for_llguidance
from hpu_mm.errors import RequestError
from hpu_mm.sampling_params import StructuredOutputsParams
from hpu_mm.utils.nesting import nesting_depth

# The separators are fixed, because a small model that may write any whitespace writes nothing else.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@as_request_error()
def structured_output_definition(wanted: StructuredOutputsParams, config: EngineConfig) -> str:
    """Returns a structured output as a grammar string for llguidance's `LLMatcher`.

    Raises `RequestError` if the structure is malformed, or exceeds the limits on size and nesting.
    """
    schema = {"type": "object"} if wanted.json_object else wanted.json
    given = next(
        value for value in (schema, wanted.regex, wanted.choice, wanted.grammar) if value is not None
    )
    text = given if isinstance(given, str) else json.dumps(given, allow_nan=False)
    _check_size(text, config)
    if wanted.grammar is not None:
        return grammar_from("grammar", text)
    if schema is None:
        return grammar_from("choice" if wanted.regex is None else "regex", text)
    rewritten = json.dumps(_rewritten(json.loads(text), config))
    return LLMatcher.grammar_from_json_schema(rewritten, defaults=_JSON_STYLE)


@as_request_error()
def lark_definition(text: str) -> str:
    """Converts a grammar in Lark syntax to the grammar string that llguidance's `LLMatcher` takes."""
    return grammar_from("lark", text)


@as_request_error()
def checked_schemas(schemas: Mapping[str, Any], config: EngineConfig) -> dict[str, Any]:
    """Returns named JSON schemas rewritten for llguidance. `max_schema_bytes` limits their total size."""
    _check_size(json.dumps(schemas, allow_nan=False), config)
    return {name: _rewritten(schema, config) for name, schema in schemas.items()}


def _check_size(text: str, config: EngineConfig) -> None:
    if len(text.encode(errors="surrogatepass")) > (limit := config.max_schema_bytes):
        raise RequestError(
            f"the schema or pattern is over {limit} bytes; shorten it, or raise max_schema_bytes"
        )


def _rewritten(schema: Any, config: EngineConfig) -> Any:
    if nesting_depth(schema) > (limit := config.max_schema_depth):
        raise RequestError(f"the schema nests over {limit} levels; flatten it, or raise max_schema_depth")
    return for_llguidance(schema)
