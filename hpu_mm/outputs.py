"""These dataclasses are the results that the Python API returns, under vLLM's and OpenAI's names."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Logprob:
    """A logprob is the model's own log-probability of a token, before temperature, penalties and bias."""

    logprob: float
    rank: int  # The likeliest token has rank 1. A token that only `logprob_token_ids` names has 0.
    decoded_token: str | None


@dataclass
class CompletionOutput:
    """This class holds the text, the tokens and the finish reason of one of a request's `n` answers."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop string or token id, or the message of an "error"
    # For word timestamps, this holds each token's weights as an array of [alignment heads, media slots].
    cross_attention: list[Any] = field(default_factory=list, repr=False)
    # A pooling request has no tokens. This holds its finished vector, or its score as a single value.
    pooled: NDArray[np.float32] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class SeenMedia:
    """This class gives the size at which the model saw a media item, after resizing and frame sampling.

    Coordinates in an answer refer to this size.
    """

    kind: str
    width: int  # The width, the height and the frames are 0 for audio.
    height: int
    frames: int


@dataclass(frozen=True)
class DroppedMedia:
    """This class names a part of a chat that the model did not see, because `truncation` dropped it."""

    kind: str  # "image", "video", "audio" or "document"
    index: int  # the part's place among the chat's parts of that kind, from 0
    pages: int | None = None  # If the model saw the end of a document, this counts the pages before that.


@dataclass
class RequestMetrics:
    """Request metrics record when a request reached each stage, in seconds since the epoch."""

    arrival_time: float = 0.0
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    """This class holds the `n` answers to one prompt or conversation, with its tokens and timings."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    # An entry is None for the first token, and for a token that has no logit, such as a placeholder.
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int = 0
    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    media: list[SeenMedia] = field(default_factory=list)  # the items, in the order of the prompt
    dropped_media: list[DroppedMedia] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return all(output.finish_reason for output in self.outputs)


@dataclass(frozen=True)
class EmbeddingOutput:
    """This class holds the vector of one prompt or chat."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(frozen=True)
class ScoringOutput:
    """This class holds how well one document answers a query. A higher score is better."""

    score: float


Pooled = TypeVar("Pooled", EmbeddingOutput, ScoringOutput)


@dataclass
class PoolingRequestOutput(Generic[Pooled]):
    """This class holds one result of `embed` or `score`, with the tokens and the media that gave it."""

    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    media: list[SeenMedia] = field(default_factory=list)
    finished: bool = True
    error: str | None = None  # If the model failed on this input, this says why, and the values are NaN.


@dataclass(frozen=True)
class Word:
    """A word of a transcript comes with the times at which it starts and ends."""

    word: str
    start: float  # in seconds from the start of the recording
    end: float


@dataclass(frozen=True)
class Segment:
    """A segment is a timed stretch of a transcript, with the fields of OpenAI's `verbose_json`.

    A recording is transcribed in windows, of 30 seconds for Whisper. `temperature`, `avg_logprob`,
    `compression_ratio` and `no_speech_prob` describe the whole window that contains the segment.
    """

    start: float  # in seconds from the start of the recording
    end: float
    text: str
    id: int = 0
    seek: int = 0  # where the segment's window starts, in hundredths of a second
    tokens: list[int] = field(default_factory=list)
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0
    words: list[Word] = field(default_factory=list)  # This is filled only with `word_timestamps`.


@dataclass(frozen=True)
class Transcript:
    """A transcript is the text of a whole recording, with its language and its duration in seconds."""

    text: str
    language: str  # the code of the spoken language, such as "en"
    duration: float
    segments: list[Segment]  # Without timestamps, there is one segment for each window.
