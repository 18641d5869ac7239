"""Answers one prompt about the files that `generate`'s flags name."""

import argparse
import asyncio
import json
import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpu_mm.batch.folders import naming_flags
from hpu_mm.batch.questions import CUT_OFF
from hpu_mm.cli.generate.flags import MEDIA_FLAGS, pages_of
from hpu_mm.cli.options import refuse_unread
from hpu_mm.config import EngineConfig
from hpu_mm.engine.builder import EngineBuilder
from hpu_mm.errors import RequestError
from hpu_mm.inputs.answer_options import SAMPLING, is_whole_json
from hpu_mm.inputs.questions import chat_about, media_part
from hpu_mm.multimodal.documents import count_pages
from hpu_mm.multimodal.sources import Origin, can_be_read_twice, kind_of
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.utils import files
from hpu_mm.utils.page_ranges import PageRanges

if TYPE_CHECKING:
    from hpu_mm.inputs.processor import Draft, Processor

logger = logging.getLogger(__name__)


def answer(arguments: argparse.Namespace, params: SamplingParams, builder: EngineBuilder) -> str:
    """Answers `--prompt` about the given media, and returns the text or the JSON to print."""
    processor = builder.processor
    chosen = {name: getattr(params, name) for name in (*SAMPLING, "max_tokens", "structured_outputs")}
    # The model's default penalties apply, as they do for a folder.
    params = replace(processor.default_params, **chosen)
    try:
        request = asyncio.run(processor.finish(_draft(arguments, params, processor)))
    except RequestError as error:
        raise naming_flags(error) from None
    from hpu_mm.engine.offline import run_requests  # This module imports torch.

    (result,) = run_requests(builder.build(), [request], 1, progress=True)
    (output,) = result.outputs
    if output.finish_reason == "error":
        raise RequestError(str(output.stop_reason))
    is_cut = output.finish_reason == "length" or isinstance(output.stop_reason, str)
    text = output.text
    if params.structured_outputs and processor.thinking and not arguments.raw:
        text = processor.thinking.answer_in(text, request.token_ids)
    if params.structured_outputs and not (arguments.json or is_whole_json(text, is_cut)):
        raise RequestError(f"the JSON was cut off; {CUT_OFF}")
    if output.finish_reason == "length":
        logger.warning("The answer was cut short; raise --max-tokens, or else --max-model-len")
    if request.is_shrunk_to_fit:
        sizes = ", ".join(f"{item.width} x {item.height}" for item in result.media)
        logger.warning("The media was scaled down to fit --max-model-len, and the model saw %s", sizes)
    if result.dropped_media:
        logger.warning("--truncation auto dropped media; the model saw the last %d items", len(result.media))
    if arguments.json:
        fields = {name: getattr(output, name) for name in ("text", "token_ids", "finish_reason")}
        media_seen = list(map(asdict, result.media))
        return json.dumps(fields | {"prompt_tokens": len(result.prompt_token_ids), "media": media_seen})
    return text.strip()


def _draft(arguments: argparse.Namespace, params: SamplingParams, processor: "Processor") -> "Draft":
    """Drafts a chat, or a plain prompt that follows any text files if there is no chat template to apply."""
    media = {kind: getattr(arguments, kind) for kind in MEDIA_FLAGS}
    prompt = arguments.prompt or ""
    if arguments.raw or not processor.tokenizer.chat_templates:
        refuse_unread(arguments, ("system", "pages"), "a prompt without a chat template")
        texts = [name for name in arguments.image if _is_local(name) and kind_of(name) == "text"]
        media["image"] = [name for name in arguments.image if name not in texts]
        prompt = "".join(files.read_text(name, "--file") for name in texts) + prompt
        return processor.draft_prompt({"prompt": prompt, "multi_modal_data": media}, params)
    pages = pages_of(arguments)
    if pages and not any(map(_is_local, arguments.image)):
        raise RequestError("--pages chooses the pages of a local --file; give one")
    if len(arguments.image) > 1:
        _require_readable([Path(name) for name in arguments.image if _is_local(name)], processor.config)
    parts = [
        *(_file_part(name, pages, processor.config) for name in arguments.image),
        *(media_part(name, kind) for kind in ("video", "audio") for name in media[kind]),
    ]
    schema = params.structured_outputs.json if params.structured_outputs else None
    messages = chat_about(parts, prompt, arguments.system, schema)
    return processor.draft_chat(messages, params, {"add_generation_prompt": True})


def _is_local(given: str) -> bool:
    return isinstance(Origin.CALLER.typed(given), Path)


def _require_readable(paths: list[Path], config: EngineConfig) -> None:
    """Raises for a document that cannot be opened, with its name, which the chat's own error would lack."""
    documents = [path for path in paths if path.is_file()]
    for path, count in zip(documents, count_pages(documents, config), strict=True):
        if isinstance(count, RequestError):
            raise RequestError(f"{path}: {count}")


def _file_part(given: str, pages: PageRanges | None, config: EngineConfig) -> dict[str, Any]:
    """Returns the chat part for a `--file`, with those of `pages` that it has. A URL is taken as an image."""
    if not _is_local(given):
        return {"type": "image", "image": given}
    path = Path(given)
    if pages and can_be_read_twice(path):
        (count,) = count_pages([path], config)
        if isinstance(count, int) and pages.exceeds(count):
            if not pages.within(count):
                raise RequestError(f"--pages {pages} chooses nothing, as {given} ends at page {count}")
            logger.warning("--pages %s goes past page %d, which is the last of %s", pages, count, given)
            pages = pages.within(count)
    return media_part(path, "image", pages)
