"""This module makes a strict tool's arguments follow its schema, while the model chooses whether to call it.

The answer is unconstrained until it names a strict tool and begins the arguments in JSON. From there a
grammar constrains that JSON object, and after it the answer is unconstrained again. If the model's
own format is not JSON, the grammar also takes over where any call in that format begins.
"""

import copy
import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hpu_mm.chat.tool_formats import CALL_STYLE
from hpu_mm.constraints.call_grammars import FUNCTION_TAG, CallGrammars
from hpu_mm.constraints.definitions import lark_definition
from hpu_mm.constraints.grammars import Grammar, GrammarCache, GrammarSpec
from hpu_mm.constraints.matchers import EMPTY, SharedMatcher
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, ConstraintSpec, TokenMask

# A call's head is the text that comes before its arguments, and names the tool.
_HEAD_BYTES = 256  # the most bytes that a head may have besides the tool's name
# The JSON head ends before its key's closing quote, as the token with that quote may reach into the value.
_HEADS = (r'"name":\s*"({})",\s*"(?:arguments|parameters)', r"<function=({})>\s*(?=\{{)")
_BARE_HEAD = r"({})(?:\[ARGS\])?(?=\{{)"
_OWN_FORMAT = ""  # This stands in place of a tool's name, for the grammar of any call in the model's format.


@dataclass(frozen=True)
class StrictCallsSpec(ConstraintSpec):
    """This spec constrains a strict tool's arguments in the model's own format, and in JSON after its name.

    All other text is free, including calls in any other form.
    """

    tools: tuple[tuple[str, GrammarSpec], ...]  # each strict tool's name and the grammar of its arguments
    heads: tuple[str, ...]  # the patterns of a call's head, with {} in place of the strict tools' names
    opening_id: int | None  # the special token that is the head of a call in the model's own format

    @classmethod
    def of(cls, calls: CallGrammars) -> "StrictCallsSpec":
        """Returns the spec for the tools that have a schema in `calls`."""
        form = calls.form
        definitions = {name: lark_definition(_arguments_lark(x)) for name, x in calls.schemas.items()}
        if form.syntax != "json":
            # A head with the tool's name would come too late, as one token may be {} and end the arguments.
            definitions[_OWN_FORMAT] = calls.begun_call()
        heads = (
            *[f"{FUNCTION_TAG}()"] * (form.syntax == "tagged"),
            *_HEADS,
            *[_BARE_HEAD] * form.has_bare_names,
        )
        opening_id = calls.tokenizer.special_ids[form.opening] if form.markers else None
        return cls(tuple((name, GrammarSpec((x,))) for name, x in definitions.items()), heads, opening_id)


class _CompiledTools(NamedTuple):
    grammars: Mapping[bytes, Grammar]  # the grammar of the arguments, by tool name
    head: re.Pattern[bytes]  # matches the head of a call to any strict tool, and captures the name
    opening_id: int | None
    tail_bytes: int  # how many bytes of the latest text are searched for a head
    tokenizer: Tokenizer
    any_token: TokenMask


def compile_strict_calls(
    spec: StrictCallsSpec, grammars: GrammarCache, tokenizer: Tokenizer, vocab_size: int
) -> Callable[[], Constraint]:
    """Compiles each strict tool's grammar, and returns a function that makes one sequence's constraint."""
    compiled = {name.encode(): grammars.get(grammar) for name, grammar in spec.tools}
    names = "|".join(map(re.escape, sorted(dict(spec.tools).keys() - {_OWN_FORMAT}, key=len, reverse=True)))
    head = re.compile("|".join(form.format(names) for form in spec.heads).encode())
    tail_bytes = _HEAD_BYTES + max(map(len, compiled))
    any_token = TokenMask.of(np.ones(vocab_size, bool))
    tools = _CompiledTools(compiled, head, spec.opening_id, tail_bytes, tokenizer, any_token)
    return partial(_StrictCallsConstraint, tools)


def _arguments_lark(schema: Any) -> str:
    """Returns a Lark grammar of a call's arguments, with the punctuation that may share a token with them."""
    return f"""
        start: (/":[ \\n]{{0,2}}/ arguments /[ \\n]{{0,2}}\\}}/ | arguments) /[ \\n\\],;]{{1,8}}/?
        arguments: %json {json.dumps({"type": "object", **schema, "x-guidance": CALL_STYLE})}
    """


class _StrictCallsConstraint:
    """This constraint allows any token until a call names a strict tool, then masks that call's arguments."""

    def __init__(self, tools: _CompiledTools) -> None:
        self._tools = tools
        self._tail = b""  # the latest text outside of any call's arguments
        # This holds the tool's grammar and matcher while the answer is inside a call's arguments.
        self._call: tuple[Grammar, SharedMatcher] | None = None
        self._prefix = EMPTY  # the tokens that the call's matcher has consumed
        self._unread: list[int] = []  # the tokens that the call's matcher has yet to consume

    def accept_token(self, token_id: int) -> None:
        if self._call:
            self._unread = [token_id]
            return
        tools = self._tools
        self._tail = self._tail[-tools.tail_bytes :] + tools.tokenizer.token_bytes(token_id, True)
        if token_id == tools.opening_id:
            self._begin(_OWN_FORMAT.encode(), b"")
        elif head := tools.head.search(self._tail):
            self._begin(head[head.lastindex or 0], self._tail[head.end() :])

    def _begin(self, name: bytes, written: bytes) -> None:
        """Enters a call's grammar. `written` is the text by which the last token has gone past the head."""
        grammar = self._tools.grammars[name]
        self._call = grammar, SharedMatcher(grammar.starts[0], grammar.eos_id)
        self._prefix = EMPTY
        self._unread = grammar.vocabulary.tokenize_bytes(written)
        self._tail = b""

    def allowed(self) -> TokenMask | Future[TokenMask]:
        if self._call is None:
            return self._tools.any_token
        grammar, matcher = self._call
        return grammar.thread.submit(self._next_mask, matcher)

    def guess(self, mask: TokenMask) -> int | None:
        return self._call[0].guesser.guess(self._prefix, mask) if self._call else None

    def fork(self) -> Constraint | None:
        return copy.copy(self) if not self._call or self._call[1].can_roll_back else None

    def _next_mask(self, matcher: SharedMatcher) -> TokenMask:
        """Returns the next mask inside a call, and leaves the call once it is complete or does not match."""
        unread, self._unread = self._unread, []
        if (prefix := matcher.read_unfinished(self._prefix, unread)) is None:
            self._call = None
            return self._tools.any_token
        self._prefix = prefix
        return TokenMask(matcher.next_bits())
