"""Drafts the requests of a pooling model: an embedder's text or chat, and a reranker's pair."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from hpu_mm.chat.conversation import Turn
from hpu_mm.errors import RequestError
from hpu_mm.inputs.checks import RequestChecks
from hpu_mm.inputs.draft import Draft
from hpu_mm.inputs.messages import sources_of
from hpu_mm.inputs.pooling_format import PoolingFormat
from hpu_mm.inputs.prompts import Prompt, parse_prompt
from hpu_mm.loading.pooling import Pooling
from hpu_mm.models.prompts import QUOTE, Prompter
from hpu_mm.multimodal.sources import Origin, Sources
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.request import RequestOptions
from hpu_mm.utils.validation import PositiveInteger, brief, validate

logger = logging.getLogger(__name__)

_NO_OPTIONS = RequestOptions()

ReadChat = Callable[[Any, Origin], list[Turn]]  # This parses and checks messages, and opens their documents.
MakeDraft = Callable[[Prompt, PoolingParams, RequestOptions], Draft]  # This checks a tokenized prompt.


class PoolingInputs:
    """This part of the processor gives each input the prompt format that the checkpoint declares."""

    def __init__(
        self,
        pooling: Pooling,
        prompter: Prompter,
        checks: RequestChecks,
        default_options: Mapping[str, Any],
        read_chat: ReadChat,
        make_draft: MakeDraft,
    ) -> None:
        self.task = pooling.task
        self.dimensions = pooling.truncate_dim or pooling.width  # A vector has this many values by default.
        self._pooling = pooling
        self._prompter = prompter
        self._checks = checks
        self._format = PoolingFormat(pooling, prompter, default_options)
        self._read_chat = read_chat
        self._make_draft = make_draft
        self._warns_of_bare_text = self._format.wraps_text or bool(pooling.format.default_prompt)

    def draft_embedding(
        self,
        given: Any,
        params: PoolingParams,
        *,
        origin: Origin = Origin.CALLER,
        options: RequestOptions = _NO_OPTIONS,
        prompt_name: str | None = None,
        instruction: str | None = None,
        as_is: bool = False,
        settings: Any = None,
        template_options: Mapping[str, Any] | None = None,
        add_special_tokens: bool | None = None,
    ) -> Draft:
        """Drafts the request for one vector.

        `given` is a chat, one message's `{"content": parts}`, a text, a list of token ids, or a dict that
        `generate` takes. A text gets the declared prompt and template, unless it has them already, or `as_is`
        is set and no instruction is. Token ids are always taken as they are.
        """
        if self.task != "embed":
            raise RequestError("this model is a reranker, and makes no embeddings; score a query's documents")
        params = self._resolved(params)
        is_instructed = prompt_name is not None or instruction is not None
        is_chat = _is_chat(given)
        if not is_chat and not _is_content(given):
            # Only a local caller may give the media of a prompt's dict, where a string names any file.
            if (
                isinstance(given, Mapping)
                and given.keys() != {"prompt_token_ids"}
                and origin is not Origin.CALLER
            ):
                raise RequestError('an input that is an object needs "content", with a list of parts')
            prompt = parse_prompt({"prompt_token_ids": given} if isinstance(given, list | tuple) else given)
            settings = settings if prompt.settings is None else prompt.settings
            options = options if prompt.cache_salt is None else options._replace(cache_salt=prompt.cache_salt)
            text = prompt.text or ""
            is_final = prompt.token_ids is not None or self._format.is_rendered(text, text)
            is_final |= bool(text) and any(prompt.media.values())  # Such a text holds its own placeholders.
            if is_final and is_instructed:
                raise RequestError(
                    "prompt_name and instruction cannot be added to token ids or to a prompt that is already "
                    "rendered; send a plain text or a chat"
                )
            if is_final or (as_is and text and not is_instructed):
                if not is_final:
                    self._warn_of_bare_text()
                return self._as_it_is(prompt._replace(settings=settings), params, options, add_special_tokens)
            media = [{"type": kind, kind: item} for kind, items in prompt.media.items() for item in items]
            given = {"content": media or text}
        messages = given if is_chat else [{"role": "user", **given}]
        turns = self._read_chat(messages, origin)
        variables = self._format.options(template_options or {}, is_chat or bool(sources_of(turns)))
        turns = self._format.instructed(turns, variables, prompt_name, instruction)
        return self._rendered(turns, variables, params, options, settings, add_special_tokens)

    def draft_pair(
        self,
        query: Any,
        document: Any,
        params: PoolingParams,
        *,
        origin: Origin = Origin.CALLER,
        options: RequestOptions = _NO_OPTIONS,
        instruction: str | None = None,
        settings: Any = None,
        template_options: Mapping[str, Any] | None = None,
        max_tokens_per_query: int | None = None,
        max_tokens_per_doc: int | None = None,
    ) -> Draft:
        """Drafts a reranker's request for one score. Either side is a text or `{"content": parts}`."""
        if self.task != "score":
            raise RequestError(
                "this model is an embedder, and reads no pairs; compare the two sides' vectors"
            )
        params = self._resolved(params)
        sides = {"query": query, "document": document}
        for role, side in sides.items():
            if not (isinstance(side, str) or _is_content(side)):
                raise RequestError(f'a {role} must be a string or {{"content": [parts]}}, not {brief(side)}')
        if isinstance(query, str) and isinstance(document, str) and self._format.is_rendered(query, document):
            # Scripts for vLLM put the template's head on the query, and its tail on each document.
            if instruction is not None or max_tokens_per_query or max_tokens_per_doc:
                raise RequestError(
                    "this pair is already in the model's template, so it takes no instruction and no limit "
                    "for a side; send the plain query and document"
                )
            return self._as_it_is(Prompt(query + document, None, {}, settings, None), params, options, False)
        messages = [{"role": role, "content": _content_of(side)} for role, side in sides.items()]
        query_turn, document_turn = self._read_chat(messages, origin)
        turns = [
            self._shortened(query_turn, "max_tokens_per_query", max_tokens_per_query),
            self._shortened(document_turn, "max_tokens_per_doc", max_tokens_per_doc),
        ]
        variables = self._format.options(template_options or {}, is_chat=True)
        instruction = variables.pop("instruction", None) if instruction is None else instruction
        turns = self._format.instructed(turns, variables, instruction=instruction)
        return self._rendered(turns, variables, params, options, settings, None)

    def _resolved(self, params: PoolingParams) -> PoolingParams:
        """Returns the parameters with the checkpoint's defaults, or raises for a size that it cannot give."""
        pooling = self._pooling
        if size := params.dimensions:
            if self.task == "score":
                raise RequestError("a score has no dimensions; leave dimensions out")
            if size > pooling.width:
                raise RequestError(f"dimensions must be at most {pooling.width} for this model, not {size}")
            if (listed := pooling.matryoshka_dimensions) and size not in (*listed, pooling.width):
                raise RequestError(f"dimensions must be one of {', '.join(map(str, listed))}, not {size}")
        activates = pooling.use_activation if params.use_activation is None else params.use_activation
        keep = (
            self._checks.max_model_len
            if params.truncate_prompt_tokens == -1
            else params.truncate_prompt_tokens
        )
        return replace(
            params,
            dimensions=size or pooling.truncate_dim,
            use_activation=activates,
            truncate_prompt_tokens=keep,
        )

    def _rendered(
        self,
        turns: list[Turn],
        variables: Mapping[str, Any],
        params: PoolingParams,
        options: RequestOptions,
        settings: Any,
        add_special_tokens: bool | None,
    ) -> Draft:
        """Drafts turns that still need the template, whose name and variables are in `variables`."""
        self._checks.check_template_input([turns, variables])
        text = self._format.render(turns, variables)
        self._checks.check_text(text, bool(params.truncate_prompt_tokens))
        adds = (
            self._format.adds_special_tokens(variables) if add_special_tokens is None else add_special_tokens
        )
        sources = self._prompter.in_order(text, sources_of(turns))
        prompt = Prompt(text.replace(QUOTE, ""), self._format.encode(text, adds), sources, settings, None)
        return self._make_draft(self._truncated(prompt, params, turns, variables), params, options)

    def _as_it_is(
        self, prompt: Prompt, params: PoolingParams, options: RequestOptions, add_special_tokens: bool | None
    ) -> Draft:
        """Drafts a prompt without a template or an instruction. A text still gets the special tokens."""
        self._checks.check_counts(prompt.media)
        sources: Sources = self._prompter.in_order(prompt.text or "", prompt.media)
        if prompt.token_ids is None:
            self._checks.check_text(prompt.text or "", bool(params.truncate_prompt_tokens))
            token_ids = self._format.encode(prompt.text or "", add_special_tokens is not False)
        else:
            token_ids = self._checks.integers(prompt.token_ids)
        variables = self._format.options({}, is_chat=False)
        turns = self._format.instructed(self._format.plain_turns(), variables)
        prompt = prompt._replace(token_ids=token_ids, media=sources)
        return self._make_draft(self._truncated(prompt, params, turns, variables), params, options)

    def _truncated(
        self, prompt: Prompt, params: PoolingParams, turns: list[Turn], variables: Mapping[str, Any]
    ) -> Prompt:
        """Applies `truncate_prompt_tokens`. A prompt with media is checked once its length is known."""
        token_ids, keep = list(prompt.token_ids or ()), params.truncate_prompt_tokens
        if not keep or len(token_ids) <= keep or any(prompt.media.values()):
            return prompt
        kept = self._format.truncated(token_ids, keep, params.truncation_side, turns, variables)
        return prompt._replace(text=None, token_ids=kept)

    def _shortened(self, turn: Turn, name: str, max_tokens: Any) -> Turn:
        """Returns the turn with only the first `max_tokens` tokens of its texts. Its media is kept whole."""
        if not max_tokens:  # As in vLLM, 0 means no limit.
            return turn
        left = validate(name, max_tokens, PositiveInteger, RequestError)
        tokenizer = self._prompter.tokenizer
        self._checks.check_template_input([turn])
        parts = []
        for part in turn.parts:
            if isinstance(part, str):
                if len(token_ids := tokenizer.encode(part)) > left:
                    # The cut may fall inside a character, whose remaining bytes are dropped.
                    part = tokenizer.decode(token_ids[:left]).rstrip("\N{REPLACEMENT CHARACTER}")
                left = max(0, left - len(token_ids))
            parts.append(part)
        return turn._replace(parts=parts)

    def _warn_of_bare_text(self) -> None:
        if self._warns_of_bare_text:
            self._warns_of_bare_text = False
            logger.warning(
                "A plain prompt is embedded as it is, without the instruction and template that this model "
                'was trained with. To get those, pass prompt_name="query" or "document", or give a chat'
            )


def _is_chat(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)


def _is_content(given: Any) -> bool:
    return isinstance(given, Mapping) and "content" in given


def _content_of(side: Any) -> Any:
    return side if isinstance(side, str) else side["content"]
