"""These functions present a measured or estimated memory plan as JSON fields and as table rows."""

from typing import Any, NamedTuple

from hpu_mm.utils.numbers import format_bytes
from hpu_mm.worker.memory import DrafterMemory, MemoryPlan


class Share(NamedTuple):
    """A share is one line of the memory table: a use of memory, its size in bytes, and a remark."""

    name: str
    size: int
    note: str = ""


def memory_fields(memory: MemoryPlan, weights_bytes: int) -> dict[str, Any]:
    """Returns the plan's sizes and block counts as the fields of a JSON report."""
    fields: dict[str, Any] = {
        "budget_bytes": memory.budget,
        "peak_bytes": memory.peak,
        "weights_bytes": weights_bytes,
        "lora_bytes": memory.lora_bytes,
        "step_bytes": {phase.value: size for phase, size in memory.profile.step_peaks.items()},
        "graph_bytes": memory.graph_bytes,
        "recipe_bytes": memory.recipe_bytes,
        "buckets_without_graph": len(memory.without_graph),
        "kv_blocks": memory.blocks.kv,
        "kv_bytes": memory.cache_bytes.kv,
        "window_blocks": memory.blocks.window,
        "window_bytes": memory.cache_bytes.window,
        "media_blocks": memory.blocks.media,
        "media_bytes": memory.cache_bytes.media,
        "state_blocks": memory.blocks.state,
        "state_bytes": memory.cache_bytes.state,
        "snapshot_blocks": memory.snapshots,
        "prefill_seqs": memory.profile.prefill_seqs,
    }
    if drafter := memory.drafter:
        own = memory_fields(drafter.plan, drafter.weights_bytes)
        of_the_pair = ("budget_bytes", "peak_bytes", "lora_bytes")
        fields["drafter"] = {name: value for name, value in own.items() if name not in of_the_pair}
    return fields


def memory_shares(memory: MemoryPlan, weights_bytes: int) -> list[Share]:
    """Returns the uses of device memory, whose sizes add up to the plan's peak."""
    profile = memory.profile
    drafter_weights = memory.drafter.weights_bytes if memory.drafter else 0
    left_out = len(memory.without_graph)
    window = Share(
        "Window cache", memory.cache_bytes.window, f"{memory.blocks.window:,} blocks of sliding windows"
    )
    running = memory.blocks.state - memory.snapshots
    state = memory.block_bytes.state
    states = [
        Share("States", running * state, f"{running:,} running sequences of {format_bytes(state)} each"),
        Share("Snapshots", memory.snapshots * state, f"{memory.snapshots:,} states for prefix hits"),
    ]
    return [
        Share("Weights", weights_bytes),
        *([Share("Adapter slots", memory.lora_bytes)] if memory.lora_bytes else []),
        Share(
            "Buffers",
            profile.resident - weights_bytes - memory.lora_bytes - drafter_weights,
            "rotary table, hidden states, null blocks",
        ),
        Share("Recipes", memory.recipe_bytes, "set aside"),
        Share("Graphs", memory.graph_bytes, f"{left_out} buckets have none" if left_out else ""),
        Share(
            "Encoder cache",
            memory.cache_bytes.media,
            f"{memory.blocks.media:,} blocks of embeddings or cross-attention",
        ),
        Share("KV cache", memory.cache_bytes.kv, f"{memory.blocks.kv:,} blocks of self-attention"),
        *(share for share in (window, *states) if share.size),
        *(_drafter_shares(memory.drafter) if memory.drafter else ()),
        Share("Largest step", memory.activations, f"prompts in a step: {profile.prefill_seqs}"),
    ]


def _drafter_shares(drafter: DrafterMemory) -> list[Share]:
    caches = sum(drafter.plan.cache_bytes)
    blocks = zip(drafter.plan.blocks, ("KV", "media", "window", "state"), strict=True)
    return [
        Share("Drafter weights", drafter.weights_bytes),
        Share("Drafter buffers", drafter.held_bytes - caches, "with its recipes and graphs"),
        Share("Drafter caches", caches, ", ".join(f"{n:,} {kind} blocks" for n, kind in blocks if n)),
    ]


def memory_rows(memory: MemoryPlan, weights_bytes: int) -> list[tuple[str, str, str]]:
    """Returns the memory table as (name, size, remark) rows: the shares, each phase's peak and the total."""
    shares = [
        *memory_shares(memory, weights_bytes),
        *(Share(f"  {phase.value}", size) for phase, size in memory.profile.step_peaks.items()),
        *([Share("  drafter", memory.drafter.plan.activations)] if memory.drafter else []),
        Share("Peak", memory.peak, f"of a budget of {format_bytes(memory.budget)}"),
    ]
    return [(name, format_bytes(size), note) for name, size, note in shares]
