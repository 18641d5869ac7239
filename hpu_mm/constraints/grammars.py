"""Structured output: llguidance says which tokens keep an answer within a schema, pattern or grammar."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from, hf

from hpu_mm.config import EngineConfig
from hpu_mm.constraints.schemas import for_llguidance
from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, TokenMask
from hpu_mm.sampling_params import StructuredOutputsParams

# Given free whitespace, small models write nothing else.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Each optional key is a few Earley items at once. With llguidance's defaults, 500 fail in mid-answer.
_LIMITS = LLParserLimits(max_items_in_row=2**18, step_max_items=2**23, step_lexer_fuel=2**23)


class Grammar:
    """An answer follows any one of `definitions`.

    They are compiled once for all answers, as is the first mask.
    """

    def __init__(self, vocabulary: LLTokenizer, definitions: Sequence[str], end_ids: frozenset[int]) -> None:
        self.vocabulary = vocabulary
        self.end_ids = end_ids
        self.eos_id: int = vocabulary.eos_token
        self.starts = [LLMatcher(vocabulary, own, log_level=0, limits=_LIMITS) for own in definitions]
        self.first_bits = [bits_of(start, "is not supported") for start in self.starts]
        self.first_mask = self.union(self.first_bits)
        self.thread = ThreadPoolExecutor(1, "hpu-mm grammar")  # so a costly grammar delays no other

    def union(self, alternatives: Sequence[bytes]) -> TokenMask:
        """llguidance knows one end token. Wherever it allows that, any of the model's may end the answer."""
        bits = np.bitwise_or.reduce([np.frombuffer(own, np.uint8) for own in alternatives])
        for token in self.end_ids if _allows(bits, self.eos_id) else ():
            bits[token // 8] |= 1 << token % 8
        return TokenMask(bits.tobytes())


class _Matcher:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matchers: list[LLMatcher] = []  # of the definitions that the answer still follows
        self._bits = grammar.first_bits  # what each of them allows next
        self._last_token: int | None = None

    def accept_token(self, token_id: int) -> None:
        self._last_token = token_id

    def allowed(self) -> TokenMask | Future[TokenMask]:
        if self._last_token is None:
            return self._grammar.first_mask
        return self._grammar.thread.submit(self._mask_after, self._last_token)

    def _mask_after(self, token_id: int) -> TokenMask:
        grammar = self._grammar
        matchers = self._matchers or [start.deep_copy() for start in grammar.starts]
        if token_id in grammar.end_ids:  # the request ignores end tokens
            token_id = grammar.eos_id
        self._matchers = [
            own for own, bits in zip(matchers, self._bits, strict=True) if _allows(bits, token_id)
        ]
        self._matchers = self._matchers or matchers
        for matcher in self._matchers:
            if not matcher.is_stopped():
                matcher.consume_token(token_id)
        self._bits = [bits_of(matcher, "cannot go on") for matcher in self._matchers]
        return grammar.union(self._bits)


def _allows(bits: Any, token_id: int) -> bool:
    return bool(bits[token_id // 8] >> token_id % 8 & 1)


def bits_of(matcher: LLMatcher, verdict: str) -> bytes:
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        raise RequestError(f"the structured output {verdict}: {_first_line(matcher.get_error())}")
    return bits


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, config: EngineConfig) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._config = config
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._alive: WeakValueDictionary[Any, Grammar] = WeakValueDictionary()

    def constraint(
        self, wanted: StructuredOutputsParams, end_ids: frozenset[int] = frozenset(), calls: str | None = None
    ) -> Callable[[], Constraint]:
        """`calls` is a Lark grammar of tool calls, which the answer may follow in place of `wanted`."""
        with _explained():
            definitions = (self._definition(wanted), *([grammar_from("lark", calls)] if calls else ()))
            ends = frozenset(token for token in end_ids if 0 <= token < self._vocab_size)
            return partial(_Matcher, self._compiled(definitions, ends))

    def of_lark(self, text: str) -> Grammar:
        with _explained():
            return self._compiled((grammar_from("lark", text),), frozenset())

    def checked(self, schemas: Mapping[str, Any]) -> dict[str, Any]:
        """Returns named JSON schemas as llguidance takes them. Together they have the size limit of one."""
        with _explained():
            self._require_small(json.dumps(schemas, allow_nan=False))
            return {name: self._rewritten(schema) for name, schema in schemas.items()}

    def _require_small(self, text: str) -> None:
        if len(text) > (limit := self._config.max_schema_bytes):
            raise RequestError(
                f"its schema or pattern is over {limit} bytes; shorten it, or raise max_schema_bytes"
            )

    def vocabulary(self) -> LLTokenizer:
        with self._lock:  # it takes a second, and most engines never need it
            if self._vocabulary is None:
                reference = self._tokenizer.reference
                self._vocabulary = hf.from_tokenizer(reference, max(self._vocab_size, len(reference)))
            return self._vocabulary

    def _definition(self, wanted: StructuredOutputsParams) -> str:
        schema = {"type": "object"} if wanted.json_object else wanted.json
        given = next(
            value for value in (schema, wanted.regex, wanted.choice, wanted.grammar) if value is not None
        )
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False)
        self._require_small(text)
        if wanted.grammar is not None:
            return grammar_from("grammar", text)
        if schema is None:
            return grammar_from("choice" if wanted.regex is None else "regex", text)
        rewritten = json.dumps(self._rewritten(json.loads(text)))
        return LLMatcher.grammar_from_json_schema(rewritten, defaults=_JSON_STYLE)

    def _rewritten(self, schema: Any) -> Any:
        if _depth(schema) > (limit := self._config.max_schema_depth):
            raise RequestError(f"its schema nests over {limit} levels; flatten it, or raise max_schema_depth")
        return for_llguidance(schema)

    def _compiled(self, definitions: tuple[str, ...], end_ids: frozenset[int]) -> Grammar:
        grammar = self._alive.get((definitions, end_ids)) or Grammar(self.vocabulary(), definitions, end_ids)
        self._alive[definitions, end_ids] = grammar
        return grammar


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise RequestError(f"the structured output is not valid: {_first_line(str(error))}") from None


def _depth(value: Any) -> int:
    level = [value]
    depth = 0
    while level := [node for node in level if isinstance(node, dict | list)]:
        level = [child for node in level for child in (node.values() if isinstance(node, dict) else node)]
        depth += 1
    return depth


def _first_line(message: str) -> str:
    return " ".join(message.partition("<state>")[0].split())[:300]
