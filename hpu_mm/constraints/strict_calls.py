"""Holds the arguments of a strict tool to its schema, while the model is free to call it or not.

The answer is unconstrained until it has begun a call to such a tool. From there a grammar writes the JSON
object of the arguments, and then the answer is free again.
"""

import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher

from hpu_mm.chat.tool_formats import CALL_STYLE
from hpu_mm.constraints.grammars import Grammar, Grammars, bits_of
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, TokenMask

_HEAD_BYTES = 256  # a call's start is at most this much longer than its tool's name
# The first form ends before its key's closing quote, as the token with that quote may reach into the value.
_HEADS = (r'"name":\s*"({})",\s*"(?:arguments|parameters)', r"<function=({})>\s*(?=\{{)")
_BARE_HEAD = r"({})(?:\[ARGS\])?(?=\{{)"


class _Tools(NamedTuple):
    grammars: Mapping[bytes, Grammar]  # by the tool's name
    head: re.Pattern[bytes]
    tail_bytes: int
    tokenizer: Tokenizer
    free: TokenMask


def strict_calls(
    schemas: Mapping[str, Any],
    has_bare_names: bool,
    grammars: Grammars,
    tokenizer: Tokenizer,
    vocab_size: int,
) -> Callable[[], Constraint]:
    """`schemas` has the schema of each strict tool's arguments, from `Grammars.checked`."""
    compiled = {name.encode(): grammars.of_lark(_lark(own)) for name, own in schemas.items()}
    names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True)))
    head = "|".join(form.format(names) for form in (*_HEADS, *[_BARE_HEAD] * has_bare_names))
    tail_bytes = _HEAD_BYTES + max(map(len, compiled))
    free = TokenMask.of(np.ones(vocab_size, bool))
    return partial(_StrictCalls, _Tools(compiled, re.compile(head.encode()), tail_bytes, tokenizer, free))


def _lark(schema: Any) -> str:
    """Returns the grammar of the arguments, with the punctuation that may share a token with either end."""
    return f"""
        start: (/":[ \\n]{{0,2}}/ arguments /[ \\n]{{0,2}}\\}}/ | arguments) /[ \\n\\],;]{{1,8}}/?
        arguments: %json {json.dumps({"type": "object", **schema, "x-guidance": CALL_STYLE})}
    """


class _StrictCalls:
    def __init__(self, tools: _Tools) -> None:
        self._tools = tools
        self._tail = b""  # the latest text outside any arguments
        self._call: tuple[Grammar, LLMatcher] | None = None
        self._unread: list[int] = []  # the tokens that the call's matcher has yet to consume

    def accept_token(self, token_id: int) -> None:
        if self._call:
            self._unread = [token_id]
            return
        tools = self._tools
        self._tail = self._tail[-tools.tail_bytes :] + tools.tokenizer.token_bytes(token_id, True)
        if head := tools.head.search(self._tail):
            grammar = tools.grammars[head[head.lastindex or 0]]
            self._call = grammar, grammar.starts[0].deep_copy()
            self._unread = grammar.vocabulary.tokenize_bytes(self._tail[head.end() :])
            self._tail = b""

    def allowed(self) -> TokenMask | Future[TokenMask]:
        return self._call[0].thread.submit(self._next_mask, *self._call) if self._call else self._tools.free

    def _next_mask(self, grammar: Grammar, matcher: LLMatcher) -> TokenMask:
        unread, self._unread = self._unread, []
        if matcher.try_consume_tokens(unread) < len(unread) or matcher.is_accepting():
            self._call = None
            return self._tools.free
        return TokenMask(bits_of(matcher, "cannot go on"))
