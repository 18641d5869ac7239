"""Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from collections.abc import Mapping
from typing import Any

from hpu_mm.chat.thinking import Thinking
from hpu_mm.chat.tool_formats import TAGGED_JSON
from hpu_mm.config import Limits
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.models.llama import Llama
from hpu_mm.models.prompts import Prompter
from hpu_mm.models.text_config import TextConfig


class QwenPrompter(Prompter):
    tool_format = TAGGED_JSON

    def __init__(self, tokenizer: Tokenizer, placeholders: Mapping[str, int]) -> None:
        super().__init__(tokenizer, placeholders)
        self.thinking = Thinking.of(tokenizer)


class Qwen2(Llama):
    def text_config(self, config: Any) -> TextConfig:
        text = super().text_config(config)
        text.qkv_bias = True
        text.float32_scores = True  # its keys' biases make scores of several hundred
        text.enable_sliding_windows()
        return text

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return QwenPrompter(tokenizer, {})
