"""This module defines the counters that the scheduler keeps."""

from dataclasses import dataclass


@dataclass
class SchedulerStats:
    """`SchedulerStats` totals the scheduler's work since the engine started, for the metrics."""

    steps: int = 0
    preemptions: int = 0
    encoded_items: int = 0  # This counts the media items that the encoder has finished.
    peak_prefill_seqs: int = 0  # This is the most prompts that one prefill step has held.
    prefill_tokens: int = 0  # This counts prefilled tokens, including those recomputed after preemption.
    cached_tokens: int = 0  # This counts the prompt tokens that were found in the prefix cache.
    generated_tokens: int = 0
    prompt_tokens: int = 0  # This counts the prompt tokens of admitted sequences, whether cached or computed.
    media_items: int = 0  # This counts the media items of admitted sequences.
    # This counts the media items that needed no encoding, thanks to the encoder cache or the prefix cache.
    cached_items: int = 0
    snapshots: int = 0  # This counts the snapshots of recurrent states that were written.
    # This counts the prompt tokens whose keys and values were cached, but which no snapshot let a hit skip.
    snapshot_miss_tokens: int = 0
