"""One choice of a response, written a piece at a time. A whole response is a single piece."""

import json
import uuid
from collections.abc import Mapping, Sequence

from hpu_mm.errors import RequestError
from hpu_mm.models.tool_formats import ToolCall, ToolFormat
from hpu_mm.outputs import CompletionOutput, Logprob, RequestOutput
from hpu_mm.server.bodies import ChatBody, CompletionBody, Json
from hpu_mm.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity


def _ending(news: CompletionOutput) -> Json:
    if news.finish_reason == "error":
        raise RequestError(str(news.stop_reason))
    return {"finish_reason": news.finish_reason, "stop_reason": news.stop_reason}


def _value(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LOWEST else _LOWEST


class ChatAnswer:
    def __init__(self, body: ChatBody, tool_format: ToolFormat) -> None:
        self._body, self._format = body, tool_format
        self._tools = {tool.function.name for tool in body.tools if body.tool_choice != "none"}
        self._text, self._told = "", 0
        self._role = {"role": "assistant"}

    def piece(self, news: CompletionOutput, result: RequestOutput) -> Json:
        ending, (role, self._role) = _ending(news), (self._role, {})
        message: Json = {**role, "content": news.text}
        if self._tools:
            message |= self._with_calls(news)
        if "tool_calls" in message and news.finish_reason == "stop":
            ending["finish_reason"] = "tool_calls"
        scored = (
            None
            if news.logprobs is None
            else {"content": list(map(self._scored, news.token_ids, news.logprobs))}
        )
        return {"delta" if self._body.stream else "message": message, "logprobs": scored, **ending}

    def _with_calls(self, news: CompletionOutput) -> Json:
        """Text that may be a call is held back until the answer ends."""
        self._text += news.text
        text = self._text[: self._format.certain_text(self._text)]
        calls: list[ToolCall] = []
        if news.finish_reason:
            text, calls = self._format.parse(self._text, self._tools)
        content, self._told = text[self._told :], max(self._told, len(text))
        listed = [
            {
                **({"index": index} if self._body.stream else {}),
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(calls if self._body.parallel_tool_calls else calls[:1])
        ]
        return {"content": content or None, "tool_calls": listed} if listed else {"content": content}

    def _scored(self, token_id: int, entries: Mapping[int, Logprob]) -> Json:
        def described(entry: Logprob) -> Json:
            token = entry.decoded_token or ""
            return {"token": token, "logprob": _value(entry), "bytes": list(token.encode())}

        top = sorted(entries.values(), key=lambda entry: entry.rank)[: self._body.top_logprobs or 0]
        return described(entries[token_id]) | {"top_logprobs": list(map(described, top))}


class TextAnswer:
    def __init__(self, body: CompletionBody, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._echoes, self._offset = tokenizer, body.echo, 0
        self._only_echoes = body.echo and body.max_tokens == 0  # how evaluation harnesses score a text

    def piece(self, news: CompletionOutput, result: RequestOutput) -> Json:
        ending, text, token_ids = _ending(news), news.text, news.token_ids
        entries: Sequence[Mapping[int, Logprob] | None] = news.logprobs or []
        if self._only_echoes:
            text, token_ids, entries = "", [], []
        if self._echoes:
            self._echoes = False
            text = (result.prompt or self._tokenizer.decode(result.prompt_token_ids)) + text
            token_ids = result.prompt_token_ids + token_ids
            entries = [*(result.prompt_logprobs or ()), *entries]
        return {
            "text": text,
            "logprobs": None if news.logprobs is None else self._scored(token_ids, entries),
            **ending,
        }

    def _scored(self, token_ids: list[int], entries: Sequence[Mapping[int, Logprob] | None]) -> Json:
        scored: Json = {"tokens": [], "text_offset": [], "token_logprobs": [], "top_logprobs": []}
        for token_id, listed in zip(token_ids, entries, strict=False):
            scored["tokens"].append(token := self._tokenizer.decode([token_id]))
            scored["text_offset"].append(self._offset)
            scored["token_logprobs"].append(_value(listed[token_id]) if listed else None)
            top = {entry.decoded_token: _value(entry) for entry in (listed or {}).values()}
            scored["top_logprobs"].append(top or None)
            self._offset += len(token)
        return scored
