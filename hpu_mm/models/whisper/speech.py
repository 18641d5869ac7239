"""This module builds Whisper's prompts, which consist of special tokens for the language and the task."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from hpu_mm.chat.conversation import Turn
from hpu_mm.errors import RequestError
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.models.prompts import Items
from hpu_mm.models.speech import SpeechPrompter, WindowTranscriber
from hpu_mm.models.whisper.alignment import Alignment
from hpu_mm.models.whisper.fallback import FallbackDecoder, Thresholds
from hpu_mm.models.whisper.tokens import SpecialTokens, TranscriptRules
from hpu_mm.request import UNTIL_THE_END, MediaSpan, Request
from hpu_mm.utils.validation import brief

_CONTEXT_CHARS = 4096  # This many characters of context are tokenized, which is more than a prompt can keep.


class WhisperPrompter(SpeechPrompter):
    """This prompter writes Whisper's language and task tokens, and attaches the audio and decoding rules."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        tokens: SpecialTokens,
        alignment: Alignment,
        window: int,
        max_model_len: int,
    ) -> None:
        super().__init__(tokenizer, {})
        self._tokens = tokens
        self._alignment = alignment
        self._max_context = max_model_len // 2 - 1
        self.window = window
        self.detection = [tokens.start] if tokens.languages else None

    def render(
        self, turns: Sequence[Turn], options: Mapping[str, Any], templates: Sequence[str] = ()
    ) -> tuple[str, list[Turn]]:
        """Returns the chat's texts that start with "<|", joined as the prompt, and the turns unchanged.

        All other text is dropped, because Whisper reads special tokens and follows no instructions.
        """
        texts = (part for turn in turns for part in turn.parts if isinstance(part, str))
        return "".join(text for text in texts if text.startswith("<|")), list(turns)

    def encode(self, text: str, add_start: bool) -> list[int]:
        """Tokenizes a prompt without adding tokens, or gives <|startoftranscript|> for an empty one.

        For an English-only model, <|notimestamps|> follows that token.
        """
        tokens = self._tokens
        return self.tokenizer.encode(text) or [
            tokens.start,
            *([] if tokens.languages else [tokens.no_timestamps]),
        ]

    def place(self, bare: Request, items: Items) -> Request:
        if len(clips := items.get("audio", ())) != 1:
            raise RequestError(
                f"the request has {len(clips)} audio clips; Whisper takes exactly one, and only transcribes "
                "it, as in llm.transcribe or /v1/audio/transcriptions"
            )
        if self._tokens.start not in bare.token_ids:
            raise RequestError("a prompt for Whisper must be empty, or contain <|startoftranscript|>")
        if bare.constraint:
            raise RequestError(
                "Whisper constrains its answers with its decoding rules; leave out the structured output"
            )
        rules = TranscriptRules.of(self._tokens, bare.token_ids, *clips[0].grid)
        spans = (MediaSpan(clips[0], 0, UNTIL_THE_END),)
        return replace(bare, spans=spans, constraint=rules, logits_processor_args=rules.logits_arguments)

    def language_code(self, name: str) -> str:
        name = name[:100].strip("<|> ").lower()
        code = TO_LANGUAGE_CODE.get(name, name.partition("-")[0])
        known = self._tokens.languages or ["en"]
        if code not in known:
            raise RequestError(f"this model has no language {brief(name)}; it has {', '.join(known)}")
        return str(code)

    def detected(self, token_ids: Sequence[int]) -> str:
        return next((code for code, token in self._tokens.languages.items() if token in token_ids), "en")

    def header(self, language: str, task: str, timestamps: bool, context: str) -> list[int]:
        tokens = self._tokens
        if task != "transcribe" and not (tokens.languages and task == "translate"):
            tasks = (
                "transcribe or translate"
                if tokens.languages
                else "transcribe, as this model knows only English"
            )
            raise RequestError(f"task must be {tasks}, not {brief(task)}")
        recent = context.strip()[-_CONTEXT_CHARS:]
        words = [token for token in self.tokenizer.encode(f" {recent}") if token < tokens.end]
        return [
            *([tokens.previous_text, *words[-self._max_context :]] if context.strip() else []),
            tokens.start,
            *([tokens.languages[language], tokens.tasks[task]] if tokens.languages else []),
            *([] if timestamps else [tokens.no_timestamps]),
        ]

    def window_transcriber(self, times_words: bool, **thresholds: Any) -> WindowTranscriber:
        alignment = self._alignment if times_words else None
        return FallbackDecoder(self.tokenizer, self._tokens, Thresholds(**thresholds), alignment).transcribe
