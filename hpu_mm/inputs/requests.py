"""Builds a `Request` in three stages of rising cost, each of which refuses all that it can.

A `Draft` has the text's tokens. An `Outline` has the media's headers, and so the request's exact size. Only
`build` decodes.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hpu_mm.chat.thinking import Thinking
from hpu_mm.config import EngineConfig, Limits
from hpu_mm.constraints.answer_rules import AnswerRules, ChatStyle
from hpu_mm.constraints.compiler import ConstraintCompiler
from hpu_mm.errors import ConfigError, RequestError
from hpu_mm.inputs.limits import RequestLimits
from hpu_mm.inputs.media_loader import MediaLoader, MediaPlan
from hpu_mm.inputs.messages import parse_chat, sources_of
from hpu_mm.inputs.prompts import WRONG_CONTENT, parse_prompt
from hpu_mm.loading.generation_config import GenerationDefaults
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.models.prompts import QUOTE, STAND_IN, Items, functions_of
from hpu_mm.models.protocol import Family
from hpu_mm.models.speech import SpeechPrompter
from hpu_mm.multimodal.documents import Documents
from hpu_mm.multimodal.sources import Origin, Sources, all_leaves, can_be_read_twice
from hpu_mm.request import Conventions, Request, RequestOptions
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.spec import ModelSpec
from hpu_mm.utils.validation import brief, is_integer

_USUAL = RequestOptions()
_PLAIN = ChatStyle()

Charge = Callable[[int], None]  # hears of bytes before they are held, and may raise


def free_of_charge(size: int) -> None:
    pass


class Draft(NamedTuple):
    request: Request  # with one placeholder for each item
    sources: Sources
    settings: Mapping[str, Any]


class Outline(NamedTuple):
    draft: Draft
    media: MediaPlan
    request: Request  # whole, but for its tiles, which are blank


class RequestBuilder:
    def __init__(
        self,
        family: Family,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        limits: Limits,
        defaults: GenerationDefaults,
        config: EngineConfig,
    ) -> None:
        self.limits = RequestLimits(spec, limits, tokenizer, config)
        self.compiler = ConstraintCompiler(tokenizer, spec.vocab_size)
        self.spec = spec
        self._tokenizer = tokenizer
        self._end_ids = defaults.end_ids
        self._max_new_tokens = defaults.max_new_tokens
        self._config = config
        self.max_model_len = limits.max_model_len
        self._max_images = limits.max_items.get("image")
        self._prompter = family.prompter(tokenizer, limits)
        self._media = MediaLoader(family.inputs, self._prompter, limits.max_model_len, config)
        self.tool_format = self._prompter.tool_format
        self.rules = AnswerRules(
            self.compiler, tokenizer, self.tool_format, spec.vocab_size, self.max_model_len, config
        )
        self.thinking = self._prompter.thinking
        if config.reasoning_parser:
            self.thinking = Thinking.of(tokenizer)
            if not self.thinking:
                raise ConfigError("this model has no <think> token; leave out reasoning_parser")
        if self.thinking:
            tokenizer.never_skip((self.thinking.opening_id, self.thinking.closing_id))

    @property
    def speech(self) -> SpeechPrompter:
        if not isinstance(self._prompter, SpeechPrompter):
            raise RequestError("this model takes no audio; use a speech model")
        return self._prompter

    def load_tables(self) -> None:
        """Those that are otherwise loaded when first needed."""
        _ = self._tokenizer.longest_token
        self.compiler.load_vocabulary()

    def from_chat(
        self,
        messages: Any,
        params: SamplingParams,
        template_options: Mapping[str, Any],
        terms: RequestOptions = _USUAL,
    ) -> Request:
        """All stages at once, for media that needs no download and fits one window."""
        return self.build(self.outline(self.draft_chat(messages, params, template_options, terms=terms)))[0]

    def from_prompt(
        self, prompt: Any, params: SamplingParams, terms: RequestOptions = _USUAL, add_start: bool = True
    ) -> Request:
        return self.build(self.outline(self.draft_prompt(prompt, params, add_start, terms)))[0]

    def encode(self, text: str, add_start: bool, is_truncated: bool = False) -> list[int]:
        self.limits.check_text(text, is_truncated)
        return self._prompter.encode(text, add_start)

    def draft_chat(
        self,
        messages: Any,
        params: SamplingParams,
        template_options: Mapping[str, Any],
        settings: Any = None,
        origin: Origin = Origin.CALLER,
        add_start: bool = False,
        terms: RequestOptions = _USUAL,
        style: ChatStyle = _PLAIN,
    ) -> Draft:
        """Reads the pages of any documents too, as each takes a placeholder."""
        documents = Documents(self._config, self._max_images)
        turns = parse_chat(messages, origin, self.limits.check_chars, documents.pages_of)
        template_options = {**(self._config.default_chat_template_kwargs or {}), **template_options}
        self.limits.check_counts(sources_of(turns))
        self.limits.check_template_input([turns, template_options])
        templates = terms.adapter.conventions.chat_templates if terms.adapter else ()
        text, turns = self._prompter.render(turns, template_options, templates)
        sources = self._prompter.in_order(text, sources_of(turns))
        token_ids = self.encode(text, add_start, bool(params.truncate_prompt_tokens))
        self._prompter.check_placeholders(token_ids, {kind: len(own) for kind, own in sources.items()})
        style = style._replace(thinking=self.thinking, functions=functions_of(template_options.get("tools")))
        return self._draft(text.replace(QUOTE, ""), token_ids, sources, params, settings, terms, style)

    def draft_prompt(
        self, prompt: Any, params: SamplingParams, add_start: bool = True, terms: RequestOptions = _USUAL
    ) -> Draft:
        text, token_ids, sources, settings, cache_salt = parse_prompt(prompt)
        self.limits.check_counts(sources)
        sources = self._prompter.in_order(text or "", sources)
        if token_ids is None:
            token_ids = self.encode(text or "", add_start and bool(text), bool(params.truncate_prompt_tokens))
        else:
            self.limits.check_length(self.limits.truncated(token_ids, params))
            if not (set(map(type, token_ids)) <= {int} or all(map(is_integer, token_ids))):
                raise RequestError(WRONG_CONTENT)
        terms = terms if cache_salt is None else terms._replace(cache_salt=cache_salt)
        return self._draft(text, list(map(int, token_ids)), sources, params, settings, terms, _PLAIN)

    def check_headers(self, draft: Draft) -> None:
        """Raises what `outline` would, as far as that shows without a download. It keeps nothing."""
        if all(map(can_be_read_twice, all_leaves(draft.sources))):
            self.outline(draft)
        else:
            self._media.check_headers(draft.sources, draft.settings)

    def outline(self, draft: Draft) -> Outline:
        if not any(draft.sources.values()):
            return Outline(draft, MediaPlan({}, {}, is_shrunk=False), draft.request)
        plan = self._media.plan(draft.request, draft.sources, draft.settings)
        draft = draft._replace(request=replace(draft.request, is_shrunk_to_fit=plan.is_shrunk))
        return Outline(draft, plan, self._place(draft.request, plan.layouts))

    def build(self, outline: Outline, charge: Charge = free_of_charge) -> list[Request]:
        """One request, or one for each window of a long recording. `charge` hears of the later windows."""
        if not outline.media.items:
            return [outline.request]
        windows = self._media.load(outline.media, outline.request.cache_scope, charge)
        return [self._place(outline.draft.request, items) for items in windows]

    def _draft(
        self,
        text: str | None,
        token_ids: list[int],
        sources: Sources,
        params: SamplingParams,
        settings: Any,
        terms: RequestOptions,
        style: ChatStyle,
    ) -> Draft:
        if terms != _USUAL:
            self.limits.check_terms(terms)
        if (cap := self._max_new_tokens) and (params.max_tokens or cap + 1) > cap:
            params = replace(params, max_tokens=cap, min_tokens=min(params.min_tokens, cap))
        if not any(sources.values()) and len(kept := self.limits.truncated(token_ids, params)) < len(
            token_ids
        ):
            text = None
            token_ids = list(kept)
        if not token_ids:
            raise RequestError("the prompt is empty; give it some text")
        if not isinstance(settings, Mapping | None):
            raise RequestError(f"mm_processor_kwargs must be a dict, not {brief(settings)}")
        self.limits.check_length(token_ids)
        has_stand_ins = STAND_IN in self._prompter.placeholders.values()  # `place` counts them
        self.limits.check_tokens(
            [token for token in token_ids if token != STAND_IN] if has_stand_ins else token_ids
        )
        conventions = terms.adapter.conventions if terms.adapter else Conventions()
        end_ids = self._end_ids | conventions.end_ids
        stop_ids = frozenset(params.stop_token_ids or ()).union(() if params.ignore_eos else end_ids)
        self.limits.check_params(params, stop_ids)
        request = Request(
            tuple(token_ids),
            params,
            stop_ids=stop_ids,
            prompt=text,
            adapter=terms.adapter,
            cache_salt=_hashed(terms.cache_salt),
            priority=terms.priority,
        )
        request = self.rules.applied(request, style, end_ids)
        if not any(sources.values()):  # it is complete
            self._media.check_settings(settings or {})
            request = self._place(request, {})
        return Draft(request, sources, {**conventions.preprocessing, **(settings or {})})

    def _place(self, bare: Request, items: Items) -> Request:
        request = self._prompter.place(bare, items)
        self.limits.check_placed(request)
        return self.rules.with_token_lists(request)


def _hashed(cache_salt: str | None) -> bytes:
    return b"/" + hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""
