"""Builds one answer's text and logprobs from its tokens, and looks for stop strings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from hpu_mm.engine.detokenizer import Detokenizer
from hpu_mm.engine.frontend import Frontend
from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput
from hpu_mm.request import Request
from hpu_mm.step import SampledToken


def logprobs_of(token: SampledToken, top: int, spell: Callable[[int], str] | None) -> dict[int, Logprob]:
    """The sampled token first, then the `top` likeliest."""
    found = {token.token_id: (token.logprob, token.rank)}
    for rank, (token_id, logprob) in enumerate(zip(token.top_ids[:top], token.top_logprobs, strict=False), 1):
        found.setdefault(token_id, (logprob, rank))
    return {
        key: Logprob(logprob, rank, spell(key) if spell else None) for key, (logprob, rank) in found.items()
    }


def add_prompt_logprobs(
    result: RequestOutput, request: Request, start: int, scored: Sequence[SampledToken], frontend: Frontend
) -> None:
    """`scored` are the prompt's tokens from `start` on."""
    entries = result.prompt_logprobs
    assert entries is not None
    del entries[start:]  # a preempted prompt is scored again
    context = max(0, start - 3)  # a character may have begun in the last three tokens
    detokenizer = Detokenizer(frontend.tokenizer, request.token_ids[:context], False)
    for token_id in request.token_ids[context:start]:
        detokenizer.push(token_id)
    spell = detokenizer.spell if request.params.detokenize else None
    for token_id, token in zip(request.token_ids[start:], scored, strict=False):
        has_logit = token_id < frontend.spec.vocab_size
        entries.append(logprobs_of(token, request.params.prompt_logprobs or 0, spell) if has_logit else None)
        detokenizer.push(token_id)


class Completion:
    def __init__(self, index: int, request: Request, tokenizer: Tokenizer) -> None:
        self._params = params = request.params
        self._detokenizer = None
        if params.detokenize:
            self._detokenizer = Detokenizer(tokenizer, request.token_ids, params.skip_special_tokens)
        self._spell = self._detokenizer.spell if self._detokenizer else None
        self._held_back = max(map(len, params.stop or ()), default=1) - 1
        self._stop_scope = request.stop_scope.start() if request.stop_scope else None
        self._searched_chars = 0
        self.error: RequestError | None = None
        is_scored = params.logprobs is not None
        self.output = CompletionOutput(index, "", [], 0.0 if is_scored else None, [] if is_scored else None)
        self._sent_chars = 0
        self._sent_tokens = 0

    def add(self, token: SampledToken, finish_reason: FinishReason | None) -> None:
        """`finish_reason` is the scheduler's, which knows of no stop strings."""
        output = self.output
        params = self._params
        token_id = token.token_id
        output.token_ids.append(token_id)
        if token.cross_attention is not None:
            output.cross_attention.append(token.cross_attention)
        if output.logprobs is not None:
            output.logprobs.append(logprobs_of(token, params.logprobs or 0, self._spell))
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + token.logprob
        old_chars = len(output.text)
        if self._detokenizer and (params.include_stop_str_in_output or finish_reason != "stop"):
            output.text += self._detokenizer.push(token_id)
        if params.stop and self._cut_at_stop_string(old_chars, is_last=finish_reason is not None):
            return
        if finish_reason == "stop":
            self.finish("stop", token_id if token_id in (params.stop_token_ids or ()) else None)
        elif finish_reason:
            self.finish(finish_reason)

    def take_delta(self) -> CompletionOutput:
        """What was added since the last call, but no text that a stop string may yet remove.

        Logprobs are large, so `output` keeps none that were taken.
        """
        output = self.output
        first = self._sent_tokens
        decided = self._stop_scope.undecided if self._stop_scope else len(output.text)
        end = len(output.text) if output.finish_reason else max(0, decided - self._held_back)
        text = output.text[self._sent_chars : end]
        self._sent_chars = self._sent_chars + len(text)
        self._sent_tokens = len(output.token_ids)
        logprobs = output.logprobs
        output.logprobs = None if logprobs is None else []
        return CompletionOutput(
            output.index,
            text,
            output.token_ids[first:],
            output.cumulative_logprob,
            logprobs,
            output.finish_reason,
            output.stop_reason,
            output.cross_attention[first:],
        )

    def finish(self, reason: FinishReason, cause: int | str | None = None) -> None:
        if self._detokenizer:
            self.output.text += (rest := self._detokenizer.flush())
            if rest and self.output.logprobs:  # it ends inside a character
                entries = self.output.logprobs[-1]
                token = self.output.token_ids[-1]
                entries[token] = replace(
                    entries[token], decoded_token=f"{entries[token].decoded_token}{rest}"
                )
        self.output.finish_reason = reason
        self.output.stop_reason = cause

    def fail(self, error: RequestError) -> None:
        self.error = error
        self.finish("error", str(error))

    def _cut_at_stop_string(self, old_chars: int, is_last: bool) -> bool:
        """Cuts the text at the stop string that ends first, among those that end in text not yet searched."""
        output = self.output
        params = self._params
        stretches = [range(len(output.text))]
        if self._stop_scope:
            stretches = self._stop_scope.feed(output.text[old_chars:], is_last)
        searched = self._searched_chars
        if len(output.token_ids) <= params.min_tokens:
            self._searched_chars = len(output.text)
            return False
        found = []
        for stretch, stop in product(stretches, params.stop or ()):
            start = output.text.find(stop, max(stretch.start, searched - len(stop) + 1), stretch.stop)
            found += [(start + len(stop), start, stop)] * (start >= 0)
            self._searched_chars = max(searched, stretch.stop)
        if found:
            end, start, stop = min(found)
            output.text = output.text[: end if params.include_stop_str_in_output else start]
            output.finish_reason = "stop"
            output.stop_reason = stop
        return bool(found)
