"""From a draft to a request, on an event loop: downloads hold no thread, and decoding has a budget."""

from hpu_mm.config import EngineConfig
from hpu_mm.inputs.requests import Charge, Draft, Outline, RequestBuilder, free_of_charge
from hpu_mm.multimodal.download import download_all
from hpu_mm.multimodal.pools import JobCost, WorkerPools
from hpu_mm.multimodal.sources import data_url_bytes, parsing_cost
from hpu_mm.request import Request


class Preparer:
    def __init__(self, builder: RequestBuilder, config: EngineConfig) -> None:
        self.builder = builder
        self.config = config
        self.pools = WorkerPools(config.max_decode_pixels)

    async def finish(self, draft: Draft, charge: Charge = free_of_charge) -> list[Request]:
        """See `RequestBuilder.build`."""
        if not any(draft.sources.values()):
            return [draft.request]
        outline = await self.outline(draft, charge)
        charge(outline.request.media_bytes)
        decoding = outline.media.cost
        reading = parsing_cost(outline.draft.sources)
        cost = JobCost(max(decoding.memory, reading.memory), max(decoding.work, reading.work))
        return await self.pools.run(cost, self.builder.build, outline, charge)

    async def outline(self, draft: Draft, charge: Charge = free_of_charge) -> Outline:
        if not any(draft.sources.values()):
            return self.builder.outline(draft)
        sources = await download_all(draft.sources, self.config, charge)
        draft = draft._replace(sources=sources)
        charge(data_url_bytes(sources))
        return await self.pools.run(parsing_cost(sources), self.builder.outline, draft)
