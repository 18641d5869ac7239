"""This module defines the interface through which the engine transcribes audio with a speech model."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from hpu_mm.media import Audio
from hpu_mm.models.prompts import Prompter
from hpu_mm.outputs import CompletionOutput, Segment
from hpu_mm.request import Request

Answer = Callable[[Request], Awaitable[CompletionOutput]]  # Such a function runs one request on the engine.
WindowTranscriber = Callable[[Answer, Audio, Request], Coroutine[Any, Any, list[Segment]]]


class SpeechPrompter(Prompter, ABC):
    """A speech prompter adds language detection and transcription prompts to a family's `Prompter`."""

    window: int  # One request holds at most this many audio samples.
    # The token after this prompt names the language. A model with one language has None.
    detection: list[int] | None

    @abstractmethod
    def language_code(self, name: str) -> str:
        """Returns the model's code for a language's name or code, or raises for an unknown language."""

    @abstractmethod
    def detected(self, token_ids: Sequence[int]) -> str:
        """Returns the code of the language that `token_ids`, the answer to the `detection` prompt, names.

        An empty answer gives the model's default language.
        """

    @abstractmethod
    def header(self, language: str, task: str, timestamps: bool, context: str) -> list[int]:
        """Returns the token ids of the prompt that asks to transcribe or translate audio in `language`.

        `timestamps` asks for timestamp tokens, and `context` is text that is taken to precede the audio. A
        task that the model lacks raises `RequestError`.
        """

    @abstractmethod
    def window_transcriber(self, times_words: bool, **options: Any) -> WindowTranscriber:
        """Returns an async function that transcribes one window of audio into timed segments of text.

        The function gets a callback that runs a request on the engine, then the window and its request. It
        may run that request, or variants of it, as often as it needs. `times_words` asks for word timestamps,
        and `options` are the family's own decoding settings.
        """
