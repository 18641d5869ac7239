"""This module implements Qwen2 and Qwen2.5, which are Llama with biases on the q, k and v projections."""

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
    """The Qwen prompter uses `<tool_call>` tags, and reasoning tags if the tokenizer has `<think>`."""

    tool_format = TAGGED_JSON

    def __init__(self, tokenizer: Tokenizer, placeholders: Mapping[str, int]) -> None:
        super().__init__(tokenizer, placeholders)
        self.thinking = Thinking.of(tokenizer)


class Qwen2(Llama):
    """This family loads Qwen2 and Qwen2.5 text checkpoints."""

    def text_config(self, config: Any) -> TextConfig:
        text = super().text_config(config)
        text.qkv_bias = True
        # The key biases push attention scores to several hundred, where bfloat16 is too coarse.
        text.float32_scores = True
        text.enable_sliding_windows()
        return text

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        return QwenPrompter(tokenizer, {})
