"""This module turns chats and media items into a prompt's tokens, in the way that a model family expects."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from transformers.utils import get_json_schema

from hpu_mm.chat.conversation import Turn
from hpu_mm.chat.rewriting import rewritten, without_dropped_texts
from hpu_mm.chat.template_rules import TemplateRules
from hpu_mm.chat.templates import as_messages, as_unchanged_messages, require_read
from hpu_mm.chat.thinking import THOUGHT_CHANNEL, Thinking
from hpu_mm.chat.tool_formats import BARE_JSON, detected_format
from hpu_mm.errors import ModelError, RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import Media
from hpu_mm.request import MediaSpan, Request

# This maps a kind of media to a request's items of that kind, in the order of their placeholders.
Items = Mapping[str, Sequence[Media]]

# This Unicode noncharacter is an escape: a placeholder or a marker after it is tokenized as plain text.
QUOTE = "\ufdd0"
# This token id marks a placeholder that is not in the vocabulary, such as SmolVLM2's `<video>`. It is always
# expanded before the prompt reaches the model.
STAND_IN = -1
_CACHED_RULES = 16  # A prompter keeps the `TemplateRules` of this many templates.


class Prompter:
    """A prompter builds a model's prompts: it renders a chat, tokenizes the text and places the media.

    `render` applies the chat template, `encode` gives tokens with one placeholder for each media item, and
    `place` expands the placeholders. The defaults suit a text model, or a model whose media embeddings
    replace placeholder tokens. A family overrides the methods in which its format differs.
    """

    tool_format = BARE_JSON  # The model writes its tool calls in this format, unless its files show another.
    thinking: Thinking | None = None  # This holds the tags around the model's reasoning, if it has any.
    # This maps a kind of media to the text before and after each item. The tokenizer may merge that text with
    # its neighbours, so `encode` tokenizes it as part of the surrounding text.
    edges: Mapping[str, tuple[str, str]] = {}

    def __init__(
        self, tokenizer: Tokenizer, placeholders: Mapping[str, int], literals: Mapping[str, str] | None = None
    ) -> None:
        """Stores `placeholders`, which maps each kind of media to the token id that stands for one item.

        `literals` gives the placeholder's text for any kind whose id is `STAND_IN`, which cannot be decoded.
        """
        self.tokenizer = tokenizer
        self.placeholders = placeholders
        # A message's text parts are joined directly for a multimodal model, as transformers' processors do,
        # and by a newline for a text model, as vLLM does.
        self._gap = "" if placeholders else "\n"
        self._literals = {
            kind: tokenizer.decode([token]) for kind, token in placeholders.items() if token != STAND_IN
        }
        self._literals |= literals or {}
        self._any_literal = "|".join(map(re.escape, self._literals.values())) or "(?!)"
        self.media_pattern = self._any_literal  # This regular expression matches any media placeholder.
        self.tool_format = form = detected_format(tokenizer) or self.tool_format
        self.thinking = Thinking.of(tokenizer, THOUGHT_CHANNEL) or self.thinking
        channel = (THOUGHT_CHANNEL.opening, THOUGHT_CHANNEL.closing)
        markers = tokenizer.special_ids.keys() & {*form.markers, *form.endings, *form.reserved, *channel}
        self._any_marker = "|".join(map(re.escape, sorted(markers))) or "(?!)"
        self._rules = lru_cache(_CACHED_RULES)(self._probe)

    def render(
        self, turns: Sequence[Turn], options: Mapping[str, Any], templates: Sequence[str] = ()
    ) -> tuple[str, list[Turn]]:
        """Applies the chat template, and returns the prompt's text and the turns as rewritten to suit it.

        `templates`, if given, replace the model's chat templates. A placeholder or a marker that a user typed
        in a message is escaped with `QUOTE`, so that it stays text. Raises `RequestError` if there is no
        template, or if it refuses the chat or would ignore a message's key.
        """
        tools = self._quoted(_as_schemas(options.get("tools") or ()))
        turns = list(map(self._quoted_turn, turns))
        uses_tools = bool(tools) or any(turn.calls or turn.is_result for turn in turns)
        template, rules = self._template_for(options, templates, uses_tools)
        require_read(template, turns, options)
        turns = rewritten(turns, tools, rules, self.tool_format)
        turns, restore_texts = without_dropped_texts(turns, rules, self.tool_format)
        options = {**options, "tools": tools if tools and rules.prints_tools else None}
        messages = as_messages(turns, options, rules, self.media_text, self._gap)
        text = restore_texts(self.tokenizer.render(template, messages, options))
        # An agent that shortens a tool's output may cut an emoji in half, and resends that in every turn.
        return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text), turns

    def render_unchanged(self, turns: Sequence[Turn], options: Mapping[str, Any]) -> str:
        """Applies the chat template as `render` does, but refuses the turns that `render` would rewrite."""
        turns = list(map(self._quoted_turn, turns))
        template, rules = self._template_for(options, (), uses_tools=False)
        require_read(template, turns, options)
        messages = as_unchanged_messages(turns, options, rules, self.media_text, self._gap)
        return self.tokenizer.render(template, messages, options)

    def media_text(self, kind: str, number: int, options: Mapping[str, Any]) -> str:
        """Returns the text that the family's chat template prints for a media item.

        `number` counts the items of each kind from 1.
        """
        return self._literals[kind]

    def encode(self, text: str, add_start: bool) -> list[int]:
        """Tokenizes a prompt's text, leaving one placeholder token for each media item.

        With `add_start`, the tokenizer adds its BOS token, unless the text already has one at its start or
        right after its leading placeholders.
        """
        start = self.tokenizer.reference.bos_token
        if start and re.match(rf"(?:{self._any_literal})*{re.escape(start)}", text):
            add_start = False
        for kind, (before, after) in self.edges.items():
            literal = self._literals[kind]
            text = (before + literal + after).join(re.split(rf"(?<!{QUOTE}){re.escape(literal)}", text))
        # An escaped placeholder or marker is cut in two, so that the tokenizer sees no special token.
        first, *rest = re.split(rf"{QUOTE}({self._any_literal}|{self._any_marker})", text)
        fragments = [first]
        for literal, after in zip(rest[::2], rest[1::2], strict=True):
            fragments[-1] += literal[: len(literal) // 2]
            fragments.append(literal[len(literal) // 2 :] + after)
        token_ids = self._encode_fragment(fragments[0], partial(self.tokenizer.encode, add_start=add_start))
        for fragment in fragments[1:]:
            token_ids += self._encode_fragment(fragment, self.tokenizer.encode_continuation)
        return token_ids

    def in_order(self, text: str, sources: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Returns the media sources in the order in which their placeholders appear in `text`.

        The default keeps the given order. A family overrides this if its placeholders are numbered, as Phi's
        are.
        """
        return sources

    def expand_placeholder(self, item: Media) -> list[int]:
        """Returns the tokens that replace an item's placeholder in the prompt.

        They must include one `slot_token` for each entry of `item.slots`, and may include separators or text.
        """
        return [self.slot_token(item.kind)] * len(item.slots)

    def slot_token(self, kind: str) -> int:
        """Returns the id of the token whose embedding is replaced by an embedding from the encoder."""
        return self.placeholders[kind]

    def check_placeholders(self, token_ids: Sequence[int], counts: Mapping[str, int]) -> None:
        """Raises `RequestError` unless the prompt has exactly `counts[kind]` placeholders of each kind."""
        for kind, placeholder in self.placeholders.items():
            if (found := token_ids.count(placeholder)) != counts.get(kind, 0):
                raise RequestError(
                    f"the prompt has {found} {kind} placeholders ({self._literals[kind]}) "
                    f"for {counts.get(kind, 0)} {kind}s; the prompt needs exactly one for each"
                )

    def place(self, bare: Request, items: Items) -> Request:
        """Returns the request with its placeholders expanded, and with a `MediaSpan` for each item.

        `bare` is the request before this, with placeholder tokens and no media.
        """
        placed: list[int] = []
        spans: list[MediaSpan] = []
        for entry in self.with_items(bare.token_ids, items):
            if not isinstance(entry, Media):
                placed.append(entry)
                continue
            expanded = self.expand_placeholder(entry)
            slot_token = self.slot_token(entry.kind)
            positions = tuple(len(placed) + i for i, token in enumerate(expanded) if token == slot_token)
            if len(positions) != len(entry.slots):
                raise ModelError(
                    f"the tokenizer and config.json disagree on the id of the {entry.kind} token; "
                    "correct one of the two"
                )
            spans.append(MediaSpan(entry, positions[0], positions[-1] + 1, positions))
            placed += expanded
        return replace(bare, token_ids=tuple(placed), spans=tuple(spans))

    def with_items(self, token_ids: Sequence[int], items: Items) -> list[int | Media]:
        """Returns the prompt's token ids with each placeholder replaced by its `Media` item.

        A placeholder that is already expanded counts as one. Raises `RequestError` unless there is exactly
        one placeholder for each item.
        """
        bare = list(token_ids)
        pending = {}
        for kind, placeholder in self.placeholders.items():
            listed = items.get(kind, ())
            unexpanded_count = len(listed) if self.slot_token(kind) == placeholder else 0
            # The placeholders may be expanded already, as in the `prompt_token_ids` of an earlier result.
            if bare.count(self.slot_token(kind)) > unexpanded_count:
                bare = _collapse_expansions(
                    bare, [self.expand_placeholder(item) for item in listed], placeholder
                )
            pending[placeholder] = iter(listed)
        self.check_placeholders(bare, {kind: len(listed) for kind, listed in items.items()})
        return [next(pending[token]) if token in pending else token for token in bare]

    def _encode_fragment(self, text: str, encode_start: Callable[[str], list[int]]) -> list[int]:
        """Tokenizes text without its escape marks, and gives `STAND_IN` for a placeholder that has no token.

        `encode_start` tokenizes the text up to the first such placeholder.
        """
        literals = (self._literals[kind] for kind, token in self.placeholders.items() if token == STAND_IN)
        fragments = re.split("|".join(map(re.escape, literals)) or "(?!)", text)
        first, *rest = (fragment.replace(QUOTE, "") for fragment in fragments)
        token_ids = encode_start(first)
        for after in rest:
            token_ids += [STAND_IN, *self.tokenizer.encode(after)]
        return token_ids

    def _template_for(
        self, options: Mapping[str, Any], templates: Sequence[str], uses_tools: bool
    ) -> tuple[str, TemplateRules]:
        """Returns the chat template to use and its rules.

        The request's `chat_template` wins over `templates`, which win over the tokenizer's. Among several, a
        chat with tools gets the first template that prints tools.
        """
        given = options.get("chat_template")
        if not (templates := [given] if given else templates or self.tokenizer.chat_templates):
            raise RequestError("this model has no chat template; pass chat_template, or use generate")
        if not isinstance(templates[0], str):
            raise RequestError("chat_template must be the text of a template")
        switches = tuple(sorted((name, value) for name, value in options.items() if isinstance(value, bool)))
        ruled = [(template, self._rules(template, switches)) for template in templates]
        return next((pair for pair in ruled if uses_tools and pair[1].prints_tools), ruled[0])

    def _probe(self, template: str, switches: tuple[tuple[str, bool], ...]) -> TemplateRules:
        """Returns the `TemplateRules` that test what a template can print, under these boolean options."""

        def render(messages: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
            ending = {"add_generation_prompt": False, "continue_final_message": False}
            return self.tokenizer.render(template, messages, {**dict(switches), **ending, **options})

        return TemplateRules(render, self._literals.get("image"))

    def _quoted_turn(self, turn: Turn) -> Turn:
        """Returns the turn with the placeholders and markers in its text, calls and other keys escaped.

        Markers in the text of the system or the assistant stay tokens: a system turn may switch thinking on
        with one, and the Python API's answers hold them.
        """
        quoted = partial(self._quoted, with_markers=turn.role not in ("system", "assistant"))
        parts: list[Any] = []
        for is_text, run in groupby(turn.parts, lambda part: isinstance(part, str)):
            if is_text:
                texts = list(map(str, run))
                apart = quoted(texts)
                joined = quoted("".join(texts))
                parts += apart if "".join(apart) == joined else [joined]  # A placeholder may span two parts.
            else:
                parts += run
        return turn._replace(parts=parts, calls=self._quoted(turn.calls), extras=self._quoted(turn.extras))

    def _quoted(self, value: Any, with_markers: bool = True) -> Any:
        """Returns a JSON-like value with `QUOTE` before each media placeholder and marker in its strings."""
        if isinstance(value, str):
            pattern = f"{self.media_pattern}|{self._any_marker}" if with_markers else self.media_pattern
            return re.sub(pattern, rf"{QUOTE}\g<0>", value)
        quoted = partial(self._quoted, with_markers=with_markers)
        if isinstance(value, Mapping):
            return {quoted(key): quoted(item) for key, item in value.items()}
        return list(map(quoted, value)) if isinstance(value, list | tuple) else value


def functions_of(tools: Any) -> dict[str, Mapping[str, Any]]:
    """Returns the function schemas in a chat template's `tools` list, keyed by function name."""
    functions = (tool.get("function", tool) for tool in _as_schemas(tools or ()) if isinstance(tool, Mapping))
    return {
        str(schema["name"]): schema
        for schema in functions
        if isinstance(schema, Mapping) and "name" in schema
    }


def _as_schemas(tools: Any) -> list[Any]:
    """Returns the tools as JSON schemas, converting any Python function as transformers does."""
    try:
        return [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    except Exception as error:
        raise RequestError(
            f"tools must be a list of JSON schemas or documented functions ({error})"
        ) from error


def _collapse_expansions(token_ids: list[int], expansions: list[list[int]], placeholder: int) -> list[int]:
    """Returns the token ids with each of `expansions`, in order, replaced by a single `placeholder`."""
    collapsed = []
    index = 0
    while index < len(token_ids):
        expansion = expansions[0] if expansions else []
        if (
            expansion
            and token_ids[index] == expansion[0]
            and token_ids[index : index + len(expansion)] == expansion
        ):
            collapsed.append(placeholder)
            index = index + len(expansion)
            expansions = expansions[1:]
        else:
            collapsed.append(token_ids[index])
            index += 1
    return collapsed
