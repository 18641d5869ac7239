"""From a draft to a request, on an event loop: downloads hold no thread, and decoding has a budget."""

import asyncio
from collections.abc import Mapping
from typing import Any

from hpu_mm.config import EngineConfig
from hpu_mm.inputs.requests import Charge, Draft, Outline, RequestBuilder, free_of_charge, naming
from hpu_mm.multimodal.download import download
from hpu_mm.multimodal.pools import JobCost, WorkerPools
from hpu_mm.multimodal.sources import Url, leaves, map_leaves
from hpu_mm.request import Request

_DOWNLOADS_AT_ONCE = 8  # for one request
_WORK_PER_FILE_BYTE = 16  # a file may be all tiny chunks or packets, which Python walks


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
        decoding = outline.cost
        reading = _cost_of_files(outline.draft)
        cost = JobCost(max(decoding.memory, reading.memory), max(decoding.work, reading.work))
        return await self.pools.run(cost, self.builder.build, outline, charge)

    async def outline(self, draft: Draft, charge: Charge = free_of_charge) -> Outline:
        if not any(draft.sources.values()):
            return self.builder.outline(draft)
        sources = await self.downloaded(draft.sources, charge)
        draft = draft._replace(sources=sources)
        charge(sum(len(leaf.url) * 3 // 4 for leaf in _all_leaves(draft) if isinstance(leaf, Url)))
        return await self.pools.run(_cost_of_files(draft), self.builder.outline, draft)

    async def downloaded(self, sources: Mapping[str, list[Any]], charge: Charge) -> dict[str, list[Any]]:
        """With the content of each http(s) URL in its place."""
        owners = {
            leaf: (kind, index)
            for kind, listed in sources.items()
            for index, source in reversed(list(enumerate(listed)))
            for leaf in leaves(source)
            if isinstance(leaf, Url) and leaf.is_remote
        }
        slots = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)

        async def fetch(url: Url) -> bytes:
            async with slots:
                with naming(*owners[url]):
                    return await download(url.url, self.config, charge)

        tasks = [asyncio.create_task(fetch(url)) for url in owners]
        try:
            contents = dict(zip(owners, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()

        def content_of(leaf: Any) -> Any:
            return contents[leaf] if isinstance(leaf, Url) and leaf.is_remote else leaf

        return {kind: [map_leaves(content_of, source) for source in own] for kind, own in sources.items()}


def _all_leaves(draft: Draft) -> list[Any]:
    return [leaf for listed in draft.sources.values() for source in listed for leaf in leaves(source)]


def _cost_of_files(draft: Draft) -> JobCost:
    contents = [leaf.url if isinstance(leaf, Url) else leaf for leaf in _all_leaves(draft)]
    size = sum(len(content) for content in contents if isinstance(content, str | bytes))
    return JobCost(size // 4, _WORK_PER_FILE_BYTE * size)
