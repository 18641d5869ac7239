"""This module builds Phi-3-Vision's prompts, with image tags such as <|image_1|> and LongRoPE positions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.models.prompts import QUOTE, Items, Prompter
from hpu_mm.request import Request

_TAG = re.compile(rf"(?<!{QUOTE})<\|image_(\d{{1,9}})\|>")


class LongRopePositions(NamedTuple):
    """LongRoPE positions move a whole sequence to the long factors once it is longer than `short_context`.

    In the RoPE table, the rows with the long factors follow those with the short factors, so the switch is an
    offset of `short_context`. It changes `version`, which makes the scheduler recompute the sequence.
    """

    short_context: int

    def get(self, start: int, end: int, length: int) -> Sequence[Sequence[int]]:
        return [range(self.short_context + start, self.short_context + end)] if self.version(length) else []

    def version(self, length: int) -> int:
        return int(length > self.short_context)


class PhiPrompter(Prompter):
    """The Phi prompter matches numbered image tags to a request's images, and gives it LongRoPE positions."""

    def __init__(self, tokenizer: Tokenizer, positions: LongRopePositions) -> None:
        super().__init__(tokenizer, {"image": tokenizer.token_id("<|image|>")})
        self.media_pattern += f"|{_TAG.pattern}"
        self._positions = positions

    def place(self, bare: Request, items: Items) -> Request:
        return replace(super().place(bare, items), positions=self._positions)

    def media_text(self, kind: str, number: int, options: Mapping[str, Any]) -> str:
        return f"<|image_{number}|>\n"

    def encode(self, text: str, add_start: bool) -> list[int]:
        """Tokenizes a prompt, with one placeholder token for each tag such as <|image_1|>.

        Each fragment of text around the tags starts with a BOS token, as in Phi's training, whatever
        `add_start` says.
        """
        first, *rest = _TAG.split(text)[::2]
        token_ids = super().encode(first, add_start=bool(text))
        for fragment in rest:
            token_ids += [self.placeholders["image"], *super().encode(fragment, add_start=True)]
        return token_ids

    def in_order(self, text: str, sources: dict[str, list[Any]]) -> dict[str, list[Any]]:
        images = sources.get("image", ())
        numbers = [int(number) for number in _TAG.findall(text)]
        if text and sorted(numbers) != list(range(1, len(images) + 1)):
            raise RequestError(
                f"the prompt has {len(numbers)} image placeholders for {len(images)} images; "
                "the prompt needs <|image_1|>, <|image_2|> and so on, exactly one for each"
            )
        return {"image": [images[number - 1] for number in numbers]} if text else sources
