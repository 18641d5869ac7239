"""Writes logprobs in OpenAI's forms, lined up with the text so that the joined tokens spell it exactly."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hpu_mm.engine.detokenizer import Detokenizer
from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.outputs import CompletionOutput, Logprob, RequestOutput
from hpu_mm.request import Request
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.server.http.replies import EncodedList, Json

MAX_LOGPROBS = 2**22  # in one reply
_LOWEST = -9999.0  # JSON has no infinity, so lower logprobs are written as this.
_TEXT_COLUMNS = ("tokens", "text_offset", "token_logprobs", "top_logprobs")


class Spelled(NamedTuple):
    """This tuple pairs a token and its logprobs with the text that the token adds to the output.

    The text is empty if the token is skipped, is cut off, or holds only a part of a character.
    """

    token_id: int
    text: str
    utf8: bytes
    entries: Mapping[int, Logprob] | None


class AnswerSpeller:
    """The speller pairs an answer's tokens with their text, and holds a token back until its text is sent."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        skip_special_tokens: bool,
        kept_ids: frozenset[int] = frozenset(),
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt_ids, skip_special_tokens, kept_ids)
        self._held: deque[Spelled] = deque()
        self._text = ""  # the text that has arrived and that no returned token has spelled yet

    def add(self, delta: CompletionOutput) -> list[Spelled]:
        for token_id, entries in zip(delta.token_ids, delta.logprobs or (), strict=False):
            utf8 = self._detokenizer.bytes_of(token_id)
            self._held.append(Spelled(token_id, self._detokenizer.push(token_id), utf8, entries))
        self._text += delta.text
        if delta.finish_reason:
            return self._cut_to_the_text()
        count = length = used = 0
        for index, token in enumerate(self._held, 1):
            if (length := length + len(token.text)) > len(self._text):
                break
            if token.text or (not token.utf8 and count == index - 1):
                count = index
                used = length
        self._text = self._text[used:]
        return [self._held.popleft() for _ in range(count)]

    def _cut_to_the_text(self) -> list[Spelled]:
        text = self._text
        spelled = []
        bytes_left = len(text.encode())
        for token in self._held:
            spelled.append(token._replace(text=text[: len(token.text)], utf8=token.utf8[:bytes_left]))
            text = text[len(token.text) :]
            bytes_left = max(0, bytes_left - len(token.utf8))
        return _with_the_rest(spelled, text)


def spell_prompt(
    text: str, token_ids: Sequence[int], entries: Sequence[Mapping[int, Logprob] | None], tokenizer: Tokenizer
) -> list[Spelled]:
    """Pairs a prompt's tokens with its text, which lacks a start token or space that the tokenizer added."""
    detokenizer = Detokenizer(tokenizer, (), skip_special_tokens=False)
    spelled = []
    position = 0
    for token_id, listed in zip(token_ids, entries, strict=False):
        piece = detokenizer.push(token_id)
        if not text.startswith(piece, position):
            piece = piece.removeprefix(" ") if tokenizer.token_bytes(token_id, True) else ""
        spelled.append(Spelled(token_id, text[position : position + len(piece)], b"", listed))
        position += len(piece)
    return _with_the_rest(spelled, text[position:])


def _with_the_rest(spelled: list[Spelled], rest: str) -> list[Spelled]:
    """Appends `rest`, the text that no token accounts for, to the last token, so no text is left out."""
    return [*spelled[:-1], *(last._replace(text=last.text + rest) for last in spelled[-1:])]


def limit_answer_length(params: SamplingParams, num_prompts: int) -> SamplingParams:
    """Gives answers with logprobs and no token limit the longest length that `MAX_LOGPROBS` allows."""
    if params.logprobs is None or params.max_tokens is not None:
        return params
    allowed = MAX_LOGPROBS // (num_prompts * params.n * (1 + params.logprobs))
    return replace(params, max_tokens=max(1, allowed, params.min_tokens))


def check_logprob_count(requests: Sequence[Request], max_model_len: int) -> None:
    """Raises if the reply to these requests could hold more than `MAX_LOGPROBS` logprobs."""
    count = 0
    for request in requests:
        params = request.params
        if params.prompt_logprobs is not None:
            count += len(request.token_ids) * (1 + params.prompt_logprobs)
        if params.logprobs is not None:
            answer_tokens = min(params.max_tokens or max_model_len, max_model_len - len(request.token_ids))
            count += params.n * answer_tokens * (1 + params.logprobs)
    if count > MAX_LOGPROBS:
        raise RequestError(
            f"the request asks for over {MAX_LOGPROBS:,} logprobs; lower n, max_tokens or logprobs"
        )


def chat_logprob(token: Spelled, top: int | None, tokenizer: Tokenizer, as_ids: bool) -> Json:
    """Returns one entry of a chat's `logprobs.content`, with its `top` likeliest tokens, or all for None."""
    assert token.entries is not None
    names = _candidate_names(token, tokenizer, as_ids)
    ranked = sorted(token.entries.items(), key=lambda item: (-item[1].logprob, item[1].rank))
    return {
        "token": f"token_id:{token.token_id}" if as_ids else token.text,
        "logprob": _finite(token.entries[token.token_id]),
        "bytes": list(token.utf8),
        "top_logprobs": [
            {"token": names[key], "logprob": _finite(entry), "bytes": list(tokenizer.token_bytes(key, False))}
            for key, entry in ranked[:top]
        ],
    }


def text_logprobs(
    tokens: Sequence[Spelled], offset: int, tokenizer: Tokenizer, as_ids: bool
) -> dict[str, EncodedList]:
    """Returns the four lists of a text completion's `logprobs`, for tokens whose text starts at `offset`."""
    rows = []
    for token in tokens:
        names = _candidate_names(token, tokenizer, as_ids)
        entries = token.entries or {}
        top: dict[str, float] = {}
        for key, entry in entries.items():
            top[f"token_id:{key}" if names[key] in top else names[key]] = _finite(entry)
        logprob = _finite(entries[token.token_id]) if entries else None
        rows.append((f"token_id:{token.token_id}" if as_ids else token.text, offset, logprob, top or None))
        offset += len(token.text)
    return {name: EncodedList([row[column] for row in rows]) for column, name in enumerate(_TEXT_COLUMNS)}


def encode_prompt_logprobs(result: RequestOutput) -> EncodedList:
    """Encodes a result's `prompt_logprobs` in vLLM's form, a token at a time so as to hold no second copy."""
    return EncodedList.joined(
        EncodedList([entries and {key: vars(x) | {"logprob": _finite(x)} for key, x in entries.items()}])
        for entries in result.prompt_logprobs or ()
    )


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LOWEST else _LOWEST


def _candidate_names(token: Spelled, tokenizer: Tokenizer, as_ids: bool) -> dict[int, str]:
    """Returns the strings that logprobs show for the chosen token and its top alternatives, by token id.

    The chosen token is shown as the text that it added to the answer, unless it is a special token.
    """
    if as_ids:
        return {key: f"token_id:{key}" for key in token.entries or {}}
    names = {key: _name(key, entry, tokenizer) for key, entry in (token.entries or {}).items()}
    if names and tokenizer.token_bytes(token.token_id, True):
        names[token.token_id] = token.text
    return names


def _name(token_id: int, entry: Logprob, tokenizer: Tokenizer) -> str:
    """Returns the string that the reply's logprobs show for a token, which is usually its text.

    A part of a character is shown as `bytes:` and its escaped bytes, as OpenAI does. A token with neither
    text nor bytes is shown as `token_id:N`.
    """
    if entry.decoded_token and "\N{REPLACEMENT CHARACTER}" not in entry.decoded_token:
        return entry.decoded_token
    utf8 = tokenizer.token_bytes(token_id, False)
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8) if utf8 else f"token_id:{token_id}"
