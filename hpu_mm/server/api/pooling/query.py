"""Opens a query's media once, so that its documents do not each download, parse and hash the same files."""

from functools import cache
from pathlib import Path
from typing import Any

from hpu_mm.chat.conversation import MediaPart
from hpu_mm.config import EngineConfig
from hpu_mm.errors import RequestError
from hpu_mm.inputs.messages import sources_of
from hpu_mm.multimodal.documents import Page
from hpu_mm.multimodal.download import download_all
from hpu_mm.multimodal.images import OpenedImage
from hpu_mm.multimodal.pools import JobCost
from hpu_mm.multimodal.sources import (
    Sources,
    leaves,
    map_leaves,
    naming,
    parsing_cost,
    resolve_file,
    split_options,
    with_options,
)
from hpu_mm.server.api.state import ServerState
from hpu_mm.server.http.call import Call
from hpu_mm.server.http.replies import Json
from hpu_mm.utils.numbers import format_bytes

# Each pair samples a video for its own free context, so a video's file is parsed and hashed for each.
_MAX_REPEATED_BYTES = 2**31


async def open_query(server: ServerState, query: Json, cost: JobCost, count: int, call: Call) -> Json:
    """Returns a query whose parts hold opened pictures and downloaded files, for use in `count` pairs."""
    processor = server.processor
    config = processor.config
    (turn,) = await processor.pools.run(cost, processor.read_chat, [{"role": "user", **query}], server.origin)
    sources = await download_all(sources_of([turn]), config, call.reservation.reserve_bytes)
    opened = await processor.pools.run(parsing_cost(sources), _open_all, sources, config, count)
    items = {kind: iter(listed) for kind, listed in opened.items()}

    def written(part: str | MediaPart) -> Json:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": part.kind, part.kind: next(items[part.kind])}

    return {"content": list(map(written, turn.parts))}


def _open_all(sources: Sources, config: EngineConfig, count: int) -> Sources:
    opened: Sources = {}
    repeated_bytes = 0
    for kind, listed in sources.items():
        for index, source in enumerate(listed):
            with naming(kind, index):
                item = _open_image(source, config) if kind == "image" else _read_files(source, config)
            opened.setdefault(kind, []).append(item)
            repeated_bytes += count * sum(map(_file_bytes, leaves(item)))
    if repeated_bytes > _MAX_REPEATED_BYTES:
        raise RequestError(
            f"its video and audio files are read for each of the {count:,} documents, which is over "
            f"{format_bytes(_MAX_REPEATED_BYTES)} in all; send smaller files, or several requests"
        )
    return opened


def _open_image(source: Any, config: EngineConfig) -> Any:
    """Returns a picture as a `Page`, which keeps its header and its hash however many prompts show it."""
    item, options = split_options(source)
    if isinstance(item, Page):
        return source
    image = OpenedImage(item, config)
    digest = cache(lambda: b"".join(image.identity()))
    return with_options(Page(digest, 0, image.extent, image.cost, image.decode), options)


def _read_files(source: Any, config: EngineConfig) -> Any:
    return map_leaves(lambda leaf: resolve_file(leaf, config) if isinstance(leaf, str) else leaf, source)


def _file_bytes(leaf: Any) -> int:
    return leaf.stat().st_size if isinstance(leaf, Path) else len(leaf) if isinstance(leaf, bytes) else 0
