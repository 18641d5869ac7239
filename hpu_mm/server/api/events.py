"""Parses a chat's deltas into typed events, from which chat, Responses and Messages write their replies."""

import json
from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from hpu_mm.chat.thinking import THINK_TAGS, Segment, Thinking, ThinkingPhase, ThinkingReader
from hpu_mm.chat.tool_calls import CallReader
from hpu_mm.chat.tool_formats import ToolCall, ToolFormat
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.outputs import CompletionOutput
from hpu_mm.request import Request
from hpu_mm.server.api.bodies import ChatBody
from hpu_mm.server.api.logprobs import AnswerSpeller, chat_logprob
from hpu_mm.server.api.markers import MarkerFilter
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
    reasoning_tokens: int  # the tokens of the thinking and its tags, whether or not the client sees them
    text: str
    calls: list[FunctionCall]
    token_ids: list[int]
    logprobs: EncodedList
    finish_reason: str | None  # "tool_calls" takes the place of "stop" if there are calls
    stop_reason: int | str | None

    @classmethod
    def empty(cls, answer_index: int) -> "ChatEvent":
        return cls(answer_index, "", 0, "", [], [], EncodedList(), None, None)


def join_events(events: Sequence[ChatEvent]) -> ChatEvent:
    """Joins all events of one answer into a single event."""
    return events[-1]._replace(
        reasoning="".join(event.reasoning for event in events),
        reasoning_tokens=sum(event.reasoning_tokens for event in events),
        text="".join(event.text for event in events),
        token_ids=[token for event in events for token in event.token_ids],
        logprobs=EncodedList.joined(event.logprobs for event in events),
    )


class AnswerParser:
    """The parser splits one answer's text into reasoning, content and tool calls, as the text arrives."""

    def __init__(
        self,
        body: ChatBody,
        request: Request,
        tokenizer: Tokenizer,
        tool_format: ToolFormat,
        thinking: Thinking | None,
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._tool_format = tool_format
        phase = thinking.phase_after(request.token_ids) if thinking else ThinkingPhase.ANSWERS
        self._thinking = ThinkingReader(phase, thinking.tags if thinking else THINK_TAGS)
        self._thinking_tokens = _ThinkingTokens(thinking, phase)
        self._markers = MarkerFilter(request, tokenizer) if request.marker_ids else None
        self._speller = None
        if body.logprobs:
            skips = request.params.skip_special_tokens
            self._speller = AnswerSpeller(tokenizer, request.token_ids, skips, request.marker_ids)
        self._unspelled: deque[bool] = deque()  # for each token that the speller holds, True if it is shown
        self._tools = tools = {tool.function.name: tool.function.parameters for tool in body.callable_tools}
        self._text_calls = (
            CallReader(tools, tool_format.has_bare_names, body.may_call_or_answer) if tools else None
        )
        # This reader looks for tool calls inside the reasoning, since a model may call without closing it.
        self._thought_calls = CallReader(tools) if tools else None
        self._echo = _continued_text(body) if body.echo else ""

    def parse(self, delta: CompletionOutput) -> ChatEvent:
        """Returns the event for the answer's next delta. Text that may be part of a call is held back."""
        reason = delta.finish_reason
        segments = self._thinking.feed(
            self._markers.escaped(delta) if self._markers else delta.text, is_last=bool(reason)
        )
        thought, calls = self._thought(segments, reason)
        text = "".join(segment.text for segment in segments if segment.kind == "answer")
        if self._text_calls:
            text = self._text_calls.feed(text)
            if reason:
                rest, found = self._text_calls.finish()
                text += rest
                calls = found + calls
        text, self._echo = self._echo + self._shown(text), ""
        in_thinking = list(map(self._thinking_tokens.includes, delta.token_ids))
        # The ids and the logprobs of hidden reasoning would spell it, so they are hidden too.
        are_shown = [self._body.include_reasoning or not is_thinking for is_thinking in in_thinking]
        return ChatEvent(
            delta.index,
            self._shown(thought) if self._body.include_reasoning else "",
            sum(in_thinking),
            text,
            [self._function_call(call) for call in (calls if self._body.parallel_tool_calls else calls[:1])],
            list(compress(delta.token_ids, are_shown)),
            self._logprobs(delta, are_shown),
            "tool_calls" if calls and reason == "stop" else reason,
            delta.stop_reason,
        )

    def _thought(self, segments: list[Segment], finish_reason: str | None) -> tuple[str, list[ToolCall]]:
        """Returns the reasoning text that can be sent, and the tool calls at the end of unclosed reasoning.

        A call counts only if the model stops right after it. Any other call in the reasoning stays text,
        because the model was only considering it.
        """
        if (reader := self._thought_calls) is None:
            return "".join(segment.text for segment in segments if segment.kind == "thinking"), []
        pieces = []
        for segment in segments:
            if segment.kind == "thinking":
                pieces.append(reader.feed(segment.text))
            elif segment.kind == "closed":
                pieces.append(reader.release())
                reader = self._thought_calls = CallReader(self._tools)
        if finish_reason == "stop":
            rest, calls = reader.finish(only_last=True)
            return "".join([*pieces, rest]), calls
        return "".join([*pieces, reader.release() if finish_reason else ""]), []

    def _shown(self, text: str) -> str:
        return self._markers.shown(text) if self._markers else text

    def _function_call(self, call: ToolCall) -> FunctionCall:
        arguments = self._shown(json.dumps(call.arguments, ensure_ascii=False))
        return FunctionCall(self._tool_format.new_id(), call.name, arguments)

    def _logprobs(self, delta: CompletionOutput, are_shown: list[bool]) -> EncodedList:
        if self._speller is None:
            return EncodedList([])
        self._unspelled += are_shown
        shown = [token for token in self._speller.add(delta) if self._unspelled.popleft()]
        top = None if self._body.logprob_token_ids else self._body.top_logprobs or 0
        as_ids = bool(self._body.return_tokens_as_token_ids)
        return EncodedList([chat_logprob(token, top, self._tokenizer, as_ids) for token in shown])


class _ThinkingTokens:
    """This class follows an answer's tokens, and tells which of them are the thinking or its tags."""

    def __init__(self, thinking: Thinking | None, phase: ThinkingPhase) -> None:
        self._thinking = thinking
        self._phase = phase

    def includes(self, token_id: int) -> bool:
        """Takes the answer's next token, and returns whether it belongs to the thinking."""
        if (thinking := self._thinking) is None:
            return False
        is_inside = self._phase is ThinkingPhase.THINKS or thinking.opens(token_id, self._phase)
        goes_on = is_inside and token_id != thinking.closing_id
        self._phase = ThinkingPhase.THINKS if goes_on else ThinkingPhase.ANSWERS
        return is_inside


def _continued_text(body: ChatBody) -> str:
    """Returns the text of the last message if it is the assistant's, which the answer then continues."""
    last = body.messages[-1]
    content = last.get("content") if last.get("role") == "assistant" else None
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))
