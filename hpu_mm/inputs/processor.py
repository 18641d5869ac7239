"""The processor turns a prompt or a chat, with its media and its grammar, into a `Request`.

It works in three stages of rising cost, and each stage refuses all that it can:

1. `draft_chat`, `draft_prompt` or `pooling` renders and tokenizes the text, and compiles any grammar.
2. `outline` downloads the media and reads its headers, which give the request's exact size.
3. `finish` reserves host memory for that size, and only then decodes the media into tiles.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from hpu_mm.chat.conversation import Turn
from hpu_mm.chat.thinking import TAGS_BY_PARSER, Thinking
from hpu_mm.config import Truncation
from hpu_mm.constraints.answer_rules import AnswerRules, ChatStyle
from hpu_mm.constraints.compiler import ConstraintCompiler
from hpu_mm.errors import USE_TRUNCATION, ConfigError, ContextError, RequestError
from hpu_mm.inputs.checks import RequestChecks
from hpu_mm.inputs.draft import Draft as Draft
from hpu_mm.inputs.draft import TruncatedChat
from hpu_mm.inputs.footprint import BYTES_PER_TOKEN, host_bytes
from hpu_mm.inputs.full_context import with_room_to_answer
from hpu_mm.inputs.long_audio import join_windows
from hpu_mm.inputs.media_loader import MediaLoader, MediaPlan
from hpu_mm.inputs.messages import parse_chat, place_of, sources_of
from hpu_mm.inputs.pooling import PoolingInputs
from hpu_mm.inputs.prompts import Prompt, parse_prompt
from hpu_mm.inputs.truncation import History
from hpu_mm.inputs.turn_marker import last_turn_start, turn_marker
from hpu_mm.loading.generation_config import GenerationDefaults
from hpu_mm.lora.conventions import end_ids, read_conventions
from hpu_mm.lora.library import AdapterLibrary
from hpu_mm.models.prompts import QUOTE, STAND_IN, Items, functions_of
from hpu_mm.models.speech import SpeechPrompter
from hpu_mm.multimodal.documents import Documents
from hpu_mm.multimodal.download import download_all
from hpu_mm.multimodal.pools import JobCost, WorkerPools
from hpu_mm.multimodal.sources import Origin, Sources, all_leaves, can_be_read_twice, parsing_cost
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.request import Conventions, Request, RequestOptions
from hpu_mm.sampling_params import SamplingParams
from hpu_mm.utils.validation import brief, validate
from hpu_mm.worker.model_loader import adapter_targets
from hpu_mm.worker.resolved_config import ResolvedConfig

_NO_OPTIONS = RequestOptions()
_PLAIN = ChatStyle()
_NO_SAMPLING = SamplingParams(max_tokens=1, temperature=0)  # A pooling request ends after its prefill.

ReserveBytes = Callable[[int], None]  # This callback reserves host memory, and raises if over budget.


def no_budget(size: int) -> None:
    """Reserves nothing, for callers whose host memory has no limit."""


class Outline(NamedTuple):
    """An outline is a request whose media has been sized from its headers, but not decoded."""

    draft: Draft
    media: MediaPlan
    request: Request  # This is complete, except that its tiles are blank and take no memory.


class Processor:
    """The processor turns prompts and chats into checked, tokenized requests. It needs no weights."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        self.resolved = resolved
        self.config = config = resolved.config
        self.checkpoint = checkpoint = resolved.checkpoint
        self.family = family = resolved.family
        self.limits = limits = resolved.limits
        self.spec = spec = resolved.spec
        merged = resolved.merged_adapter.repository if resolved.merged_adapter else None
        self.tokenizer_files = resolved.tokenizer_files
        self.tokenizer = tokenizer = resolved.load_tokenizer()

        defaults = GenerationDefaults.read(checkpoint, tokenizer, family.default_sampling, config)
        self.default_params = defaults.params
        self._end_ids = defaults.end_ids | (end_ids(merged, tokenizer) if merged else frozenset())
        self._max_new_tokens = defaults.max_new_tokens

        self._prompter = family.prompter(tokenizer, limits)
        self._turn_marker = turn_marker(self._prompter) if spec.has_states else None
        self.tool_format = self._prompter.tool_format
        self.thinking = self._prompter.thinking
        if config.reasoning_parser:
            tags = TAGS_BY_PARSER[config.reasoning_parser]
            self.thinking = Thinking.of(tokenizer, tags)
            if not self.thinking:
                raise ConfigError(f"this model has no {tags.opening} token; leave out reasoning_parser")

        if resolved.pooling and config.truncation == "auto":
            raise ConfigError("an embedder or a reranker reads all media of an input; leave out truncation")

        self.checks = RequestChecks(spec, limits, tokenizer, config, generates=not resolved.pooling)
        self.constraints = ConstraintCompiler(tokenizer, spec.vocab_size)
        self.rules = AnswerRules(
            self.constraints, tokenizer, self.tool_format, spec.vocab_size, limits.max_model_len, config
        )
        self.pools = WorkerPools(config.decode_budget)
        self._media = MediaLoader(family.inputs, self._prompter, limits.max_model_len, config)
        self.adapters = AdapterLibrary(
            config,
            adapter_targets(resolved) if config.enable_lora else None,
            partial(read_conventions, base=checkpoint, tokenizer=tokenizer, config=config),
        )
        self._pooling = resolved.pooling and PoolingInputs(
            resolved.pooling,
            self._prompter,
            self.checks,
            config.default_chat_template_kwargs or {},
            self.read_chat,
            self._draft_pooled,
        )

    @property
    def pooling(self) -> PoolingInputs:
        """Returns what drafts an embedder's or a reranker's requests, and raises for any other model."""
        if not self._pooling:
            raise RequestError(
                "this model generates text, and neither embeds nor scores; use an embedder or a reranker, "
                "or set runner to pooling (--runner pooling) for one that has no modules.json"
            )
        return self._pooling

    def require_generation(self) -> None:
        """Raises `RequestError` if the model is an embedder or a reranker."""
        if self._pooling:
            kind, use = {
                "embed": ("an embedder", "llm.embed, /v1/embeddings or hpu-mm embed"),
                "score": ("a reranker", "llm.score, /v1/rerank or /v1/score"),
            }[self._pooling.task]
            raise RequestError(
                f"this model is {kind}, and generates no text; use {use}, or set runner to generate "
                "(--runner generate) if its checkpoint is a whole language model"
            )

    @property
    def is_speech_model(self) -> bool:
        """Tells whether the model transcribes recordings. A chat model may take audio without being one."""
        return isinstance(self._prompter, SpeechPrompter)

    @property
    def speech(self) -> SpeechPrompter:
        """Returns the prompter of a speech model, and raises `RequestError` for any other model."""
        self.require_generation()
        if not isinstance(self._prompter, SpeechPrompter):
            if "audio" in self.family.inputs:
                raise RequestError(
                    "this model takes audio only in a chat; send it there, or use a speech model"
                )
            raise RequestError("this model takes no audio, which no setting changes; use a speech model")
        return self._prompter

    def load_tables(self) -> None:
        """Builds the tokenizer's and the grammars' tables now, so that the first request need not wait."""
        _ = self.tokenizer.longest_token
        if not self._pooling:
            self.constraints.load_vocabulary()

    def encode(self, text: str, add_start: bool, is_truncated: bool = False) -> list[int]:
        """Tokenizes a text, after refusing one that is too long to fit however it is tokenized."""
        self.checks.check_text(text, is_truncated)
        return self._prompter.encode(text, add_start)

    def draft_chat(
        self,
        messages: Any,
        params: SamplingParams,
        template_options: Mapping[str, Any],
        settings: Any = None,
        origin: Origin = Origin.CALLER,
        add_start: bool = False,
        options: RequestOptions = _NO_OPTIONS,
        style: ChatStyle = _PLAIN,
        truncation: Truncation | None = None,
    ) -> Draft:
        """Renders and tokenizes a chat. It opens documents too, because each page takes a placeholder.

        With a `truncation` of "auto", media over the limits on counts is dropped here, before any download.
        """
        self.require_generation()
        template_options = {**(self.config.default_chat_template_kwargs or {}), **template_options}
        templates = options.adapter.conventions.chat_templates if options.adapter else ()

        def draft_turns(turns: list[Turn]) -> Draft:
            self.checks.check_template_input([turns, template_options])
            text, turns = self._prompter.render(turns, template_options, templates)
            sources = self._prompter.in_order(text, sources_of(turns))
            token_ids = self.encode(text, add_start, bool(params.truncate_prompt_tokens))
            self._prompter.check_placeholders(token_ids, {kind: len(x) for kind, x in sources.items()})
            functions = functions_of(template_options.get("tools"))
            styled = style._replace(thinking=self.thinking, functions=functions)
            return self._draft(text.replace(QUOTE, ""), token_ids, sources, params, settings, options, styled)

        def draft_history(history: History) -> Draft:
            self.checks.check_counts(sources_of(turns := history.turns))
            draft = draft_turns(turns)
            return draft._replace(request=replace(draft.request, dropped_media=history.dropped))

        truncation = self.config.truncation if truncation is None else truncation
        if validate("truncation", truncation, Truncation, RequestError) == "disabled":
            return draft_turns(self.read_chat(messages, origin, can_truncate=True))._replace(
                can_truncate=True
            )
        documents = Documents(self.config, self.limits.max_items.get("image"))
        turns = parse_chat(messages, origin, self.checks.check_chars, documents.unopened)
        history = History.within(turns, self.limits.max_items, partial(place_of, messages))
        draft = draft_history(history)
        return draft._replace(truncated=TruncatedChat(history, draft.sources, draft_history))

    def draft_prompt(
        self,
        prompt: Any,
        params: SamplingParams,
        add_start: bool = True,
        options: RequestOptions = _NO_OPTIONS,
    ) -> Draft:
        """Tokenizes a prompt in vLLM's form: a string, or a dict with text or token ids, and media."""
        self.require_generation()
        text, token_ids, sources, settings, cache_salt = parse_prompt(prompt)
        self.checks.check_counts(sources)
        sources = self._prompter.in_order(text or "", sources)
        if token_ids is None:
            token_ids = self.encode(text or "", add_start and bool(text), bool(params.truncate_prompt_tokens))
        else:
            self.checks.check_length(self.checks.truncated(token_ids, params))
            token_ids = self.checks.integers(token_ids)
        options = options if cache_salt is None else options._replace(cache_salt=cache_salt)
        return self._draft(text, token_ids, sources, params, settings, options, _PLAIN)

    async def outline(self, draft: Draft, reserve_bytes: ReserveBytes = no_budget) -> Outline:
        """Downloads a draft's media on the event loop, and reads the headers in a worker thread."""
        if not any(draft.sources.values()):
            return self.outline_local(draft)
        # The prompt's tokens are reserved first, because the draft holds them during a long download.
        reserve_bytes(BYTES_PER_TOKEN * len(draft.request.token_ids))
        draft = draft._replace(sources=await download_all(draft.sources, self.config, reserve_bytes))
        cost = parsing_cost(draft.sources)
        if draft.truncated:  # The chat may be tokenized again.
            cost = cost._replace(memory=cost.memory + JobCost.of_text(len(draft.request.prompt or "")).memory)
        return await self.pools.run(cost, self.outline_local, draft)

    async def finish(self, draft: Draft, reserve_bytes: ReserveBytes = no_budget) -> Request:
        """Returns a draft's complete request: downloads its media, reserves host memory, and then decodes."""
        outline = await self.outline(draft, reserve_bytes)
        reserve_bytes(host_bytes(outline.request))
        if not outline.media.items:
            return outline.request
        decoding = outline.media.cost
        parsing = parsing_cost(outline.draft.sources)
        cost = JobCost(max(decoding.memory, parsing.memory), max(decoding.work, parsing.work))
        return await self.pools.run(cost, self._decode, outline, reserve_bytes)

    def outline_local(self, draft: Draft) -> Outline:
        """Sizes a draft's media from its headers, in the calling thread. The media must need no download."""
        if not any(draft.sources.values()):
            return Outline(draft, MediaPlan({}, {}, is_shrunk=False), draft.request)
        items = self._media.open(draft.sources, draft.settings)
        draft, items = with_room_to_answer(draft, items, self._media, self.limits.max_model_len)
        try:
            plan = self._media.plan(draft.request, draft.sources, items)
            draft = draft._replace(request=replace(draft.request, is_shrunk_to_fit=plan.is_shrunk))
            return Outline(draft, plan, self._place(draft.request, plan.layouts))
        except ContextError as error:
            if draft.can_truncate and sum(map(len, items.values())) > 1:
                raise error.with_fix(USE_TRUNCATION) from None
            raise

    def check_headers(self, draft: Draft) -> None:
        """Raises for a bad media header or a prompt that is too long, without a download or reading a pipe.

        If any item needs one of those, the other items are checked, but the prompt's length is not.
        """
        if all(map(can_be_read_twice, all_leaves(draft.sources))):
            self.outline_local(draft)
        else:
            self._media.check_headers(draft.sources, draft.settings)

    def finish_local(self, draft: Draft) -> Request:
        """Returns a draft's complete request, in the calling thread. Its media must need no download."""
        return self._decode(self.outline_local(draft))

    def from_chat(
        self,
        messages: Any,
        params: SamplingParams,
        template_options: Mapping[str, Any],
        options: RequestOptions = _NO_OPTIONS,
    ) -> Request:
        """Turns a chat into a complete request, in the calling thread. Its media must need no download."""
        return self.finish_local(self.draft_chat(messages, params, template_options, options=options))

    def from_prompt(
        self,
        prompt: Any,
        params: SamplingParams,
        options: RequestOptions = _NO_OPTIONS,
        add_start: bool = True,
    ) -> Request:
        """Turns a prompt into a complete request, in the calling thread. Its media must need no download."""
        return self.finish_local(self.draft_prompt(prompt, params, add_start, options))

    def read_chat(self, messages: Any, origin: Origin, can_truncate: bool = False) -> list[Turn]:
        """Parses messages into turns, opens their documents, and checks the numbers of their media."""
        documents = Documents(self.config, self.limits.max_items.get("image"), can_truncate)
        turns = parse_chat(messages, origin, self.checks.check_chars, documents.pages_of)
        self.checks.check_counts(sources_of(turns), can_truncate)
        return turns

    def _draft_pooled(self, prompt: Prompt, pooling: PoolingParams, options: RequestOptions) -> Draft:
        """Checks a pooling model's tokenized prompt, and marks its request as one that generates nothing."""
        token_ids = list(prompt.token_ids or ())
        draft = self._draft(
            prompt.text, token_ids, prompt.media, _NO_SAMPLING, prompt.settings, options, _PLAIN
        )
        return draft._replace(request=replace(draft.request, pooling=pooling))

    def _draft(
        self,
        text: str | None,
        token_ids: list[int],
        sources: Sources,
        params: SamplingParams,
        settings: Any,
        options: RequestOptions,
        style: ChatStyle,
    ) -> Draft:
        """Checks a tokenized prompt and its parameters, and attaches its stop tokens and its constraint.

        It also truncates a prompt without media if asked to, and caps `max_tokens` at the configured limit.
        """
        has_media = any(sources.values())
        if options != _NO_OPTIONS:
            self.checks.check_options(options)
        if (cap := self._max_new_tokens) and (params.max_tokens or cap + 1) > cap:
            params = replace(params, max_tokens=cap, min_tokens=min(params.min_tokens, cap))
        if not has_media and len(kept := self.checks.truncated(token_ids, params)) < len(token_ids):
            text = None
            token_ids = list(kept)
        if not token_ids:
            raise RequestError("the prompt is empty; give it some text")
        if not isinstance(settings, Mapping | None):
            raise RequestError(f"mm_processor_kwargs must be a dict, not {brief(settings)}")
        self.checks.check_length(token_ids)
        # A family without a placeholder token uses a stand-in id, which is outside the vocabulary.
        has_stand_ins = STAND_IN in self._prompter.placeholders.values()
        self.checks.check_tokens([x for x in token_ids if x != STAND_IN] if has_stand_ins else token_ids)
        conventions = options.adapter.conventions if options.adapter else Conventions()
        all_end_ids = self._end_ids | conventions.end_ids
        if style.functions:  # Quantized copies often lose these tokens from their generation config.
            all_end_ids |= self.tokenizer.ids_of_special(self.tool_format.endings)
        stop_ids = frozenset(params.stop_token_ids or ()).union(() if params.ignore_eos else all_end_ids)
        self.checks.check_params(params, stop_ids)
        request = Request(
            tuple(token_ids),
            params,
            stop_ids=stop_ids,
            prompt=text,
            adapter=options.adapter,
            cache_salt=_hashed(options.cache_salt),
            priority=options.priority,
        )
        request = self.rules.applied(request, style, all_end_ids)
        if not has_media:  # The later stages have nothing to do, so the request is completed here.
            self._media.check_settings(settings or {})
            request = self._place(request, {})
        return Draft(request, sources, {**conventions.preprocessing, **(settings or {})})

    def _decode(self, outline: Outline, reserve_bytes: ReserveBytes = no_budget) -> Request:
        """Decodes an outline's media into tiles, and returns the complete request.

        Only decoding shows how many windows of audio a recording has, so later ones reserve their bytes here.
        """
        if not outline.media.items:
            return outline.request
        windows = self._media.load(outline.media, outline.request.cache_scope, reserve_bytes)
        return join_windows([self._place(outline.draft.request, items) for items in windows])

    def _place(self, draft: Request, items: Items) -> Request:
        """Expands each placeholder into its item's tokens, and checks the prompt that results."""
        request = self._prompter.place(draft, items)
        self.checks.check_placed(request)
        if self._turn_marker is not None:
            request = replace(request, last_turn_start=last_turn_start(request.token_ids, self._turn_marker))
        return self.rules.with_token_lists(request)


def _hashed(cache_salt: str | None) -> bytes:
    return b"/" + hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""
