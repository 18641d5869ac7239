"""The engine core and its caller exchange these messages. They are plain data, so they can be pickled."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_mm.errors import RequestError
from hpu_mm.outputs import FinishReason
from hpu_mm.request import Request
from hpu_mm.step import SampledToken

if TYPE_CHECKING:
    from hpu_mm.worker.worker import StartupReport


class PromptScores(NamedTuple):
    """Prompt scores hold the logprobs that one prefill chunk computed for the prompt's own tokens."""

    start: int  # the position in the prompt of the first scored token
    tokens: Sequence[SampledToken]


class SequenceUpdate(NamedTuple):
    """An update reports what one step did for one answer: a token, prompt scores, a vector or an error."""

    request_id: str
    answer_index: int  # which of the request's `n` answers this update belongs to
    token: SampledToken | None
    finish_reason: FinishReason | None  # The core sees no text, so a stop string never sets this.
    error: RequestError | None
    prompt_scores: PromptScores | None
    scheduled_time: float | None  # when the sequence's first prefill step began, in seconds since the epoch
    num_cached_tokens: int  # how many of the prompt's tokens came from the prefix cache
    num_preemptions: int
    pooled: NDArray[np.float32] | None = None  # a pooling request's finished vector, or its score


class Start(NamedTuple):
    """This command tells the core to load the model and warm up. The core replies `Ready` or `Failed`."""


class Add(NamedTuple):
    """This command queues a request in the core. Its fields are the arguments of `EngineCore.add`."""

    request_id: str
    request: Request
    arrival_time: float
    client: int


class Abort(NamedTuple):
    """This command stops one answer of a request. Its fields are the arguments of `EngineCore.abort`."""

    request_id: str
    answer_index: int


class Call(NamedTuple):
    """This command runs a method of the core between two steps. The core replies `CallDone`."""

    call_id: int
    method: Literal["start_profile", "stop_profile"]


class Shutdown(NamedTuple):
    """This command ends the step loop and frees the device."""


class Ready(NamedTuple):
    """This reply says that warm-up is over, and that the core takes requests."""

    report: "StartupReport"
    stats: dict[str, Any]


class AdaptersInUse(NamedTuple):
    """This record has the keys of the LoRA adapters whose sequences are running, and are waiting."""

    running: frozenset[bytes] = frozenset()
    waiting: frozenset[bytes] = frozenset()


class Stepped(NamedTuple):
    """This reply follows every step. An idle core sends one without updates each second, as a heartbeat."""

    updates: list[SequenceUpdate]
    stats: dict[str, Any]  # the entries of `EngineCore.stats` that were read again since the last reply
    adapters: AdaptersInUse


class CallDone(NamedTuple):
    """This reply says that a `Call` has run, and carries the error if it raised one."""

    call_id: int
    error: Exception | None


class Failed(NamedTuple):
    """This last reply says why the core has stopped."""

    error: Exception


class Undeliverable(NamedTuple):
    """This reply says that one request could not be sent to the core, which keeps running."""

    request_id: str
    error: RequestError


Command = Start | Add | Abort | Call | Shutdown
Reply = Ready | Stepped | CallDone | Failed | Undeliverable
