"""This module builds the chats that a QA card's checks run.

The chats vary the number, the size and the position of their media, as far as the engine's limits allow.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from hpu_mm.errors import RequestError
from hpu_mm.inputs.processor import Processor
from hpu_mm.media import SAMPLE_RATE, Extent
from hpu_mm.pooling_params import PoolingParams
from hpu_mm.qa import synthetic
from hpu_mm.qa.card import Workload
from hpu_mm.qa.references.base import TEMPLATE_VARIABLES
from hpu_mm.qa.synthetic import Chat
from hpu_mm.request import UNTIL_THE_END, Adapter, Request, RequestOptions
from hpu_mm.sampling_params import SamplingParams

QUERY = "which picture has two colours"
# These are the images' widths and heights, as multiples of a unit.
_SHAPES = [(1, 1), (2, 1), (1, 3), (2, 2)]
_UNITS = (224, 112, 56, 28)  # These units, in pixels, are tried in turn until a prompt fits in the context.
_LARGE_SIDES = (448, 1120, 3584)  # These sides, in pixels, are tried for the largest images.


class Prompts:
    """This class builds a QA card's seeded chats for one model, and turns them into engine requests."""

    def __init__(self, processor: Processor, workload: Workload, adapter: Adapter | None = None) -> None:
        self.adapter = adapter
        self._request_options = RequestOptions(adapter)
        self._processor = processor
        self._workload = workload
        self._limits = processor.limits
        self._items = self._limits.max_items
        self.is_speech = processor.is_speech_model

    def request(self, chat: Chat, may_think: bool = True, **settings: Any) -> Request:
        """Returns a greedy request of fixed length with logprobs.

        `settings` override its sampling parameters. If `may_think` is false, the chat template is asked to
        turn the model's thinking off. A pooling model embeds the chat, or scores it for `QUERY`.
        """
        if self._processor.resolved.pooling:
            return self._pooling_request(chat)
        defaults: dict[str, Any] = {
            "temperature": 0,
            "max_tokens": self._workload.max_tokens,
            "ignore_eos": True,
            "logprobs": 1,
        }
        options = {"add_generation_prompt": True, **TEMPLATE_VARIABLES}
        if not may_think:
            options["enable_thinking"] = False
        return self._processor.from_chat(
            chat, SamplingParams(**defaults | settings), options, self._request_options
        )

    def scored_positions(self, request: Request) -> list[int]:
        """Returns the positions of the prompt tokens whose logprobs can be compared with the reference's.

        That leaves out the first token, tokens without a logit, and the placeholders that media embeddings
        replace, with the token after them. Prompts are scored because a fault near an image shows there
        before it shows in the answer.
        """
        spliced = {index for s in request.spans if s.positions for index in range(s.start, s.end + 1)}
        has_logit = range(self._processor.spec.vocab_size)
        return [
            i for i, token in enumerate(request.token_ids) if i and i not in spliced and token in has_logit
        ]

    @cached_property
    def mixed(self) -> list[Chat]:
        """Returns the QA card's main chats, which vary in the number, size and position of their media."""
        return [self._first_that_fits(self._mixed(index)) for index in range(self._workload.prompts)]

    def with_most_media(self, variant: int = 0) -> Chat:
        """Returns a chat with as many small images as fit, or with one recording for a speech model.

        The images are adjacent, because a cross-attention model's later tokens see only the last run of
        images. Different values of `variant` give the same text with different media.
        """
        return self._first_that_fits(self._side_by_side(variant, _UNITS[1:]))

    def largest(self, variant: int) -> Chat:
        """Returns a chat with the most and the largest media that fit in the context."""
        return self._first_that_fits(self._side_by_side(variant, (*self._filling_sides, *_UNITS)))

    @cached_property
    def _filling_sides(self) -> tuple[int, ...]:
        """Returns the large image sides to try, in descending order.

        Large images are slow to prepare, so the list starts at the smallest side that already gives the most
        tiles.
        """
        if not (self._items.get("image") and (media := self._processor.spec.media)):
            return ()
        for index, side in enumerate(_LARGE_SIDES):
            with suppress(RequestError):
                item = self._processor.family.inputs["image"].layout(Extent(side, side), {}, UNTIL_THE_END)
                if item.num_blocks >= media.largest.num_blocks:
                    return _LARGE_SIDES[index::-1]
        return _LARGE_SIDES[::-1]

    def _pooling_request(self, chat: Chat) -> Request:
        inputs, options = self._processor.pooling, self._request_options
        if inputs.task == "embed":
            draft = inputs.draft_embedding(chat, PoolingParams(), options=options)
        else:
            draft = inputs.draft_pair(QUERY, chat[0], PoolingParams(), options=options)
        return self._processor.finish_local(draft)

    def _rng(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self._workload.seed, *keys])

    def _speech(self, rng: np.random.Generator, share: float) -> Chat:
        """Returns a transcription prompt whose audio and preceding text grow with `share`, from 0 to 1."""
        speech = self._processor.speech
        header = speech.header(speech.detected([]), "transcribe", False, synthetic.words(rng, int(8 * share)))
        seconds = max(0.1, 0.9 * share * speech.window / SAMPLE_RATE)
        return synthetic.user(synthetic.audio_part(rng, seconds), self._processor.tokenizer.decode(header))

    def _mixed(self, index: int) -> Iterator[Chat]:
        """Yields ever smaller versions of QA chat number `index`, so the caller can take the first that fits.

        `index` sets the number of images to start from, their shapes, where text lies between them, and
        whether there is a video or a recording. A speech model gets one version, a transcription prompt.
        """
        max_images = self._items.get("image", 0)
        if self.is_speech:
            yield self._speech(self._rng(index), 1 / (1 + index % 4))
            return
        for count in range((max_images - index) % (max_images + 1), -1, -1):
            for unit in _UNITS:
                rng = self._rng(index)
                parts = list[Any]()
                for number in range(count):
                    # Some images follow text, and some follow another image directly.
                    if (index + number) % 3 != 1:
                        parts.append(synthetic.words(rng, 1 + int(rng.integers(unit // 16))))
                    parts.append(synthetic.image_part(rng, [unit * n for n in _SHAPES[(index + number) % 4]]))
                if self._items.get("video") and index % 3 == 1:
                    parts.append(synthetic.video_part(rng, (unit, unit), 3))
                if self._items.get("audio") and index % 3 != 1:
                    parts.append(synthetic.audio_part(rng, (1 + index % 4) * unit / 112))
                yield synthetic.user(*parts, synthetic.words(rng, 2 + int(rng.integers(unit // 8))))

    def _side_by_side(self, variant: int, units: tuple[int, ...]) -> Iterator[Chat]:
        """Yields chats of adjacent square images and a short text, from the most and largest images down.

        `variant` seeds the images, and `units` lists their sides in pixels. A recording follows them if the
        model takes one. A speech model gets one chat, a transcription prompt.
        """
        text = synthetic.words(self._rng(), 3)
        if self.is_speech:
            (message,), (other,) = (self._speech(self._rng(v, 1), 1) for v in (0, variant))
            yield synthetic.user(other["content"][0], message["content"][1])
            return
        for count in range(self._items.get("image", 0), -1, -1):
            for unit in units:
                rng = self._rng(variant, 1)
                images = [synthetic.image_part(rng, (unit, unit)) for _ in range(count)]
                clips = [synthetic.audio_part(rng, unit / 112)] if self._items.get("audio") else []
                yield synthetic.user(*images, *clips, text)

    def _first_that_fits(self, chats: Iterator[Chat]) -> Chat:
        """Returns the first chat that fits in the context with its answer, without its media being shrunk."""
        max_tokens = self._limits.max_model_len - self._workload.max_tokens
        for chat in chats:
            with suppress(RequestError):
                request = self.request(chat)
                if len(request.token_ids) <= max_tokens and not self._was_shrunk(chat, request):
                    return chat
        self.request(chat)  # If the last chat fails for another reason than length, this raises that error.
        raise RequestError(
            "no prompt and answer fit in max_model_len; "
            "raise max_model_len, or lower the QA card's max_tokens"
        )

    def _was_shrunk(self, chat: Chat, request: Request) -> bool:
        """Returns whether the engine shrank the chat's media to fit, which the reference would not do."""
        inputs = self._processor.family.inputs
        tokens = 0
        for part in chat[0]["content"]:
            if image := part.get("image_pil"):
                tokens += len(inputs["image"].layout(Extent(*image.size), {}, UNTIL_THE_END).slots)
            elif frames := part.get("video"):
                extent = Extent(frames[0].width, frames[0].height, len(frames), fps=1.0)
                tokens += len(inputs["video"].layout(extent, {}, UNTIL_THE_END).slots)
        return sum(len(span.positions) for span in request.spans if span.media.kind != "audio") < tokens
