"""Images are numbered tags in the text, such as <|image_1|>."""

import itertools
import re
from collections.abc import Sequence

from hpu_mm.errors import RequestError
from hpu_mm.models.prompts import Items, Part, Prompter

_TAG = re.compile(r"<\|image_(\d{1,9})\|>")


class PhiPrompter(Prompter):
    def contents(self, turns: Sequence[list[Part]]) -> list[str]:
        tags = (f"<|image_{number}|>\n" for number in itertools.count(1))
        return ["".join(part["text"] if "text" in part else next(tags) for part in parts) for parts in turns]

    def encode(self, text: str, add_start: bool) -> list[int]:
        """The model was trained with a start token before each stretch of text."""
        first, *rest = (self.tokenizer.encode(stretch, add_start=True) for stretch in _TAG.split(text)[::2])
        return (
            [*first, *(token for ids in rest for token in (self.placeholders["image"], *ids))] if text else []
        )

    def in_order(self, text: str, items: Items) -> Items:
        images, numbers = items.get("image", ()), [int(number) for number in _TAG.findall(text)]
        if text and sorted(numbers) != list(range(1, len(images) + 1)):
            raise RequestError(
                f"the prompt has {len(numbers)} image placeholders for {len(images)} images; "
                "it needs <|image_1|>, <|image_2|> and so on, exactly one for each"
            )
        return {"image": [images[number - 1] for number in numbers]} if text else items
