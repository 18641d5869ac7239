"""This module implements structured outputs: llguidance masks the tokens that would break a grammar."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, hf

from hpu_mm.constraints.guesses import Guesser
from hpu_mm.constraints.matchers import EMPTY, Prefix, SharedMatcher, bits_of, short_message
from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, ConstraintSpec, TokenMask

# Each optional key of a JSON schema adds a few items to the Earley parser's row. Under llguidance's default
# limits, a schema with 500 optional keys fails in the middle of an answer.
_LIMITS = LLParserLimits(max_items_in_row=2**18, step_max_items=2**23, step_lexer_fuel=2**23)
# llguidance's compiler recurses into each rule and $ref, and a stack overflow there would end the process.
_STACK_BYTES_PER_CHAR = 2**10
_MIN_STACK_BYTES, _MAX_STACK_BYTES = 2**23, 2**30
_STACK_SIZE_LOCK = threading.Lock()  # `threading.stack_size` is one setting for the whole process.

_T = TypeVar("_T")


@dataclass(frozen=True)
class GrammarSpec(ConstraintSpec):
    """This spec requires the whole answer to match at least one of llguidance's grammar `definitions`."""

    definitions: tuple[str, ...]
    end_ids: frozenset[int] = frozenset()  # the end-of-sequence tokens that may follow a complete match


class Grammar:
    """A `Grammar` is a compiled `GrammarSpec` with its first token mask. Many sequences can share one."""

    def __init__(self, vocabulary: LLTokenizer, guesser: Guesser, spec: GrammarSpec) -> None:
        self.vocabulary = vocabulary
        self.guesser = guesser
        self.end_ids = spec.end_ids
        self.eos_id: int = vocabulary.eos_token
        # Each definition has a matcher in its initial state, which a sequence copies before it advances.
        new_matcher = partial(LLMatcher, vocabulary, log_level=0, limits=_LIMITS)
        self.starts = [on_deep_stack(new_matcher, text) for text in spec.definitions]
        self.first_bits = [bits_of(start, "is not supported") for start in self.starts]
        self.first_mask = self.union(self.first_bits)
        # Each grammar computes masks in a separate thread, so that a slow grammar delays no other.
        self.thread = ThreadPoolExecutor(1, "hpu-mm grammar")

    def union(self, alternatives: Sequence[bytes]) -> TokenMask:
        """Returns the mask of the tokens that any of the given bitmasks allows.

        llguidance knows one end token. Wherever that token is allowed, so are all of the model's end tokens.
        """
        bits = np.bitwise_or.reduce([np.frombuffer(bitmask, np.uint8) for bitmask in alternatives])
        for token in self.end_ids if _allows(bits, self.eos_id) else ():
            bits[token // 8] |= 1 << token % 8
        return TokenMask(bits.tobytes())


class _Match(NamedTuple):
    """A match is the state of one definition after some tokens."""

    matcher: SharedMatcher
    prefix: Prefix
    bits: bytes  # the bitmask for the next token

    def after(self, token_id: int) -> "_Match":
        prefix = self.matcher.read(self.prefix, token_id)
        return _Match(self.matcher, prefix, self.matcher.next_bits())


class GrammarConstraint:
    """This constraint keeps one sequence within a `Grammar`, and computes masks in the grammar's thread."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matches: list[_Match] = []  # one for each definition that the answer still matches
        self._last_token: int | None = None

    def accept_token(self, token_id: int) -> None:
        self._last_token = token_id

    def allowed(self) -> TokenMask | Future[TokenMask]:
        if self._last_token is None:
            return self._grammar.first_mask
        return self._grammar.thread.submit(self._mask_after, self._last_token)

    def guess(self, mask: TokenMask) -> int | None:
        return self._grammar.guesser.guess(self._matches[0].prefix if self._matches else EMPTY, mask)

    def fork(self) -> Constraint | None:
        return copy.copy(self) if all(match.matcher.can_roll_back for match in self._matches) else None

    def _mask_after(self, token_id: int) -> TokenMask:
        """Advances the matchers that allowed this token, drops the others, and returns the next mask."""
        grammar = self._grammar
        matches = self._matches or [
            _Match(SharedMatcher(start, grammar.eos_id), EMPTY, bits)
            for start, bits in zip(grammar.starts, grammar.first_bits, strict=True)
        ]
        if token_id in grammar.end_ids:  # Generation goes on after an end token only with `ignore_eos`.
            token_id = grammar.eos_id
        matches = [match for match in matches if _allows(match.bits, token_id)] or matches
        self._matches = [match.after(token_id) for match in matches]
        return grammar.union([match.bits for match in self._matches])


class GrammarCache:
    """The grammar cache compiles grammars, and reuses each one for as long as some request still holds it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._live: WeakValueDictionary[Any, Grammar] = WeakValueDictionary()

    def get(self, spec: GrammarSpec) -> Grammar:
        """Returns the compiled grammar, and raises `RequestError` if llguidance refuses a definition."""
        # The key is not the spec itself, because the cache would then keep the spec and its grammar alive.
        key = spec.definitions, spec.end_ids
        with as_request_error():
            grammar = self._live[key] = self._live.get(key) or Grammar(self.vocabulary(), self._guesser, spec)
        return grammar

    def vocabulary(self) -> LLTokenizer:
        """Returns llguidance's view of the tokenizer. It is built on first use, since that takes a second."""
        with self._lock:
            if self._vocabulary is None:
                reference = self._tokenizer.reference
                self._vocabulary = hf.from_tokenizer(reference, max(self._vocab_size, len(reference)))
            return self._vocabulary

    @cached_property
    def _guesser(self) -> Guesser:
        return Guesser(self._tokenizer, self.vocabulary())


def on_deep_stack(compile_definition: Callable[[str], _T], definition: str) -> _T:
    """Compiles a definition in a thread whose stack has room for the longest chain of rules that it can hold.

    The stack is only address space until it is used.
    """
    size = min(_MIN_STACK_BYTES + _STACK_BYTES_PER_CHAR * len(definition), _MAX_STACK_BYTES)
    with ThreadPoolExecutor(1, "hpu-mm grammar compiler") as thread:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(size - size % 2**20)
            try:
                compiled = thread.submit(compile_definition, definition)
            finally:
                threading.stack_size(usual)
        return compiled.result()


@contextmanager
def as_request_error() -> Iterator[None]:
    """Turns the exceptions that a malformed schema or grammar causes into a `RequestError`."""
    try:
        yield
    except RequestError:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise RequestError(f"the structured output is not valid: {short_message(str(error))}") from None


def _allows(bits: Any, token_id: int) -> bool:
    return bool(bits[token_id // 8] >> token_id % 8 & 1)
