"""Finds the smallest change of a single setting that makes a model fit in a card's memory."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from hpu_mm.planning.memory.estimate import MemoryEstimate, fits, parallel_sizes

_MIN_TOKENS = 128  # The advice never lowers a token limit below this.


def smallest_changes(failed: MemoryEstimate) -> dict[str, Any]:
    """Returns the smallest changes that make the model fit, as a new value for each setting's name.

    The entries are alternatives: any one is enough by itself. The dict is empty if no single change helps.
    """
    changes = {}
    for name, values in _candidates(failed):

        def works(value: Any, name: str = name) -> bool:
            return fits(failed.resolved.with_settings(**{name: value}), failed.device)

        # Sizes are tried in order: too few ranks fail on the weights alone, which is quick to check.
        if name == "tensor_parallel_size":
            index = next((index for index, value in enumerate(values) if works(value)), len(values))
        else:
            index = bisect_left(values[:-1], True, key=works) if values and works(values[-1]) else len(values)
        if index < len(values):
            changes[name] = values[index]
    return changes


def _candidates(failed: MemoryEstimate) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yields each setting's name with its candidate values, from the smallest change to the largest."""
    resolved = failed.resolved
    limits = failed.resolved.limits
    ranks = resolved.config.tensor_parallel_size
    yield "tensor_parallel_size", [size for size in parallel_sizes(resolved) if size > ranks]
    yield "quantization", [] if resolved.has_fp8_weights else ["fp8"]
    yield "max_loras", range(limits.max_loras - 1, 0, -1)
    yield "speculative_config", [None] if resolved.config.speculation else []
    items = limits.max_items
    if limits.allows_media:
        fewer = range(max(items.values()) - 1, -1, -1)
        yield (
            "limit_mm_per_prompt",
            [{kind: min(n, max_count) for kind, n in items.items()} for max_count in fewer],
        )
    if failed.weights_bytes >= failed.memory.budget:
        return  # The remaining settings do not shrink the weights.
    yield "max_num_prefill_seqs", range(limits.max_num_prefill_seqs - 1, 0, -1)
    yield "max_model_len", _halvings(limits.max_model_len, _MIN_TOKENS)
    yield "max_num_batched_tokens", _halvings(limits.max_num_batched_tokens, _MIN_TOKENS)
    yield "max_num_seqs", _halvings(limits.max_num_seqs, 1)
    yield "num_state_snapshots", _halvings(resolved.config.num_state_snapshots or 0, 1)
    yield "num_gpu_blocks_override", [None] if resolved.config.num_gpu_blocks_override else []


def _halvings(value: int, lowest: int) -> list[int]:
    return [value >> shift for shift in range(1, value.bit_length()) if value >> shift >= lowest]
