"""A completion builds one answer's text and logprobs from its tokens, and looks for stop strings."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

from hpu_mm.engine.detokenizer import Detokenizer
from hpu_mm.engine.protocol import PromptScores
from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput
from hpu_mm.request import Request
from hpu_mm.step import SampledToken


def logprobs_of(
    token: SampledToken, top: int, spell: Callable[[int], str] | None, is_ranked: bool = True
) -> dict[int, Logprob]:
    """Returns the logprobs of the sampled token and then of `top` others, by token id.

    With `is_ranked`, the others are the likeliest tokens. Otherwise they get the rank 0, which means unknown.
    """
    found = {token.token_id: (token.logprob, token.rank)}
    for rank, (token_id, logprob) in enumerate(zip(token.top_ids[:top], token.top_logprobs, strict=False), 1):
        found.setdefault(token_id, (logprob, rank if is_ranked else 0))
    return {
        key: Logprob(logprob, rank, spell(key) if spell else None) for key, (logprob, rank) in found.items()
    }


def add_prompt_logprobs(
    result: RequestOutput, request: Request, scores: PromptScores, tokenizer: Tokenizer, vocab_size: int
) -> None:
    """Appends one prefill chunk's scores to the result's `prompt_logprobs`."""
    start, scored = scores
    entries = result.prompt_logprobs
    assert entries is not None
    del entries[start:]  # A preempted prompt is scored again from its start.
    context = max(0, start - 3)  # A UTF-8 character may have begun in the last three tokens.
    detokenizer = Detokenizer(tokenizer, request.token_ids[:context], False)
    for token_id in request.token_ids[context:start]:
        detokenizer.push(token_id)
    spell = detokenizer.spell if request.params.detokenize else None
    for token_id, token in zip(request.token_ids[start:], scored, strict=False):
        has_logit = token_id < vocab_size
        entries.append(logprobs_of(token, request.params.prompt_logprobs or 0, spell) if has_logit else None)
        detokenizer.push(token_id)


class Completion:
    """A completion turns the tokens of one of a request's `n` answers into text, and applies stop strings."""

    def __init__(self, index: int, request: Request, result: RequestOutput, tokenizer: Tokenizer) -> None:
        self.request = request
        self.result = result
        self.error: RequestError | None = None
        self.num_preemptions = 0
        # For inter-token latency, the server's metrics keep when they last saw the answer, and its length.
        self.last_token_time: float | None = None
        self.num_timed_tokens = 0
        self.next_delta_time = 0.0  # The client sends no delta of an unfinished answer before this time.
        self._params = params = request.params
        is_scored = params.logprobs is not None
        self.output = CompletionOutput(index, "", [], 0.0 if is_scored else None, [] if is_scored else None)
        self._detokenizer = None
        if params.detokenize and not request.pooling:
            self._detokenizer = Detokenizer(
                tokenizer, request.token_ids, params.skip_special_tokens, request.marker_ids
            )
        self._spell = self._detokenizer.spell if self._detokenizer else None
        # A stream holds back this many characters at the end of the text, since they may start a stop string.
        self._held_back = max(map(len, params.stop or ()), default=1) - 1
        self._stop_scope = request.stop_scope.start() if request.stop_scope else None
        self._searched_chars = 0
        self._sent_chars = 0
        self._sent_tokens = 0

    @property
    def num_unsent_tokens(self) -> int:
        return len(self.output.token_ids) - self._sent_tokens

    def add(
        self, token: SampledToken, finish_reason: FinishReason | None, is_last_window: bool = True
    ) -> None:
        """Appends a token, and ends the answer at a stop string or for the scheduler's `finish_reason`.

        In a long recording, the answer goes on after any window but the last, unless that window ends at a
        stop string or at one of `stop_token_ids`.
        """
        output = self.output
        params = self._params
        token_id = token.token_id
        output.token_ids.append(token_id)
        if token.cross_attention is not None:
            output.cross_attention.append(token.cross_attention)
        if output.logprobs is not None:
            is_ranked = not params.logprob_token_ids
            output.logprobs.append(logprobs_of(token, params.logprobs or 0, self._spell, is_ranked))
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + token.logprob
        old_chars = len(output.text)
        if self._detokenizer and (params.include_stop_str_in_output or finish_reason != "stop"):
            output.text += self._detokenizer.push(token_id)
        if params.stop and self._cut_at_stop_string(old_chars, is_last=finish_reason is not None):
            return
        if finish_reason == "stop" and token_id in (params.stop_token_ids or ()):
            self.finish("stop", token_id)
        elif finish_reason and is_last_window:
            self.finish(finish_reason)
        elif finish_reason:
            self._flush_text()

    def take_delta(self) -> CompletionOutput:
        """Returns what was added since the last call, except for text that a stop string may still remove.

        Logprobs are large, so `output` does not keep those that are returned.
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
            output.pooled,
        )

    def finish(self, reason: FinishReason, cause: int | str | None = None) -> None:
        """Ends the answer. `cause` is the stop token's id, or the message of an error."""
        self._flush_text()
        self.output.finish_reason = reason
        self.output.stop_reason = cause

    def fail(self, error: RequestError) -> None:
        self.error = error
        self.finish("error", str(error))

    def _flush_text(self) -> None:
        """Adds a replacement character to the text and the last logprob if the tokens end mid-character."""
        output = self.output
        rest = self._detokenizer.flush() if self._detokenizer else ""
        output.text += rest
        if rest and output.logprobs:
            entries = output.logprobs[-1]
            token = output.token_ids[-1]
            entries[token] = replace(entries[token], decoded_token=f"{entries[token].decoded_token}{rest}")

    def _cut_at_stop_string(self, old_chars: int, is_last: bool) -> bool:
        """Ends the answer at the stop string that ends first in the new text. Returns True if it did."""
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
