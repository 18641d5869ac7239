"""This module implements Mistral: Llama with an optional sliding window and another tool-call format."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from hpu_mm.chat.conversation import Turn
from hpu_mm.chat.tool_formats import ToolFormat
from hpu_mm.config import Limits
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.models.llama import Llama
from hpu_mm.models.prompts import Prompter
from hpu_mm.models.text_config import TextConfig

_ID_LENGTH = 9  # Mistral's chat templates require a tool-call id of exactly this many characters.


class MistralPrompter(Prompter):
    """The Mistral prompter uses the `[TOOL_CALLS]` format, and fits tool-call ids to Mistral's templates."""

    tool_format = ToolFormat("arguments", "[TOOL_CALLS] [", "]", id_length=_ID_LENGTH, has_bare_names=True)

    def render(
        self, turns: Sequence[Turn], options: Mapping[str, Any], templates: Sequence[str] = ()
    ) -> tuple[str, list[Turn]]:
        return super().render(list(map(_with_short_ids, turns)), options, templates)


def _with_short_ids(turn: Turn) -> Turn:
    """Returns the turn with each tool-call id hashed to nine characters, unless it has that length already.

    Mistral's templates refuse an id of any other length, and other servers make such ids.
    """

    def short(given: Any) -> str:
        if isinstance(given, str) and len(given) == _ID_LENGTH:
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:_ID_LENGTH]

    if turn.is_result:
        return turn._replace(extras={**turn.extras, "tool_call_id": short(turn.extras.get("tool_call_id"))})
    return turn._replace(calls=[{**call, "id": short(call.get("id"))} for call in turn.calls])


class Mistral(Llama):
    """This family loads Mistral text checkpoints that are in Hugging Face's format."""

    def text_config(self, config: Any) -> TextConfig:
        text = super().text_config(config)
        text.enable_sliding_windows()
        return text

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return MistralPrompter(tokenizer, {})
