"""Checks a request against the engine's limits. Each check runs before the work that it would spare."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field, StrictStr

from hpu_mm.chat.conversation import MediaPart
from hpu_mm.config import EngineConfig, Limits
from hpu_mm.errors import USE_TRUNCATION, RequestError, prompt_too_long
from hpu_mm.inputs.prompts import WRONG_CONTENT
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import Media
from hpu_mm.multimodal.sources import Sources, leaves
from hpu_mm.multimodal.videos import check_frame_count
from hpu_mm.request import Request, RequestOptions
from hpu_mm.sampling_params import MAX_LISTED_TOKENS, SamplingParams
from hpu_mm.spec import ModelSpec
from hpu_mm.utils.nesting import levels
from hpu_mm.utils.validation import Integer, brief, is_integer, validate

_PLURALS = {"image": "images", "video": "videos", "audio": "audio clips"}
_MAX_BYTES_PER_TOKEN = 16  # A whole prompt may average this many bytes per token. Prose has about 4.
_CHARS_PER_TOKEN = 4  # This estimates the length of a text that is refused before it is tokenized.
_MAX_TEMPLATE_VALUES = 2**17
_MAX_TEMPLATE_DEPTH = 64
_Priority = Annotated[Integer, Field(ge=-(2**63), le=2**63 - 1)]
_Salt = Annotated[StrictStr, Field(max_length=1024, description="a string of at most 1,024 characters")]


class RequestChecks:
    """This class checks requests against the limits. A failed check raises a `RequestError` with the fix."""

    def __init__(
        self,
        spec: ModelSpec,
        limits: Limits,
        tokenizer: Tokenizer,
        config: EngineConfig,
        generates: bool = True,
    ) -> None:
        self._generates = generates  # A pooling model's prompt may fill the context, as no answer follows.
        self.max_model_len = limits.max_model_len
        self._spec = spec
        self._limits = limits
        self._tokenizer = tokenizer
        self._config = config
        self.max_text_bytes = max(2**20, _MAX_BYTES_PER_TOKEN * limits.max_model_len)

    def check_template_input(self, values: Iterable[Any]) -> None:
        """Refuses messages or tools that are too large or too deeply nested to give to a chat template.

        The size counts all that a template could print: every string, with each value indented by its depth.
        """
        count = 0
        chars = 0
        for depth, level in enumerate(levels(values, leaf_types=(MediaPart,))):
            if depth == _MAX_TEMPLATE_DEPTH:
                raise RequestError(
                    f"the messages or tools nest over {_MAX_TEMPLATE_DEPTH} levels; flatten them"
                )
            if (count := count + len(level)) > _MAX_TEMPLATE_VALUES:
                raise RequestError(
                    f"the messages and tools have over {_MAX_TEMPLATE_VALUES:,} values; send fewer"
                )
            chars += depth * len(level) // 4 + sum(len(value) for value in level if isinstance(value, str))
            self.check_chars(chars)

    def check_chars(self, count: int) -> None:
        if count > self.max_text_bytes:
            raise self._too_much_text(f"over {self.max_text_bytes} characters", count, can_truncate=False)

    def check_text(self, text: str, is_truncated: bool = False) -> None:
        """Refuses a text that is over `max_text_bytes`, or could not fit even in the longest tokens.

        With `is_truncated`, its tokens will be cut to fit, so only the limit on bytes applies.
        """
        max_tokens = self._limits.max_model_len
        if len(text) > max_tokens and (
            len(text) > self.max_text_bytes
            or (not is_truncated and len(text) > max_tokens * self._tokenizer.longest_token)
            or len(text.encode(errors="replace")) > self.max_text_bytes
        ):
            raise self._too_much_text(f"{len(text)} characters", len(text), can_truncate=not is_truncated)

    def check_length(self, token_ids: Sequence[Any], media_tokens: int = 0) -> None:
        """Refuses a prompt that leaves no room in the context for a single token of any answer."""
        if len(token_ids) + self._generates > self._limits.max_model_len:
            share = f" ({media_tokens} of them for media)" if media_tokens else ""
            raise self._too_long(
                f"{len(token_ids)} tokens{share}", len(token_ids), can_truncate=not media_tokens
            )

    def integers(self, token_ids: Sequence[Any]) -> list[int]:
        """Returns a caller's token ids as plain integers, or raises if they are anything else."""
        if not (set(map(type, token_ids)) <= {int} or all(map(is_integer, token_ids))):
            raise RequestError(WRONG_CONTENT)
        return list(map(int, token_ids))

    def check_tokens(self, token_ids: Sequence[int]) -> None:
        _check_ids("the prompt", token_ids, self._spec.embedded_tokens)

    def check_counts(self, sources: Sources, can_truncate: bool = False) -> None:
        """Refuses more media items, or more video frames given as URLs, than the limits allow."""
        max_items = self._limits.max_items
        for kind, listed in sources.items():
            if listed and kind not in max_items:
                taken = " and ".join(["text", *max_items])
                raise RequestError(f"this model takes no {_PLURALS[kind]}; send only {taken}")
            if len(listed) > max_items.get(kind, 0):
                fix = "send fewer" + f", {USE_TRUNCATION}" * (can_truncate and max_items[kind] > 0)
                raise RequestError(
                    f"the request has {len(listed)} {_PLURALS[kind]}, and the limit is "
                    f"{max_items[kind]}; {fix}, or raise limit_mm_per_prompt"
                )
        for video in sources.get("video", ()):
            check_frame_count(sum(isinstance(leaf, str) for leaf in leaves(video)), self._config)

    def check_placed(self, request: Request) -> None:
        """Checks a prompt's length and its media's tiles, after its placeholders have been expanded.

        The media must not have more tiles than the profile run covered, and its prompt may not be truncated.
        """
        self.check_length(request.token_ids, sum(len(span.positions) for span in request.spans))
        keep = request.pooling and request.pooling.truncate_prompt_tokens
        if request.spans and (keep or len(self.truncated(request.token_ids, request.params))) < len(
            request.token_ids
        ):
            raise RequestError("truncate_prompt_tokens cannot cut a prompt that has media; shorten its text")
        if not (media := self._spec.media):
            return
        items = [span.media for span in request.spans]
        largest = media.largest

        def largest_piece(item: Media) -> int:
            of_tower = media.largest_audio if item.pieces[0].is_audio and media.largest_audio else largest
            return len(of_tower.pieces[0].tiles)

        needs = [
            (sum(item.num_blocks for item in items), media.request_blocks),
            *(
                (item.num_blocks, largest.num_blocks)
                for item in items
                if item.kind == largest.kind != "video"
            ),
            *((len(item.pieces[0].tiles), largest_piece(item)) for item in items),
        ]
        for tiles, max_tiles in needs:
            if tiles > max_tiles:
                trained = request.adapter and request.adapter.conventions.preprocessing
                cause = f"the request's adapter was saved with {brief(trained)}, so " if trained else ""
                raise RequestError(
                    f"the request's media has {tiles} tiles, but the engine was sized for {max_tiles}; "
                    f"{cause}give the same mm_processor_kwargs to the engine too"
                )

    def check_params(self, params: SamplingParams, stop_ids: frozenset[int]) -> None:
        """Checks the sampling parameters that depend on the vocabulary or on the engine's settings."""
        biased = params.logit_bias or {}
        _check_ids("stop_token_ids", params.stop_token_ids or (), self._spec.vocab_size)
        _check_ids("logprob_token_ids", params.logprob_token_ids or (), self._spec.vocab_size)
        _check_ids("logit_bias", list(biased), self._spec.vocab_size)
        _check_ids("allowed_token_ids", params.allowed_token_ids or (), self._spec.vocab_size)
        if max(params.logprobs or 0, params.prompt_logprobs or 0) > (most := self._config.max_logprobs):
            raise RequestError(
                f"the request asks for over {most} logprobs a token; ask for fewer, or raise max_logprobs"
            )
        edited = {*biased, *(stop_ids if params.min_tokens else ())}
        if len(edited) > MAX_LISTED_TOKENS:
            raise RequestError(
                f"logit_bias and the stop ids under min_tokens name {len(edited)} tokens, "
                f"and the limit is {MAX_LISTED_TOKENS}; name fewer"
            )

    def check_options(self, options: RequestOptions) -> None:
        validate("cache_salt", options.cache_salt, _Salt | None, RequestError)
        if (
            validate("priority", options.priority, _Priority, RequestError)
            and self._config.scheduling_policy == "fcfs"
        ):
            raise RequestError("priority is not supported, as scheduling_policy is fcfs; leave it out")

    def truncated(self, token_ids: Sequence[Any], params: SamplingParams) -> Sequence[Any]:
        """Returns the tokens that `truncate_prompt_tokens` keeps, where -1 keeps as many as fit."""
        if (keep := params.truncate_prompt_tokens) is None:
            return token_ids
        if keep == -1:
            keep = max(1, self._limits.max_model_len - (params.max_tokens or 1))
        return token_ids[:keep] if params.truncation_side == "right" else token_ids[-keep:]

    def _too_much_text(self, size: str, chars: int, can_truncate: bool) -> RequestError:
        return self._too_long(size, max(chars // _CHARS_PER_TOKEN, self.max_model_len + 1), can_truncate)

    def _too_long(self, size: str, tokens: int, can_truncate: bool) -> RequestError:
        fix = "shorten the prompt" + ", set truncate_prompt_tokens" * (can_truncate and not self._generates)
        return prompt_too_long(f"the prompt has {size}", tokens, self.max_model_len, fix, self._generates)


def _check_ids(owner: str, token_ids: Sequence[int], end: int) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < end:
        wrong = next(token for token in token_ids if not 0 <= token < end)
        raise RequestError(
            f"{owner} has the token id {brief(wrong)}, which is out of vocabulary; "
            f"this model has {end} tokens, with ids from 0 to {end - 1}"
        )
