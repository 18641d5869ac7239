"""Defines `Limits`, which is what most of the engine reads in place of the settings."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """This class holds the limits on one model's requests and steps, with every default resolved."""

    max_model_len: int
    max_num_seqs: int
    max_num_prefill_seqs: int
    max_num_batched_tokens: int
    block_size: int
    max_items: Mapping[str, int]  # A prompt may hold this many items of each modality that the model takes.
    max_video_frames: int
    max_loras: int = 0  # The value is 0 when LoRA is off.
    num_speculative_tokens: int = 0  # A row has at most this many drafts, or 0 when speculation is off.
    is_pooling: bool = False  # Each request ends with its prefill, and gives a vector or a score.

    @property
    def max_prompt_len(self) -> int:
        """Returns the most tokens of a prompt, which must leave room for a token unless it is pooled."""
        return self.max_model_len - (not self.is_pooling)

    @property
    def allows_media(self) -> bool:
        return any(self.max_items.values())

    def __str__(self) -> str:
        names = (
            "max_model_len",
            "max_num_seqs",
            "max_num_prefill_seqs",
            "max_num_batched_tokens",
            "block_size",
        )
        counts = {name: getattr(self, name) for name in names}
        counts |= {f"{kind}s per prompt": count for kind, count in self.max_items.items()}
        return ", ".join(f"{name} {count}" for name, count in counts.items())
