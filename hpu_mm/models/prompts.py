"""How a family writes media into a prompt. The defaults suit one that splices embeddings in."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from transformers.utils import get_json_schema

from hpu_mm.chat.conversation import Turn
from hpu_mm.chat.templates import (
    TemplateRules,
    as_messages,
    require_read,
    rewritten,
    without_dropped_texts,
)
from hpu_mm.chat.thinking import Thinking
from hpu_mm.chat.tool_formats import BARE_JSON
from hpu_mm.errors import ModelError, RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import Media
from hpu_mm.request import MediaSpan, Request

Items = Mapping[str, Sequence[Media]]  # by kind, in the order of their placeholders

QUOTE = "\ufdd0"  # a noncharacter. After it, a placeholder is plain text.
STAND_IN = -1  # never reaches the model
_CACHED_RULES = 16


class Prompter:
    tool_format = BARE_JSON
    thinking: Thinking | None = None
    # By kind: the text at an item's two ends. It may fuse with its neighbours, so it is encoded with them.
    edges: Mapping[str, tuple[str, str]] = {}

    def __init__(
        self, tokenizer: Tokenizer, placeholders: Mapping[str, int], literals: Mapping[str, str] | None = None
    ) -> None:
        """`literals` are for a kind whose placeholder is `STAND_IN`, since its text is no token."""
        self.tokenizer = tokenizer
        self.placeholders = placeholders  # by kind of media: the token that stands for one item
        self._literals = {
            kind: tokenizer.decode([token]) for kind, token in placeholders.items() if token != STAND_IN
        }
        self._literals |= literals or {}
        self._any_literal = "|".join(map(re.escape, self._literals.values())) or "(?!)"
        self.media_pattern = self._any_literal  # all that stands for an item in a text
        self._rules = lru_cache(_CACHED_RULES)(self._probe)

    def render(
        self, turns: Sequence[Turn], options: Mapping[str, Any], templates: Sequence[str] = ()
    ) -> tuple[str, list[Turn]]:
        """Returns the prompt, and the turns as it has them. `templates` replace the model's own.

        A placeholder that someone typed is quoted, so that it stays text.
        """
        tools = self._quoted(_as_schemas(options.get("tools") or ()))
        turns = list(map(self._quoted_turn, turns))
        uses_tools = bool(tools) or any(turn.calls or turn.is_result for turn in turns)
        template, rules = self._template_for(options, templates, uses_tools)
        require_read(template, turns, options)
        turns = rewritten(turns, tools, rules, self.tool_format)
        turns, restore_texts = without_dropped_texts(turns, rules, self.tool_format)
        options = {**options, "tools": tools if tools and rules.prints_tools else None}
        gap = "" if self.placeholders else "\n"  # as the processors, and as vLLM for a text model
        messages = as_messages(turns, options, rules, self.media_text, gap)
        return restore_texts(self.tokenizer.render(template, messages, options)), turns

    def media_text(self, kind: str, number: int, options: Mapping[str, Any]) -> str:
        """What the family's template prints for an item. Each kind is numbered from 1."""
        return self._literals[kind]

    def encode(self, text: str, add_start: bool) -> list[int]:
        """With one placeholder for each item. A start token that opens the text, or follows its leading
        items, is not doubled."""
        start = self.tokenizer.reference.bos_token
        if start and re.match(rf"(?:{self._any_literal})*{re.escape(start)}", text):
            add_start = False
        for kind, (before, after) in self.edges.items():
            literal = self._literals[kind]
            text = (before + literal + after).join(re.split(rf"(?<!{QUOTE}){re.escape(literal)}", text))
        # A quoted placeholder is cut in two, so that the tokenizer does not see its special token.
        first, *rest = re.split(rf"{QUOTE}({self._any_literal})", text)
        stretches = [first]
        for literal, after in zip(rest[::2], rest[1::2], strict=True):
            stretches[-1] += literal[: len(literal) // 2]
            stretches.append(literal[len(literal) // 2 :] + after)
        token_ids = self._encode_stretch(stretches[0], partial(self.tokenizer.encode, add_start=add_start))
        for stretch in stretches[1:]:
            token_ids += self._encode_stretch(stretch, self.tokenizer.encode_continuation)
        return token_ids

    def in_order(self, text: str, sources: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """For a family whose placeholders name their items."""
        return sources

    def expand_placeholder(self, item: Media) -> list[int]:
        """What an item's placeholder becomes. It has a `slot_token` for each of the item's slots."""
        return [self.slot_token(item.kind)] * len(item.slots)

    def slot_token(self, kind: str) -> int:
        """The token that an embedding replaces."""
        return self.placeholders[kind]

    def check_placeholders(self, token_ids: Sequence[int], counts: Mapping[str, int]) -> None:
        for kind, placeholder in self.placeholders.items():
            if (found := token_ids.count(placeholder)) != counts.get(kind, 0):
                raise RequestError(
                    f"the prompt has {found} {kind} placeholders ({self._literals[kind]}) "
                    f"for {counts.get(kind, 0)} {kind}s; it needs exactly one for each"
                )

    def place(self, bare: Request, items: Items) -> Request:
        """`bare` has placeholders, and no media yet."""
        placed: list[int] = []
        spans: list[MediaSpan] = []
        for entry in self.with_items(bare.token_ids, items):
            if not isinstance(entry, Media):
                placed.append(entry)
                continue
            block = self.expand_placeholder(entry)
            slot_token = self.slot_token(entry.kind)
            positions = tuple(len(placed) + i for i, token in enumerate(block) if token == slot_token)
            if len(positions) != len(entry.slots):
                raise ModelError(f"the tokenizer's {entry.kind} token is not the config's; correct one")
            spans.append(MediaSpan(entry, positions[0], positions[-1] + 1, positions))
            placed += block
        return replace(bare, token_ids=tuple(placed), spans=tuple(spans))

    def with_items(self, token_ids: Sequence[int], items: Items) -> list[int | Media]:
        """The tokens, with each placeholder replaced by its item."""
        bare = list(token_ids)
        pending = {}
        for kind, placeholder in self.placeholders.items():
            listed = items.get(kind, ())
            usual = len(listed) if self.slot_token(kind) == placeholder else 0
            if bare.count(self.slot_token(kind)) > usual:  # perhaps the `prompt_token_ids` of a result
                bare = _fold(bare, [self.expand_placeholder(item) for item in listed], placeholder)
            pending[placeholder] = iter(listed)
        self.check_placeholders(bare, {kind: len(listed) for kind, listed in items.items()})
        return [next(pending[token]) if token in pending else token for token in bare]

    def _encode_stretch(self, text: str, encode_start: Callable[[str], list[int]]) -> list[int]:
        literals = (self._literals[kind] for kind, token in self.placeholders.items() if token == STAND_IN)
        stretches = re.split("|".join(map(re.escape, literals)) or "(?!)", text)
        first, *rest = (stretch.replace(QUOTE, "") for stretch in stretches)
        token_ids = encode_start(first)
        for after in rest:
            token_ids += [STAND_IN, *self.tokenizer.encode(after)]
        return token_ids

    def _template_for(
        self, options: Mapping[str, Any], templates: Sequence[str], uses_tools: bool
    ) -> tuple[str, TemplateRules]:
        given = options.get("chat_template")
        if not (templates := [given] if given else templates or self.tokenizer.chat_templates):
            raise RequestError("this model has no chat template; pass chat_template, or use generate")
        if not isinstance(templates[0], str):
            raise RequestError("chat_template must be the text of a template")
        switches = tuple(sorted((name, value) for name, value in options.items() if isinstance(value, bool)))
        ruled = [(template, self._rules(template, switches)) for template in templates]
        return next((pair for pair in ruled if uses_tools and pair[1].prints_tools), ruled[0])

    def _probe(self, template: str, switches: tuple[tuple[str, bool], ...]) -> TemplateRules:
        def render(messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
            ending = {"add_generation_prompt": False, "continue_final_message": False}
            return self.tokenizer.render(template, messages, {**dict(switches), **ending, **options})

        return TemplateRules(render, self._literals.get("image"))

    def _quoted_turn(self, turn: Turn) -> Turn:
        parts: list[Any] = []
        for is_text, run in groupby(turn.parts, lambda part: isinstance(part, str)):
            if is_text:
                texts = list(map(str, run))
                apart = self._quoted(texts)
                joined = self._quoted("".join(texts))
                parts += apart if "".join(apart) == joined else [joined]  # a placeholder may span two
            else:
                parts += run
        return turn._replace(parts=parts, calls=self._quoted(turn.calls))

    def _quoted(self, value: Any) -> Any:
        if isinstance(value, str):
            return re.sub(self.media_pattern, rf"{QUOTE}\g<0>", value)
        if isinstance(value, Mapping):
            return {self._quoted(key): self._quoted(item) for key, item in value.items()}
        return list(map(self._quoted, value)) if isinstance(value, list | tuple) else value


def functions_of(tools: Any) -> dict[str, Mapping[str, Any]]:
    """Returns each function in a list of tools, as transformers' templates take it, by its name."""
    functions = (tool.get("function", tool) for tool in _as_schemas(tools or ()) if isinstance(tool, Mapping))
    return {str(own["name"]): own for own in functions if isinstance(own, Mapping) and "name" in own}


def _as_schemas(tools: Any) -> list[Any]:
    """transformers also takes Python functions."""
    try:
        return [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    except Exception as error:
        raise RequestError(
            f"tools must be a list of JSON schemas or documented functions ({error})"
        ) from error


def _fold(token_ids: list[int], blocks: list[list[int]], placeholder: int) -> list[int]:
    """With each of `blocks` in turn replaced by `placeholder`."""
    folded = []
    index = 0
    while index < len(token_ids):
        block = blocks[0] if blocks else []
        if block and token_ids[index] == block[0] and token_ids[index : index + len(block)] == block:
            folded.append(placeholder)
            index = index + len(block)
            blocks = blocks[1:]
        else:
            folded.append(token_ids[index])
            index += 1
    return folded
