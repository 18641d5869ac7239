"""Whisper's special tokens, and the rules for which token may come next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import TokenMask

TIMESTAMP_SECONDS = 0.02
_MULTILINGUAL_VOCABULARY = 51_865


class SpecialTokens(NamedTuple):
    vocab_size: int
    start: int
    end: int  # the first token that is not text
    previous_text: int
    no_timestamps: int  # every later token is a timestamp
    languages: dict[str, int]  # empty for an English-only model
    tasks: dict[str, int]
    suppressed: list[int]
    suppressed_first: list[int]
    latest_first_timestamp: int | None

    @classmethod
    def read(cls, checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> "SpecialTokens":
        stored = checkpoint.read_json("config.json") | checkpoint.read_json("generation_config.json")
        names = ("startoftranscript", "endoftext", "startofprev", "notimestamps")
        start, end, previous_text, no_timestamps = (tokenizer.token_id(f"<|{name}|>") for name in names)
        tasks = {task: tokenizer.token_id(f"<|{task}|>") for task in ("translate", "transcribe")}
        between = range(start + 1, tasks["translate"])  # the languages stand there in every release
        multilingual = stored.get("is_multilingual", vocab_size >= _MULTILINGUAL_VOCABULARY)
        languages = {tokenizer.decode([token]).strip("<|>"): token for token in between if multilingual}
        suppressed = (stored.get(name) or [] for name in ("suppress_tokens", "begin_suppress_tokens"))
        latest = stored.get("max_initial_timestamp_index")
        return cls(
            vocab_size,
            start,
            end,
            previous_text,
            no_timestamps,
            languages,
            tasks,
            next(suppressed),
            next(suppressed),
            latest,
        )


class TranscriptRules:
    """Completes the prompt's header, which detects the language, and then follows the reference's rules."""

    def __init__(self, tokens: SpecialTokens, prompt: Sequence[int], silent: bool) -> None:
        self._tokens = tokens
        self._silent = silent
        given = prompt[len(prompt) - prompt[::-1].index(tokens.start) :]
        self._timed = tokens.no_timestamps not in given
        self._header: list[list[int]] = []  # the choices for each token that it still lacks
        if tokens.languages and self._timed and len(given) < 2:
            whole = [list(tokens.languages.values()), [tokens.tasks["transcribe"]], [tokens.no_timestamps]]
            self._header = whole[len(given) :]
            self._timed = False
        self._answer: list[int] = []

    def accept_token(self, token_id: int) -> None:
        if self._header:
            self._header.pop(0)
        else:
            self._answer.append(token_id)

    def allowed(self) -> TokenMask:
        tokens = self._tokens
        if self._header or self._silent:  # in silence, the model would invent words
            return TokenMask.of(
                np.isin(np.arange(tokens.vocab_size), self._header[0] if self._header else tokens.end)
            )
        allowed = np.ones(tokens.vocab_size, bool)
        allowed[tokens.suppressed + ([] if self._answer else tokens.suppressed_first)] = False
        if not self._timed:
            return TokenMask.of(allowed)
        self._keep_timestamps_in_order(allowed)
        return TokenMask.of(allowed, argument=tokens.no_timestamps + 1)

    def _keep_timestamps_in_order(self, allowed: np.ndarray) -> None:
        """A segment is a timestamp, text and a later timestamp."""
        tokens = self._tokens
        answer = self._answer
        zero = self._tokens.no_timestamps + 1
        allowed[tokens.no_timestamps] = False
        if not answer:
            allowed[:zero] = False
            if tokens.latest_first_timestamp is not None:
                allowed[zero + tokens.latest_first_timestamp + 1 :] = False
            return
        latest = next(token for token in reversed(answer) if token >= zero)
        if answer[-1] < zero:
            allowed[zero : latest + 1] = False
        elif len(answer) == 1 or answer[-2] >= zero:  # a segment has just begun
            allowed[zero:] = False
        else:
            allowed[: tokens.end] = allowed[zero:latest] = False
