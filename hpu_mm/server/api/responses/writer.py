"""Writes a chat's content blocks as the events and the final response of the Responses API."""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from itertools import chain

from hpu_mm.server.api.blocks import BlockChange, BlockStream, ContentBlock
from hpu_mm.server.api.responses.envelope import Envelope
from hpu_mm.server.api.responses.toolbox import Toolbox
from hpu_mm.server.api.responses.tools import FunctionTool
from hpu_mm.server.http.replies import Json

_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_PART_TYPES = {"thinking": "reasoning_text", "text": "output_text"}
# These calls have events for their text. Each entry has the events' name and the key of that text.
_CALL_TEXTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class Writer:
    """The writer turns a chat's content blocks into the Responses API's events and final response."""

    def __init__(
        self, envelope: Envelope, toolbox: Toolbox, blocks: BlockStream, new_call_id: Callable[[], str]
    ) -> None:
        self._envelope = envelope
        self._event = envelope.event
        self._toolbox = toolbox
        self._blocks = blocks
        self._new_call_id = new_call_id
        self._output: list[Json] = []
        self._open: ContentBlock | None = None  # the text or reasoning that is being written
        self._status = "completed"
        envelope.head |= blocks.chat.media_field()

    async def events(self) -> AsyncIterator[Json]:
        yield self._envelope.progress("created")
        yield self._envelope.progress()
        closing: list[BlockChange] = []  # A block's status depends on whether another block follows it.
        async for change in self._blocks:
            if change.what == "closed":
                closing = [change]
                continue
            for event in chain.from_iterable(map(self._events_of, [*closing, change])):
                yield event
            closing = []
        if self._blocks.finish_reason == "length":
            self._status = "incomplete"
        for event in chain.from_iterable(map(self._events_of, closing)):
            yield event
        response = self.response()
        yield self._event(response["status"], response=response)

    def keep_alive(self) -> list[Json]:
        """Returns an event with the output so far, since a client may take it as the response's new state."""
        output = list(self._output)
        if block := self._open:
            output.append({"id": self._id_of(block), "status": "in_progress"} | _text_item(block))
        return [self._envelope.progress(output=output)]

    def response(self) -> Json:
        usage = self._blocks.chat.usage
        return self._envelope.head | {
            "status": self._status,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _events_of(self, change: BlockChange) -> Iterator[Json]:
        block = change.block
        is_input = block.kind == "text" and self._toolbox.forced_grammar is not None
        if block.kind != "call" and not is_input:
            yield from self._text_events(change)
        elif not is_input and isinstance(self._toolbox[block.name].tool, FunctionTool):
            yield from self._call_events(change, {"name": self._toolbox[block.name].tool.own_name})
        elif change.what == "closed":
            yield from self._checked_call(block)

    def _checked_call(self, block: ContentBlock) -> Iterator[Json]:
        """Yields all events of a call whose item has typed fields, and which was therefore held back.

        A call that is cut off or breaks its tool's schema becomes text, so that the client never runs it.
        """
        call = block
        if block.kind == "text":
            text = json.dumps({"input": block.text}) * (self._status == "completed")
            call = ContentBlock("call", block.index, self._new_call_id(), self._toolbox.forced or "", [text])
        if (fields := self._toolbox[call.name].tool.call_fields(call.text)) is not None:
            for change in _whole(call, fields.get("input", "")):
                yield from self._call_events(change, fields)
            return
        text = block.text if block.kind == "text" else f"{block.name}({block.text})"
        for change in _whole(replace(block, kind="text", pieces=[text]), text):
            yield from self._text_events(change)

    def _call_events(self, change: BlockChange, fields: Json) -> Iterator[Json]:
        block = change.block
        tool, space = self._toolbox[block.name]
        name, key = _CALL_TEXTS.get(tool.CALL, ("", ""))
        place = {"item_id": self._id_of(block), "output_index": block.index}
        if change.what == "grew":
            if name:
                yield self._event(f"{name}.delta", **place, delta=change.piece)
            return
        item = {"type": tool.CALL, "call_id": block.call_id, **fields}
        item |= {"namespace": space.name} if space else {}
        if change.what == "opened":
            yield self._added(block, item | ({key: ""} if name else {}))
            return
        if name:
            item.setdefault(key, block.text)
            yield self._event(f"{name}.done", **place, name=item["name"], **{key: item[key]})
        # A checked call is whole even if the answer reached its limit afterwards.
        yield self._done(block, item if isinstance(tool, FunctionTool) else item | {"status": "completed"})

    def _text_events(self, change: BlockChange) -> Iterator[Json]:
        block = change.block
        name = _PART_TYPES[block.kind]
        place = {"item_id": self._id_of(block), "output_index": block.index, "content_index": 0}
        scores = {"logprobs": change.logprobs or block.logprobs} if block.kind == "text" else {}
        if change.what == "grew":
            yield self._event(f"{name}.delta", **place, **scores, delta=change.piece)
            return
        if change.what == "opened":
            self._open = block
            yield self._added(block, _text_item(block) | {"content": []})
            yield self._event("content_part.added", **place, part=_part(block) | {"text": ""})
        else:
            self._open = None
            yield self._event(f"{name}.done", **place, **scores, text=block.text)
            yield self._event("content_part.done", **place, part=_part(block))
            yield self._done(block, _text_item(block))

    def _added(self, block: ContentBlock, item: Json) -> Json:
        item = {"id": self._id_of(block), "status": "in_progress"} | item
        return self._event("output_item.added", output_index=block.index, item=item)

    def _done(self, block: ContentBlock, item: Json) -> Json:
        self._output.append({"id": self._id_of(block), "status": self._status} | item)
        return self._event("output_item.done", output_index=block.index, item=self._output[-1])

    def _id_of(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._envelope.key}_{block.index}"


def _text_item(block: ContentBlock) -> Json:
    if block.kind == "thinking":
        return {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: ContentBlock) -> Json:
    part: Json = {"type": _PART_TYPES[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": block.logprobs} if block.kind == "text" else part


def _whole(block: ContentBlock, text: str) -> list[BlockChange]:
    return [BlockChange("opened", block), BlockChange("grew", block, text), BlockChange("closed", block)]
