"""These types describe the dicts that `generate` takes, under vLLM's names."""

from typing import Any, TypedDict


class _Options(TypedDict, total=False):
    multi_modal_data: dict[str, Any] | None
    mm_processor_kwargs: dict[str, Any] | None
    multi_modal_uuids: dict[str, Any] | None  # We ignore these, and identify media by a hash of its content.
    cache_salt: str


class TextPrompt(_Options):
    """A text prompt is a dict that holds a string for the engine to tokenize, and optional media."""

    prompt: str


class TokensPrompt(_Options):
    """A tokens prompt is a dict that holds a list of token ids, and optional media."""

    prompt_token_ids: list[int]


PromptType = str | TextPrompt | TokensPrompt
