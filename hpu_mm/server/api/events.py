"""Parses a chat's deltas into typed events, from which chat, Responses and Messages write their replies."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from hpu_mm.chat.thinking import Thinking, ThinkingPhase, ThinkingReader
from hpu_mm.chat.tool_calls import CallReader
from hpu_mm.chat.tool_formats import ToolCall, ToolFormat
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.outputs import CompletionOutput
from hpu_mm.server.api.bodies import ChatBody
from hpu_mm.server.api.logprobs import AnswerSpeller, chat_logprob
from hpu_mm.server.http.replies import EncodedList


class FunctionCall(NamedTuple):
    """A function call is a tool call as clients get it, with an id and with its arguments as JSON text."""

    id: str
    name: str
    arguments: str


class ChatEvent(NamedTuple):
    """An event holds what one answer has gained: reasoning, text, and in its last event any tool calls."""

    answer_index: int
    reasoning: str
    text: str
    calls: list[FunctionCall]
    token_ids: list[int]
    logprobs: EncodedList
    finish_reason: str | None  # "tool_calls" takes the place of "stop" if there are calls
    stop_reason: int | str | None


def join_events(events: Sequence[ChatEvent]) -> ChatEvent:
    """Joins all events of one answer into a single event."""
    return events[-1]._replace(
        reasoning="".join(event.reasoning for event in events),
        text="".join(event.text for event in events),
        token_ids=[token for event in events for token in event.token_ids],
        logprobs=EncodedList.joined(event.logprobs for event in events),
    )


class AnswerParser:
    """The parser splits one answer's text into reasoning, content and tool calls, as the text arrives."""

    def __init__(
        self,
        body: ChatBody,
        prompt_ids: Sequence[int],
        tokenizer: Tokenizer,
        tool_format: ToolFormat,
        thinking: Thinking | None,
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._tool_format = tool_format
        phase = thinking.phase_after(prompt_ids) if thinking else ThinkingPhase.ANSWERS
        self._thinking = ThinkingReader(phase)
        self._hidden = _HiddenTokens(None if body.include_reasoning else thinking, phase)
        skips = body.skip_special_tokens is not False
        self._speller = AnswerSpeller(tokenizer, prompt_ids, skips) if body.logprobs else None
        self._num_spelled = 0
        tools = {tool.function.name: tool.function.parameters for tool in body.callable_tools}
        self._text_calls = (
            CallReader(tools, tool_format.has_bare_names, body.may_call_or_answer) if tools else None
        )
        # This reader looks for tool calls inside the reasoning, since a model may call without closing it.
        self._thought_calls = CallReader(tools) if tools else None
        self._echo = _continued_text(body) if body.echo else ""

    def parse(self, delta: CompletionOutput) -> ChatEvent:
        """Returns the event for the answer's next delta. Text that may be part of a call is held back."""
        reason = delta.finish_reason
        token_ids = list(self._hidden.visible(delta.token_ids))
        thought, text = self._thinking.feed(delta.text, is_last=bool(reason))
        thought, calls = self._calls_in_thought(thought, reason)
        if self._text_calls:
            text = self._text_calls.feed(text)
            if reason:
                rest, found = self._text_calls.finish()
                text += rest
                calls += found
        text, self._echo = self._echo + text, ""
        return ChatEvent(
            delta.index,
            thought if self._body.include_reasoning else "",
            text,
            [self._function_call(call) for call in (calls if self._body.parallel_tool_calls else calls[:1])],
            token_ids,
            self._logprobs(delta),
            "tool_calls" if calls and reason == "stop" else reason,
            delta.stop_reason,
        )

    def _calls_in_thought(self, thought: str, finish_reason: str | None) -> tuple[str, list[ToolCall]]:
        """Returns the reasoning text that can be sent, and the tool calls at the end of unclosed reasoning.

        A call counts only if the model stops right after it. Any other call in the reasoning stays text,
        because the model was only considering it.
        """
        if (reader := self._thought_calls) is None:
            return thought, []
        thought = reader.feed(thought)
        phase = self._thinking.phase
        if phase is ThinkingPhase.THINKS and finish_reason == "stop":
            rest, calls = reader.finish(only_last=True)
            return thought + rest, calls
        if finish_reason or phase not in (ThinkingPhase.MAY_THINK, ThinkingPhase.THINKS):
            thought += reader.release()
            self._thought_calls = None
        return thought, []

    def _function_call(self, call: ToolCall) -> FunctionCall:
        return FunctionCall(
            self._tool_format.new_id(), call.name, json.dumps(call.arguments, ensure_ascii=False)
        )

    def _logprobs(self, delta: CompletionOutput) -> EncodedList:
        spelled = self._speller.add(delta) if self._speller else []
        shown = spelled[max(0, self._hidden.count - self._num_spelled) :]
        self._num_spelled += len(spelled)
        top, as_ids = self._body.top_logprobs or 0, bool(self._body.return_tokens_as_token_ids)
        return EncodedList([chat_logprob(token, top, self._tokenizer, as_ids) for token in shown])


class _HiddenTokens:
    """This filter counts and drops the tokens of hidden reasoning, whose ids and logprobs would spell it."""

    def __init__(self, thinking: Thinking | None, phase: ThinkingPhase) -> None:
        self.count = 0
        self._thinking = thinking
        self._phase = phase

    def visible(self, token_ids: Sequence[int]) -> Sequence[int]:
        """Takes the answer's next tokens, and returns those that come after the reasoning."""
        if self._thinking is None:
            return token_ids
        for index, token in enumerate(token_ids):
            opens = self._phase is ThinkingPhase.MAY_THINK and token == self._thinking.opening_id
            if not (opens or self._phase is ThinkingPhase.THINKS):
                self._phase = ThinkingPhase.ANSWERS
                return token_ids[index:]
            self._phase = (
                ThinkingPhase.ANSWERS if token == self._thinking.closing_id else ThinkingPhase.THINKS
            )
            self.count += 1
        return []


def _continued_text(body: ChatBody) -> str:
    """Returns the text of the last message if it is the assistant's, which the answer then continues."""
    last = body.messages[-1]
    content = last.get("content") if last.get("role") == "assistant" else None
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))
