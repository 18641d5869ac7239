"""One choice of a response. A stream takes what was added after each delta, and a whole reply at the end."""

import json
from collections.abc import Sequence

from hpu_mm.chat.thinking import Thinking, ThinkingPhase, ThinkingReader
from hpu_mm.chat.tool_calls import CallReader
from hpu_mm.chat.tool_formats import BARE_JSON, ToolCall, ToolFormat
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.outputs import CompletionOutput, Logprob, RequestOutput
from hpu_mm.server.bodies import ChatBody, CompletionBody, GenerationBody, Json
from hpu_mm.server.replies import EncodedList
from hpu_mm.server.spelling import AnswerSpeller, Spelled, spell_prompt

_LOWEST = -9999.0  # JSON has no infinity
_TOKENS_AT_ONCE = 256  # encoding holds the GIL


def _value(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LOWEST else _LOWEST


def _name(token_id: int, entry: Logprob, tokenizer: Tokenizer) -> str:
    """Of a candidate. As at OpenAI, a part of a character is written as its bytes."""
    if entry.decoded_token and "\N{REPLACEMENT CHARACTER}" not in entry.decoded_token:
        return entry.decoded_token
    utf8 = tokenizer.token_bytes(token_id, False)
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8) if utf8 else f"token_id:{token_id}"


def _candidates(token: Spelled, tokenizer: Tokenizer, as_ids: bool | None) -> dict[int, str]:
    """The chosen one has the text that it has in the answer, unless it is a special token."""
    if as_ids:
        return {key: f"token_id:{key}" for key in token.entries or {}}
    names = {key: _name(key, entry, tokenizer) for key, entry in (token.entries or {}).items()}
    if names and tokenizer.token_bytes(token.token_id, True):
        names[token.token_id] = token.text
    return names


def _text_of(token: Spelled, as_ids: bool | None) -> str:
    return f"token_id:{token.token_id}" if as_ids else token.text


def encoded_prompt_logprobs(result: RequestOutput) -> EncodedList:
    """In vLLM's form."""
    encoded = EncodedList()
    listed = result.prompt_logprobs or []
    for start in range(0, len(listed), _TOKENS_AT_ONCE):
        encoded.extend(
            [
                entries and {key: vars(entry) | {"logprob": _value(entry)} for key, entry in entries.items()}
                for entries in listed[start : start + _TOKENS_AT_ONCE]
            ]
        )
    return encoded


class _TokenIds:
    """Those that `return_token_ids` asks for. Like all that vLLM adds, a stream has them only if asked."""

    def __init__(self, body: GenerationBody) -> None:
        self._body = body
        self._token_ids: list[int] = []

    def add(self, token_ids: Sequence[int]) -> None:
        if self._body.return_token_ids:
            self._token_ids += token_ids

    def take(self) -> Json:
        token_ids = self._token_ids
        self._token_ids = []
        if self._body.return_token_ids:
            return {"token_ids": token_ids}
        return {} if self._body.stream else {"token_ids": None}


class _ThinkingTokens:
    """Counts the tokens of an answer's thinking, since their ids and logprobs would spell it out."""

    def __init__(self, thinking: Thinking | None, stage: ThinkingPhase) -> None:
        self.count = 0
        self._thinking = thinking
        self._stage = stage

    def others(self, token_ids: Sequence[int]) -> Sequence[int]:
        """Takes the answer's next tokens, and returns those that are not thinking."""
        if self._thinking is None:
            return token_ids
        for index, token in enumerate(token_ids):
            opens = self._stage is ThinkingPhase.MAY_THINK and token == self._thinking.opening_id
            if not (opens or self._stage is ThinkingPhase.THINKS):
                self._stage = ThinkingPhase.ANSWERS
                return token_ids[index:]
            self._stage = (
                ThinkingPhase.ANSWERS if token == self._thinking.closing_id else ThinkingPhase.THINKS
            )
            self.count += 1
        return []


def _continued_text(body: ChatBody) -> str:
    last = body.messages[-1]
    content = last.get("content") if last.get("role") == "assistant" else None
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def _speller(body: GenerationBody, prompt_ids: Sequence[int], tokenizer: Tokenizer) -> AnswerSpeller:
    return AnswerSpeller(tokenizer, prompt_ids, body.skip_special_tokens is not False)


class ChatAnswer:
    def __init__(
        self,
        body: ChatBody,
        prompt_ids: Sequence[int],
        tokenizer: Tokenizer,
        form: ToolFormat = BARE_JSON,
        thinking: Thinking | None = None,
    ) -> None:
        self._form = form
        stage = thinking.phase_after(prompt_ids) if thinking else ThinkingPhase.ANSWERS
        self._thinking = ThinkingReader(stage)
        self._thoughts: list[str] = []
        self._hidden = _ThinkingTokens(None if body.include_reasoning else thinking, stage)
        self._body = body
        self._tokenizer = tokenizer
        self._speller = _speller(body, prompt_ids, tokenizer) if body.logprobs else None
        self._num_spelled = 0
        tools = {tool.function.name: tool.function.parameters for tool in body.callable_tools}
        self._reader = CallReader(tools, form.has_bare_names, body.may_call_or_answer) if tools else None
        # A model may write its call without closing its thinking.
        self._thought_reader = CallReader(tools) if tools else None
        self._role = {"role": "assistant", "refusal": None}
        self._token_ids = _TokenIds(body)
        self._texts = [_continued_text(body)] if body.echo else []
        self._calls: list[ToolCall] = []
        self._scores = EncodedList()

    def add(self, delta: CompletionOutput) -> None:
        self._last = delta
        self._token_ids.add(self._hidden.others(delta.token_ids))
        thought, text = self._thinking.feed(delta.text, is_last=bool(delta.finish_reason))
        self._add_thought(thought, delta.finish_reason)
        self._texts.append(self._reader.feed(text) if self._reader else text)
        if self._reader and delta.finish_reason:
            text, calls = self._reader.finish()
            self._texts.append(text)
            self._calls += calls
        if self._speller:
            spelled = self._speller.add(delta)
            shown = spelled[max(0, self._hidden.count - self._num_spelled) :]
            self._num_spelled += len(spelled)
            self._scores.extend(list(map(self._scored, shown)))

    def _add_thought(self, thought: str, finish_reason: str | None) -> None:
        """Calls count only if they end a thinking that was never closed. Any others were only considered."""
        if (reader := self._thought_reader) is None:
            self._thoughts.append(thought)
            return
        self._thoughts.append(reader.feed(thought))
        stage = self._thinking.phase
        if stage is ThinkingPhase.THINKS and finish_reason == "stop":
            rest, self._calls = reader.finish(only_last=True)
            self._thoughts.append(rest)
        elif finish_reason or stage not in (ThinkingPhase.MAY_THINK, ThinkingPhase.THINKS):
            self._thoughts.append(reader.release())
            self._thought_reader = None

    def take(self) -> Json:
        message: Json = {**self._role, "content": "".join(self._texts)}
        if thought := "".join(self._thoughts):
            if self._body.include_reasoning:
                message |= {"reasoning": thought, "reasoning_content": thought}  # clients read either
            self._thoughts = []
        finish_reason: str | None = self._last.finish_reason
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._listed_calls()}
            finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        choice = {
            "delta" if self._body.stream else "message": message,
            "logprobs": {"content": self._scores} if self._body.logprobs else None,
            "finish_reason": finish_reason,
            "stop_reason": self._last.stop_reason,
            **self._token_ids.take(),
        }
        self._role = {}
        self._texts = []
        self._scores = EncodedList()
        return choice

    def _listed_calls(self) -> list[Json]:
        return [
            {
                **({"index": index} if self._body.stream else {}),
                "id": self._form.new_id(),
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(self._calls if self._body.parallel_tool_calls else self._calls[:1])
        ]

    def _scored(self, token: Spelled) -> Json:
        assert token.entries is not None
        as_ids = self._body.return_tokens_as_token_ids
        names = _candidates(token, self._tokenizer, as_ids)
        ranked = sorted(token.entries.items(), key=lambda item: item[1].rank)
        top = [
            {
                "token": names[key],
                "logprob": _value(entry),
                "bytes": list(self._tokenizer.token_bytes(key, False)),
            }
            for key, entry in ranked[: self._body.top_logprobs or 0]
        ]
        logprob = _value(token.entries[token.token_id])
        return {
            "token": _text_of(token, as_ids),
            "logprob": logprob,
            "bytes": list(token.utf8),
            "top_logprobs": top,
        }


class TextScores:
    """The four lists of a text completion's logprobs."""

    def __init__(self, as_ids: bool | None, offset: int = 0) -> None:
        self.as_ids = as_ids
        self.offset = offset
        self.lists = {
            name: EncodedList() for name in ("tokens", "text_offset", "token_logprobs", "top_logprobs")
        }

    def add(self, tokens: Sequence[Spelled], tokenizer: Tokenizer) -> None:
        rows = []
        for token in tokens:
            names = _candidates(token, tokenizer, self.as_ids)
            entries = token.entries or {}
            top: dict[str, float] = {}
            for key, entry in entries.items():
                top[f"token_id:{key}" if names[key] in top else names[key]] = _value(entry)
            logprob = _value(entries[token.token_id]) if entries else None
            rows.append((_text_of(token, self.as_ids), self.offset, logprob, top or None))
            self.offset += len(token.text)
        for start in range(0, len(rows), _TOKENS_AT_ONCE):
            columns = zip(*rows[start : start + _TOKENS_AT_ONCE], strict=True)
            for encoded, column in zip(self.lists.values(), columns, strict=True):
                encoded.extend(list(column))

    def copy(self) -> "TextScores":
        copied = TextScores(self.as_ids, self.offset)
        for name, encoded in self.lists.items():
            copied.lists[name].runs += encoded.runs
        return copied


class Echo:
    """A prompt and its scores, encoded once for all its choices."""

    def __init__(self, body: CompletionBody, result: RequestOutput, tokenizer: Tokenizer) -> None:
        self.text = result.prompt or tokenizer.decode(result.prompt_token_ids)
        self.scores = TextScores(body.return_tokens_as_token_ids)
        entries = () if body.logprobs is None else result.prompt_logprobs or ()
        self.scores.add(spell_prompt(self.text, result.prompt_token_ids, entries, tokenizer), tokenizer)


class TextAnswer:
    def __init__(
        self,
        body: CompletionBody,
        prompt_ids: Sequence[int],
        tokenizer: Tokenizer,
        echo: Echo | None,
        of_prompt: Json,
    ) -> None:
        self._of_prompt = of_prompt
        self._token_ids = _TokenIds(body)
        self._tokenizer = tokenizer
        self._speller = None if body.logprobs is None else _speller(body, prompt_ids, tokenizer)
        self._only_echo = body.echo and body.max_tokens == 0  # how evaluation harnesses score a text
        self._texts = [echo.text] if echo else []
        self._scores = echo.scores.copy() if echo else TextScores(body.return_tokens_as_token_ids)

    def add(self, delta: CompletionOutput) -> None:
        self._last = delta
        if self._only_echo:
            return
        self._token_ids.add(delta.token_ids)
        self._texts.append(delta.text)
        if self._speller:
            self._scores.add(self._speller.add(delta), self._tokenizer)

    def take(self) -> Json:
        choice = {
            "text": "".join(self._texts),
            "logprobs": None if self._last.logprobs is None else self._scores.lists,
            "finish_reason": self._last.finish_reason,
            "stop_reason": self._last.stop_reason,
            **self._token_ids.take(),
            **self._of_prompt,
        }
        self._of_prompt = {}
        self._texts = []
        self._scores = TextScores(self._scores.as_ids, self._scores.offset)
        return choice
