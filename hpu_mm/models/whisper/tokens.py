"""This module holds Whisper's special tokens, and its decoding rules for which token may come next."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.request import Constraint, SelfContainedSpec, TokenMask

TIMESTAMP_SECONDS = 0.02  # Consecutive timestamp tokens are this far apart.
_MULTILINGUAL_VOCABULARY = 51_865  # English-only checkpoints have fewer tokens than this.


class SpecialTokens(NamedTuple):
    """This tuple holds the ids of a Whisper checkpoint's control tokens, and of those that it suppresses."""

    vocab_size: int
    start: int  # This is <|startoftranscript|>.
    end: int  # This is <|endoftext|>, and every lower id is text.
    previous_text: int  # This is <|startofprev|>.
    no_timestamps: int  # This is <|notimestamps|>, and every higher id is a timestamp.
    languages: dict[str, int]  # This maps language codes to tokens, and is empty for an English-only model.
    tasks: dict[str, int]
    suppressed: tuple[int, ...]  # These tokens are never generated.
    suppressed_first: tuple[int, ...]  # These tokens may not start an answer.
    latest_first_timestamp: int | None  # This limits the first timestamp, in steps of TIMESTAMP_SECONDS.

    @classmethod
    def read(cls, checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> "SpecialTokens":
        stored = checkpoint.read_json("config.json") | checkpoint.read_json("generation_config.json")
        names = ("startoftranscript", "endoftext", "startofprev", "notimestamps")
        start, end, previous_text, no_timestamps = (tokenizer.token_id(f"<|{name}|>") for name in names)
        tasks = {task: tokenizer.token_id(f"<|{task}|>") for task in ("translate", "transcribe")}
        # Every Whisper release has its language tokens in this range.
        between = range(start + 1, tasks["translate"])
        multilingual = stored.get("is_multilingual", vocab_size >= _MULTILINGUAL_VOCABULARY)
        languages = {tokenizer.decode([token]).strip("<|>"): token for token in between if multilingual}
        suppressed = (tuple(stored.get(name) or ()) for name in ("suppress_tokens", "begin_suppress_tokens"))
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


class LogitsArguments(NamedTuple):
    """This tuple holds a request's inputs to the logits processor that forces Whisper's timestamps.

    Each field is a number on the host, and a column with one row for each sequence on the device.
    """

    first_timestamp: Any  # This is the id of the token <|0.00|>, or 0 to switch the timestamp rule off.
    # A value of 1 renormalizes the logprobs over the tokens that the rules allow, as OpenAI's `avg_logprob`
    # does.
    scores_after_rules: Any = 0


@dataclass(frozen=True)
class TranscriptRules(SelfContainedSpec):
    """This spec applies Whisper's token suppression and timestamp order as token masks, like transformers.

    If the prompt stops before its language or task token, the model is first made to generate the missing
    ones, which detects the language, and then <|notimestamps|>. Silent audio gets an empty transcript.
    """

    vocab_size: int
    end: int  # This is <|endoftext|>.
    no_timestamps: int  # This is <|notimestamps|>, and every higher id is a timestamp.
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    latest_first_timestamp: int | None
    # These are the choices for each header token that the prompt lacks.
    missing_header: tuple[tuple[int, ...], ...]
    has_timestamps: bool
    is_silent: bool  # This is true if the audio has no sound, in which the model would invent words.

    @classmethod
    def of(cls, tokens: SpecialTokens, prompt: Sequence[int], is_silent: bool) -> "TranscriptRules":
        """Returns the rules that the prompt's header, which follows <|startoftranscript|>, asks for."""
        header = prompt[len(prompt) - prompt[::-1].index(tokens.start) :]
        has_timestamps = tokens.no_timestamps not in header
        missing_header: tuple[tuple[int, ...], ...] = ()
        if tokens.languages and has_timestamps and len(header) < 2:
            whole = tuple(tokens.languages.values()), (tokens.tasks["transcribe"],), (tokens.no_timestamps,)
            missing_header = whole[len(header) :]
            has_timestamps = False
        return cls(
            tokens.vocab_size,
            tokens.end,
            tokens.no_timestamps,
            tokens.suppressed,
            tokens.suppressed_first,
            tokens.latest_first_timestamp,
            missing_header,
            has_timestamps,
            is_silent,
        )

    @property
    def logits_arguments(self) -> LogitsArguments:
        """Returns the arguments of the rule that forces a timestamp when timestamps outweigh each text token.

        That rule needs the logits, so it runs on the device and not as a token mask.
        """
        return LogitsArguments(self.no_timestamps + 1 if self.has_timestamps else 0)

    def start(self) -> Constraint:
        return _TranscriptConstraint(self)


class _TranscriptConstraint:
    """This constraint applies `TranscriptRules` to one sequence."""

    def __init__(self, rules: TranscriptRules) -> None:
        self._rules = rules
        self._missing_header = rules.missing_header
        self._tail: tuple[int, ...] = ()  # These are the last two tokens after the header.
        self._latest_timestamp = 0

    def accept_token(self, token_id: int) -> None:
        if self._missing_header:
            self._missing_header = self._missing_header[1:]
            return
        self._tail = (*self._tail[-1:], token_id)
        if token_id > self._rules.no_timestamps:
            self._latest_timestamp = token_id

    def fork(self) -> Constraint:
        return copy.copy(self)

    def allowed(self) -> TokenMask:
        rules = self._rules
        if self._missing_header or rules.is_silent:
            choices = self._missing_header[0] if self._missing_header else (rules.end,)
            return TokenMask.of(np.isin(np.arange(rules.vocab_size), choices))
        allowed = np.ones(rules.vocab_size, bool)
        allowed[[*rules.suppressed, *(() if self._tail else rules.suppressed_first)]] = False
        if rules.has_timestamps:
            self._keep_timestamps_in_order(allowed)
        return TokenMask.of(allowed)

    def _keep_timestamps_in_order(self, allowed: np.ndarray) -> None:
        """Bans the tokens that would break a segment's form: a timestamp, text, and a later timestamp."""
        rules = self._rules
        tail, latest = self._tail, self._latest_timestamp
        zero = rules.no_timestamps + 1  # This is the timestamp of 0 seconds.
        allowed[rules.no_timestamps] = False
        if not tail:
            allowed[:zero] = False
            if rules.latest_first_timestamp is not None:
                allowed[zero + rules.latest_first_timestamp + 1 :] = False
            return
        if tail[-1] < zero:  # The segment is in its text, and may only end later than it began.
            allowed[zero : latest + 1] = False
        elif len(tail) == 1 or tail[-2] >= zero:  # A segment has just begun, so text must follow.
            allowed[zero:] = False
        else:  # A segment has just ended, so the answer ends or the next segment begins.
            allowed[: rules.end] = allowed[zero:latest] = False
