"""Builds a `Request` from a conversation or a prompt, and holds it to the engine's limits."""

from collections.abc import Mapping, Sequence
from typing import Any

from hpu_mm.checks import brief, is_integer
from hpu_mm.config import Limits
from hpu_mm.errors import RequestError
from hpu_mm.inputs.chat import parse_chat
from hpu_mm.inputs.media import MediaLoader
from hpu_mm.inputs.tokenizer import Tokenizer
from hpu_mm.models.protocol import Family
from hpu_mm.request import Media, MediaSpan, Request
from hpu_mm.sampling_params import MAX_LISTED_TOKENS, SamplingParams

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs")


class RequestBuilder:
    def __init__(
        self,
        family: Family,
        tokenizer: Tokenizer,
        limits: Limits,
        end_ids: frozenset[int],
        allowed_folder: str | None = None,
    ) -> None:
        self._family, self._tokenizer, self._limits, self._end_ids = family, tokenizer, limits, end_ids
        most_tiles = family.spec.media.largest.num_pages if family.spec.media else 0
        self._media = MediaLoader(family.images, most_tiles, allowed_folder) if family.images else None

    def from_chat(
        self, messages: Any, params: SamplingParams, template_options: Mapping[str, Any], settings: Any = None
    ) -> Request:
        chat = parse_chat(messages)
        self._check_image_count(len(chat.images))
        turns = [{**message, "content": self._family.message_content(parts)} for message, parts in chat.turns]
        text = self._tokenizer.render(turns, template_options)
        return self._build(text, self._tokenizer.encode(text), chat.images, params, settings)

    def from_prompt(self, prompt: Any, params: SamplingParams) -> Request:
        prompt = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(prompt, Mapping):
            raise RequestError(f'a prompt must be a string or a dict with "prompt", not {brief(prompt)}')
        if unknown := [key for key in prompt if key not in _PROMPT_KEYS]:
            raise RequestError(
                f"a prompt has no key {brief(unknown[0])}; its keys are {', '.join(_PROMPT_KEYS)}"
            )
        images = _listed_images(prompt.get("multi_modal_data"))
        self._check_image_count(len(images))
        text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if token_ids is None and isinstance(text, str):
            token_ids = self._tokenizer.encode(text, add_start=True) if text else []
        token_ids = getattr(token_ids, "tolist", lambda: token_ids)()  # an array or a tensor
        if not isinstance(token_ids, list | tuple) or not all(map(is_integer, token_ids)):
            raise RequestError('a prompt needs a string under "prompt", or integers under "prompt_token_ids"')
        return self._build(text, list(map(int, token_ids)), images, params, prompt.get("mm_processor_kwargs"))

    def _build(
        self, text: str | None, token_ids: list[int], images: list[Any], params: SamplingParams, settings: Any
    ) -> Request:
        if not token_ids:
            raise RequestError("the prompt is empty; give it some text")
        _check_ids("the prompt", token_ids, self._family.spec.embedded_tokens)
        self._check_length(token_ids)
        stop_ids = self._stop_ids(params)
        token_ids, spans = self._place(token_ids, self._load(images, settings))
        self._check_length(token_ids, sum(len(span.positions) for span in spans))
        return Request(tuple(token_ids), params, tuple(spans), stop_ids, text)

    def _check_image_count(self, count: int) -> None:
        if count and not self._media:
            raise RequestError("this model takes no images; send text alone")
        if count > self._limits.max_images:
            raise RequestError(
                f"it has {count} images, and the limit is {self._limits.max_images}; "
                "send fewer, or raise limit_mm_per_prompt"
            )

    def _check_length(self, token_ids: list[int], image_tokens: int = 0) -> None:
        if len(token_ids) >= self._limits.max_model_len:
            share = f" ({image_tokens} of them for images)" if image_tokens else ""
            raise RequestError(
                f"the prompt has {len(token_ids)} tokens{share}, and max_model_len is "
                f"{self._limits.max_model_len} with the answer; shorten it, or raise max_model_len"
            )

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        vocab_size, own, biased = (
            self._family.spec.vocab_size,
            params.stop_token_ids or (),
            params.logit_bias or {},
        )
        _check_ids("stop_token_ids", own, vocab_size)
        _check_ids("logit_bias", list(biased), vocab_size)
        stop_ids = frozenset(own) | (frozenset() if params.ignore_eos else self._end_ids)
        edited = {*biased, *(stop_ids if params.min_tokens else ())}
        if len(edited) > MAX_LISTED_TOKENS:
            raise RequestError(
                f"logit_bias and the stop ids under min_tokens name {len(edited)} tokens, "
                f"and the limit is {MAX_LISTED_TOKENS}; name fewer"
            )
        return stop_ids

    def _load(self, images: list[Any], settings: Any) -> list[Media]:
        if not isinstance(settings, Mapping | None):
            raise RequestError(f"mm_processor_kwargs must be a dict, not {brief(settings)}")
        items = []
        for index, source in enumerate(images):
            assert self._media is not None
            try:
                items.append(self._media.load(source, settings or {}))
            except RequestError as error:
                raise RequestError(f"image {index}: {error}") from error.__cause__
        return items

    def _place(self, token_ids: list[int], items: list[Media]) -> tuple[list[int], list[MediaSpan]]:
        if (images := self._family.images) is None:
            return token_ids, []
        bare = token_ids
        if token_ids.count(images.token_id) > len(items):  # perhaps the `prompt_token_ids` of a result
            for item in items:
                bare = _fold(bare, self._tokenizer.encode(item.placeholder), images.token_id)
        if bare.count(images.token_id) != len(items):
            token = self._tokenizer.decode([images.token_id])
            raise RequestError(
                f"the prompt has {token_ids.count(images.token_id)} image placeholders ({token}) "
                f"for {len(items)} images; it needs exactly one for each"
            )
        return images.place(bare, items, self._tokenizer.encode)


def _listed_images(media: Any) -> list[Any]:
    if media is None:
        return []
    if not isinstance(media, Mapping) or any(kind != "image" for kind in media):
        raise RequestError('multi_modal_data must be {"image": one image or a list of them}')
    images = media.get("image")
    if images is None:
        return []
    return list(images) if isinstance(images, list | tuple) else [images]


def _check_ids(owner: str, token_ids: Sequence[int], end: int) -> None:
    if wrong := [token for token in token_ids if not 0 <= token < end]:
        raise RequestError(f"{owner} has the token id {wrong[0]}; this model's go from 0 to {end - 1}")


def _fold(token_ids: list[int], block: list[int], token: int) -> list[int]:
    """With the first `block` replaced by `token`."""
    for start in range(len(token_ids) if block else 0):
        if token_ids[start] == block[0] and token_ids[start : start + len(block)] == block:
            return [*token_ids[:start], token, *token_ids[start + len(block) :]]
    return token_ids
