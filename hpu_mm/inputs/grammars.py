"""Structured output: llguidance says which tokens keep an answer within a schema, pattern or choice."""

import json
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from, hf

from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.request import Constraint, TokenMask
from hpu_mm.sampling_params import StructuredOutputsParams
from hpu_mm.tokenizer import Tokenizer

# Given free whitespace, small models write nothing else.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class _Matcher:
    def __init__(self, prototype: LLMatcher) -> None:
        self._matcher = prototype.deep_copy()

    def allowed(self) -> TokenMask:
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise RequestError(
                f"the structured output cannot go on: {_first_line(self._matcher.get_error())}"
            )
        return TokenMask(bits)

    def note(self, token_id: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, config: EngineConfig) -> None:
        self._tokenizer, self._vocab_size, self._config = tokenizer, vocab_size, config
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def constraint(self, wanted: StructuredOutputsParams) -> Callable[[], Constraint]:
        try:
            prototype = LLMatcher(self._load_vocabulary(), self._grammar(wanted), log_level=0)
            _Matcher(prototype).allowed()  # so that it fails here, and not in the step loop
        except RequestError as error:
            raise RequestError(str(error).replace("cannot go on", "is not supported")) from None
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"the structured output is not valid: {_first_line(str(error))}") from None
        return partial(_Matcher, prototype)

    def _load_vocabulary(self) -> LLTokenizer:
        with self._lock:  # it takes a second, and most engines never need it
            if self._vocabulary is None:
                reference = self._tokenizer.reference
                self._vocabulary = hf.from_tokenizer(reference, max(self._vocab_size, len(reference)))
            return self._vocabulary

    def _grammar(self, wanted: StructuredOutputsParams) -> str:
        schema = {"type": "object"} if wanted.json_object else wanted.json
        given = next(value for value in (schema, wanted.regex, wanted.choice) if value is not None)
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False)
        if len(text) > (most := self._config.max_schema_bytes):
            raise RequestError(
                f"its schema or pattern is over {most} bytes; shorten it, or raise max_schema_bytes"
            )
        if schema is None:
            return grammar_from("choice" if wanted.regex is None else "regex", text)
        if _depth(json.loads(text)) > (most := self._config.max_schema_depth):
            raise RequestError(f"its schema nests over {most} levels; flatten it, or raise max_schema_depth")
        return LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [node for node in level if isinstance(node, dict | list)]:
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]
        depth += 1
    return depth


def _first_line(message: str) -> str:
    return " ".join(message.partition("<state>")[0].split())[:300]
