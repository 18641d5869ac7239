"""Whisper is an encoder-decoder speech model. It uses the same cross-attention cache as Llama 3.2 Vision."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import transformers

from hpu_mm.config import Limits
from hpu_mm.errors import ConfigError
from hpu_mm.layers.weights import Weights
from hpu_mm.loading.checkpoint import Checkpoint
from hpu_mm.loading.configs import ProcessorSettings, read_config, read_preprocessor
from hpu_mm.loading.tokenizer import Tokenizer
from hpu_mm.media import INDEPENDENT_TILES, SAMPLE_RATE, Audio, Extent, Media, MediaPiece, blank_tiles
from hpu_mm.models.prompts import Prompter
from hpu_mm.models.protocol import Decoder, Encoder, Family, MediaInput
from hpu_mm.models.whisper.alignment import Alignment
from hpu_mm.models.whisper.network import WhisperDecoder, WhisperEncoder
from hpu_mm.models.whisper.speech import WhisperPrompter
from hpu_mm.models.whisper.tokens import LogitsArguments, SpecialTokens
from hpu_mm.spec import AttentionSpec, MediaSpec, ModelSpec, cross_kv_features

_SILENCE = 2**-13  # Audio that peaks below this, four steps of 16-bit audio, is only dither.


class Spectrograms(MediaInput):
    """This preprocessor turns one window of audio into a log-mel spectrogram, which is one tile.

    Short audio is padded to the whole window, so the encoder always fills all its positions. The media's
    `grid` holds one flag, which tells whether the window is silent.
    """

    def __init__(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        self._settings = ProcessorSettings({}, settings, {})
        names = ("feature_size", "chunk_length", "hop_length", "n_fft")
        stored = read_preprocessor(checkpoint)
        self._extractor = transformers.WhisperFeatureExtractor(**{n: stored[n] for n in names if n in stored})
        self.window: int = self._extractor.n_samples

    def largest(self) -> Media:
        """Returns a full window of silence as the largest possible item."""
        return self.prepare(Audio(np.zeros(self.window, np.float32)), {}, 0)

    def layout(self, extent: Extent, settings: Mapping[str, Any], max_tokens: int) -> Media:
        self._settings.merged(settings)
        mel = blank_tiles(1, self._extractor.feature_size, self._extractor.nb_max_frames, dtype=np.float32)
        return Media((MediaPiece(mel),), "audio", grid=(False,))

    def prepare(self, content: Audio, settings: Mapping[str, Any], max_tokens: int) -> Media:
        mel = self._extractor(content.samples, sampling_rate=SAMPLE_RATE, return_tensors="np").input_features
        media = self.layout(Extent(), settings, max_tokens).with_tiles([np.asarray(mel, np.float32)])
        is_silent = bool(np.abs(content.samples).max() < _SILENCE)
        return replace(media, grid=(is_silent,))


class Whisper(Family):
    """This family runs Whisper checkpoints, with each decoder layer split into self- and cross-attention."""

    head_tensor = "proj_out.weight"
    tower_tensors = r"^model\.encoder\."
    encoder_spec = INDEPENDENT_TILES
    needs_media = True
    context_is_fixed = True
    default_sampling = {"temperature": 0.0, "max_tokens": None}

    def __init__(self, checkpoint: Checkpoint, processor_settings: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._config = config = read_config(checkpoint)
        self._alignment = Alignment.read(checkpoint, config)
        self._audio = Spectrograms(checkpoint, processor_settings)
        self.inputs = {"audio": self._audio}
        self.max_positions = config.max_target_positions
        self.kv_heads = config.decoder_attention_heads
        self.head_counts = (config.decoder_attention_heads, config.encoder_attention_heads)

    def describe(self, limits: Limits) -> ModelSpec:
        if not limits.allows_media:
            raise ConfigError("Whisper needs audio; leave audio=0 out of limit_mm_per_prompt")
        config = self._config
        heads = (config.decoder_attention_heads, config.d_model // config.decoder_attention_heads)
        layers = (AttentionSpec("self", *heads), AttentionSpec("media", *heads)) * config.decoder_layers
        return ModelSpec(
            vocab_size=config.vocab_size,
            embedded_tokens=config.vocab_size,
            hidden_size=config.d_model,
            attention=layers,
            media=MediaSpec(
                block_size=config.max_source_positions,
                largest=self._audio.largest(),
                request_blocks=1,
                features=cross_kv_features(layers),
                seen_by_every_token=True,
            ),
            layers_per_region=2,  # A self-attention layer and a cross-attention layer alternate.
            num_logits_processor_args=len(LogitsArguments._fields),
            alignment_heads=tuple((2 * layer + 1, head) for layer, head in self._alignment.heads),
        )

    def prompter(self, tokenizer: Tokenizer, limits: Limits) -> Prompter:
        tokens = SpecialTokens.read(self._checkpoint, tokenizer, self._config.vocab_size)
        return WhisperPrompter(tokenizer, tokens, self._alignment, self._audio.window, limits.max_model_len)

    def load(self, weights: Weights, spec: ModelSpec, limits: Limits) -> tuple[Decoder, Encoder]:
        decoder = weights.at("model.decoder")
        encoder = WhisperEncoder(
            self.encoder_weights(weights, limits).at("model.encoder"), decoder, self._config
        )
        return WhisperDecoder(decoder, weights.at("proj_out"), self._config, spec), encoder
