"""Combines thinking, tools and a structured output into one constraint and one scope for stop strings."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from hpu_mm.chat.stop_scope import ChatStopScope
from hpu_mm.chat.thinking import Thinking, ThinkingPhase
from hpu_mm.chat.tool_formats import ToolFormat, arguments_of
from hpu_mm.constraints.grammars import Grammars
from hpu_mm.constraints.strict_calls import strict_calls
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, Request


class ChatStyle(NamedTuple):
    """What an answer may hold beside its text. A plain completion has none of it."""

    thinking: Thinking | None = None
    thinking_budget: int | None = None  # in tokens
    functions: Mapping[str, Mapping[str, Any]] = {}  # the tools that are offered, by name
    may_call: bool = False  # in place of a structured output
    parallel_calls: bool = True


class AnswerRules(NamedTuple):
    grammars: Grammars
    tokenizer: Tokenizer
    tool_format: ToolFormat
    vocab_size: int
    max_model_len: int

    def applied(self, request: Request, style: ChatStyle, end_ids: frozenset[int]) -> Request:
        params = request.params
        thinking = style.thinking
        request = replace(request, constraint=self._constraint(request, style, end_ids))
        budget = style.thinking_budget
        if budget is not None and budget >= (params.max_tokens or self.max_model_len):
            budget = None
        if thinking and (params.structured_outputs or budget is not None):
            is_strict = any(function.get("strict") for function in style.functions.values())
            ends_call = self._ends_call if style.may_call and not is_strict else None
            request = replace(
                request, constraint=thinking.before(request, self.vocab_size, budget, ends_call)
            )
        if params.stop and (thinking or style.functions):
            phase = thinking.phase_after(request.token_ids) if thinking else ThinkingPhase.ANSWERS
            scope = partial(
                ChatStopScope, phase, style.functions, self.tool_format.has_bare_names, params.stop
            )
            request = replace(request, stop_scope=scope)
        return request

    def _ends_call(self, token_id: int) -> bool:
        closing = self.tool_format.closing.encode()
        return bool(closing) and self.tokenizer.token_bytes(token_id, False).rstrip().endswith(closing)

    def _constraint(
        self, request: Request, style: ChatStyle, end_ids: frozenset[int]
    ) -> Callable[[], Constraint] | None:
        form = self.tool_format
        structure = request.params.structured_outputs
        if structure and not style.may_call:
            return self.grammars.constraint(structure, end_ids)
        strict = self.grammars.checked(
            {name: arguments_of(own) for name, own in style.functions.items() if own.get("strict")}
        )
        if structure:
            return self.grammars.constraint(
                structure,
                end_ids,
                form.grammar(style.functions, strict, style.parallel_calls, self.tokenizer),
            )
        if strict:
            return strict_calls(strict, form.has_bare_names, self.grammars, self.tokenizer, self.vocab_size)
        return None
