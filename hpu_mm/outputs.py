"""What a request returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Logprob:
    """The model's own log-probability of a token, before temperature, penalties and bias."""

    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop string or id, or the cause of an "error"
    # While words are being timed: for each token, its weights as [alignment heads, media slots].
    cross_attention: list[Any] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class SeenMedia:
    """An item as the model saw it, after resizing and sampling.

    Coordinates in an answer refer to this size.
    """

    kind: str
    width: int  # these three are 0 for audio
    height: int
    frames: int


@dataclass
class RequestMetrics:
    """In seconds since the epoch."""

    arrival_time: float = 0.0
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None at 0, and at a token with no logit
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0
    metrics: RequestMetrics = field(default_factory=RequestMetrics, compare=False)
    media: list[SeenMedia] = field(default_factory=list)  # in the order of the prompt

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)


@dataclass(frozen=True)
class Word:
    word: str
    start: float  # seconds
    end: float


@dataclass(frozen=True)
class Segment:
    """With the fields of OpenAI's. The four figures at the end are those of its window's answer."""

    start: float  # seconds
    end: float
    text: str
    id: int = field(default=0, compare=False)
    seek: int = field(default=0, compare=False)  # where its window starts, in hundredths of a second
    tokens: list[int] = field(default_factory=list, compare=False)
    temperature: float = field(default=0.0, compare=False)
    avg_logprob: float = field(default=0.0, compare=False)
    compression_ratio: float = field(default=0.0, compare=False)
    no_speech_prob: float = field(default=0.0, compare=False)
    words: list[Word] = field(default_factory=list, compare=False)  # with `word_timestamps`


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str  # the code of the spoken one
    duration: float
    segments: list[Segment]  # without timestamps, one for each window
