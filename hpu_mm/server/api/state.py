"""`ServerState` holds what the handlers of all APIs share, whether they serve HTTP or a batch file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hpu_mm.config.setting_types import video_sampling
from hpu_mm.engine.client import EngineClient
from hpu_mm.errors import RequestError
from hpu_mm.inputs.processor import Processor
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.sources import Origin
from hpu_mm.request import Adapter
from hpu_mm.server.api.bodies import PromptOptions
from hpu_mm.server.api.models import ServedModels
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.errors import ApiError
from hpu_mm.server.http.replies import EncodedList, Json
from hpu_mm.server.settings import ServerSettings

# A grammar adds this much work to a job's cost. Compiling one may take a second, so the job must not run in
# the pool for quick jobs.
_GRAMMAR_WORK = 2**21


@dataclass(frozen=True)
class ServerState:
    """Each handler takes this state, its validated body and its `Call`, and returns a `Reply`."""

    engine: EngineClient
    processor: Processor
    models: ServedModels
    origin: Origin  # decides whether a media string may name a local file
    settings: ServerSettings = field(default_factory=ServerSettings)  # A batch job has the defaults.

    def require_ready(self) -> None:
        if not self.engine.is_ready:
            raise ApiError(503, self.engine.why_not_ready)

    def admit(self, model: str | None, num_answers: int, call: Call) -> Adapter | None:
        """Reserves queue places, and returns `model`'s LoRA adapter. It may raise a 400, 404, 429 or 503."""
        adapter = self.models.adapter(model)
        self.require_ready()
        call.reservation.reserve_answers(num_answers)
        return adapter

    def text_cost(self, call: Call, has_grammar: bool = False) -> JobCost:
        """Estimates the cost of tokenizing a body, which picks the worker pool for that job."""
        chars = min(call.body_bytes, self.processor.checks.max_text_bytes)
        return JobCost.of_text(chars, _GRAMMAR_WORK * has_grammar)

    def media_settings(self, body: PromptOptions) -> Json:
        """Returns a body's mm_processor_kwargs, together with its options for sampling a video."""
        sampling = video_sampling(body.media_io_kwargs, RequestError)
        has_video = "video" in self.processor.limits.max_items
        return (sampling if has_video else {}) | (body.mm_processor_kwargs or {})

    async def encoded_list(self, items: Sequence[Any], call: Call) -> EncodedList:
        """Encodes a reply's list off the event loop, for a list that echoes what may be a large body."""
        encoded = await self.processor.pools.run(self.text_cost(call), EncodedList, items)
        call.reservation.reserve_output_bytes(sum(map(len, encoded.runs)))
        return encoded
