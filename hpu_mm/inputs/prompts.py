"""Parses a prompt in vLLM's form: a string, or a dict with text or token ids, and media."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from PIL.Image import Image

from hpu_mm.config.setting_types import DEFAULT_MAX_ITEMS
from hpu_mm.errors import RequestError
from hpu_mm.inputs.prompt_types import TextPrompt, TokensPrompt
from hpu_mm.multimodal.sources import Origin, Sources
from hpu_mm.utils.validation import brief, is_number

_KEYS = list({**TextPrompt.__annotations__, **TokensPrompt.__annotations__})
WRONG_CONTENT = 'a prompt needs a string under "prompt", or integers under "prompt_token_ids"'


class Prompt(NamedTuple):
    """A parsed prompt has either text or token ids, with its unopened media and its options."""

    text: str | None
    token_ids: Sequence[Any] | None  # The caller still has to check that these are integers.
    media: Sources
    settings: Any
    cache_salt: Any


def parse_prompt(prompt: Any) -> Prompt:
    prompt = {"prompt": prompt} if isinstance(prompt, str) else prompt
    if not isinstance(prompt, Mapping):
        raise RequestError(f'a prompt must be a string or a dict with "prompt", not {brief(prompt)}')
    if isinstance(prompt.get("encoder_prompt"), Mapping):  # This is vLLM's encoder-decoder form.
        decoder = prompt.get("decoder_prompt") or ""
        prompt = {
            **prompt["encoder_prompt"],
            **(decoder if isinstance(decoder, Mapping) else {"prompt": decoder}),
        }
    if unknown := [key for key in prompt if key not in _KEYS]:
        raise RequestError(f"a prompt has no key {brief(unknown[0])}; its keys are {', '.join(_KEYS)}")
    media = _listed_media(prompt.get("multi_modal_data"))
    text = prompt.get("prompt")
    token_ids = prompt.get("prompt_token_ids")
    if text is None and token_ids is None and media:
        text = ""
    token_ids = getattr(token_ids, "tolist", lambda: token_ids)()  # The ids may be an array or a tensor.
    if not (isinstance(text, str) if token_ids is None else isinstance(token_ids, list | tuple)):
        raise RequestError(WRONG_CONTENT)
    return Prompt(text, token_ids, media, prompt.get("mm_processor_kwargs"), prompt.get("cache_salt"))


def _listed_media(media: Any) -> Sources:
    if media is None:
        return {}
    if not isinstance(media, Mapping) or any(kind not in DEFAULT_MAX_ITEMS for kind in media):
        raise RequestError(
            "multi_modal_data must be a dict with an item or a list under image, video or audio"
        )
    return {
        kind: list(map(Origin.CALLER.typed, given if _is_several(kind, given) else [given]))
        for kind, given in media.items()
        if given is not None
    }


def _is_several(kind: str, given: Any) -> bool:
    """Tells whether a value lists several items, and is not one list of frames or one (data, rate) pair."""
    if not isinstance(given, list | tuple):
        return False
    if kind == "image" or not given:
        return True
    if len(given) == 2 and (is_number(given[1]) or isinstance(given[1], Mapping)):
        return False
    return not (isinstance(given[0], Image) or getattr(given[0], "ndim", 0) == 3)
