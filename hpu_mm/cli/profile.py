"""Run the largest steps that the limits allow, and show how the device's memory is divided."""

import argparse

from hpu_mm.cli.options import engine_config
from hpu_mm.cli.tables import print_json, print_table
from hpu_mm.engine.llm import prepare
from hpu_mm.units import format_bytes


def run(arguments: argparse.Namespace) -> None:
    startup = prepare(engine_config(arguments))
    memory = startup.plan_memory(startup.load(startup.pads), profile=True)
    profile, pages, sizes = memory.profile, memory.pages, memory.page_bytes
    kv_bytes, media_bytes = pages.kv * sizes.kv, pages.media * sizes.media
    if arguments.json:
        print_json(
            {
                "device": startup.backend.name,
                "budget_bytes": memory.budget,
                "peak_bytes": memory.peak,
                "weights_bytes": startup.weights_bytes,
                "step_bytes": {phase.value: size for phase, size in profile.step_peaks.items()},
                "graph_bytes": memory.graph_bytes,
                "kv_blocks": pages.kv,
                "kv_bytes": kv_bytes,
                "media_blocks": pages.media,
                "media_bytes": media_bytes,
                "prefill_seqs": profile.prefill_seqs,
            }
        )
        return
    limits = startup.limits
    tokens = pages.kv * limits.block_size
    rows = [
        ("Weights", startup.weights_bytes, ""),
        ("Buffers", profile.resident - startup.weights_bytes, "rotary table, hand-off, spare pages"),
        ("Largest step", profile.activations, f"with up to {profile.prefill_seqs} prompts"),
        *((f"  {phase.value}", size, "") for phase, size in profile.step_peaks.items()),
        ("Graphs", memory.graph_bytes, ""),
        ("Image cache", media_bytes, f"{pages.media:,} tiles"),
        ("KV cache", kv_bytes, f"{pages.kv:,} pages, {tokens / limits.max_model_len:,.1f} longest requests"),
        ("Peak", memory.peak, f"of a budget of {format_bytes(memory.budget)}"),
    ]
    print_table(
        (startup.backend.name, "Memory", ""), ((a, format_bytes(b), c) for a, b, c in rows), figures=[1]
    )
