"""Counts the FLOPs, bytes and launches of steps at true size, in the default buckets of a Gaudi 2.

    python -m benchmarks.count_steps [case ...] [-v]

The steps run on meta tensors, so the script needs neither a card nor weights. Each has three byte counts:

    needed    the weights and the live cache, once
    streamed  all that the code reads and writes of them, if every temporary stays on the chip
    copied    the same, with temporaries of over 24 MiB passing through memory

The ratio is the copied bytes over the needed ones. The times are the planner's estimates for the streamed and
for the copied bytes, and not measurements.
"""

import argparse
import logging
from pathlib import Path
from typing import Any

from benchmarks.mixed_traffic import mixed_run
from hpu_mm.backends.cost import Cost
from hpu_mm.bucketing.buckets import DECODE_PHASES, Method, Phase
from hpu_mm.config import EngineConfig
from hpu_mm.planning.cost_model.devices import CARDS
from hpu_mm.planning.simulation.step_counter import StepCount, StepCounter
from hpu_mm.utils.numbers import cdiv

CONFIGS = Path(__file__).parents[1] / "tests/support/configs"
MLLAMA = "llama-3.2-11b-vision"
MIXED_STEPS = 9000
ONE_IMAGE = {"max_num_seqs": 128, "max_model_len": 2048, "limit_mm_per_prompt": {"image": 1}}


class Table:
    """A table prints a line for each step of one model that it counts."""

    is_verbose = False

    def __init__(self, name: str, **settings: Any) -> None:
        self.counter = counter = StepCounter(EngineConfig(model=str(CONFIGS / name), **settings))
        print(f"\n{name} {settings or ''}: {counter.blocks}, {len(counter.buckets)} buckets")
        print(f"{'':44}   TFLOP  GB needed  streamed    copied  ratio  launches  ms")

    def decode(self, batch: int, context: int, tiles: int = 0, shared: bool = False) -> None:
        label = f"decode {batch} x {context}" + f", {tiles} tiles" * bool(tiles) + ", shared" * shared
        self.show(label, self.counter.decode(batch, context, tiles, shared))

    def verify(self, plain: "Table", batch: int, context: int, tiles: int = 0) -> None:
        """Prints a verify step, and its copied bytes over those of the same step in the `plain` engine."""
        count = self.counter.verify(batch, context, tiles)
        ratio = count.cost.copied_bytes / plain.counter.decode(batch, context, tiles).cost.copied_bytes
        label = f"verify {batch} x {context}" + f", {tiles} tiles" * bool(tiles)
        self.show(f"{label}: {ratio:.2f}x plain", count)

    def prefill(self, tokens: int, context: int = 0, tiles: int = 0, prompts: int = 1) -> None:
        label = f"prefill {prompts} x {tokens // prompts} after {context}" + f", {tiles} tiles" * bool(tiles)
        self.show(label, self.counter.prefill(tokens, context, tiles, prompts))

    def phase(self, phase: Phase, *shape: int) -> None:
        self.show(f"{phase.value} {shape}", self.counter.phase(phase, *shape))

    def show(self, label: str, count: StepCount) -> None:
        cost = count.cost
        ranks = self.counter.resolved.config.tensor_parallel_size
        fast, slow = (1000 * CARDS["gaudi2"].seconds(cost, ranks, copies) for copies in (False, True))
        print(
            f"{label:44}{cost.flops / 1e12:8.2f}{count.needed_bytes / 1e9:11.1f}{moved(cost)}"
            f"{count.excess:7.2f}{cost.launches:10}  {fast:.1f} to {slow:.1f}"
        )
        if self.is_verbose:
            for name, part in sorted(count.by_function.items(), key=lambda item: -item[1].copied_bytes):
                if part.copied_bytes > cost.copied_bytes / 200 or part.flops > cost.flops / 200:
                    print(f"  {name:42}{part.flops / 1e12:8.2f}{'':11}{moved(part)}")
            print(f"  The largest temporary has {cost.largest_temporary / 2**20:,.0f} MiB.")


def moved(cost: Cost) -> str:
    return f"{cost.streamed_bytes / 1e9:10.1f}{cost.copied_bytes / 1e9:10.1f}"


def mllama() -> None:
    table = Table(MLLAMA, max_num_seqs=128)
    for batch in (1, 32, 128):
        table.decode(batch, 1024, 4)
    for context in (0, 4224, 6016):
        table.prefill(2048, context)
    table.prefill(2048, prompts=4)
    table.prefill(2048, tiles=4)
    table.prefill(2048, tiles=4, prompts=4)
    table.prefill(128, tiles=4)
    for tiles in (1, 4):
        table.phase(Phase.ENCODER, tiles)
    Table(MLLAMA, **ONE_IMAGE).decode(128, 1024, 4)


def shared() -> None:
    table = Table(MLLAMA, max_num_seqs=32)
    table.decode(32, 1024, 4, shared=True)
    table.decode(32, 4096, shared=True)


def drafts() -> None:
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    for settings in ({}, {"max_num_seqs": 128}):
        plain = Table(MLLAMA, **settings)
        plain.decode(8, 1024, 4)
        table = Table(MLLAMA, speculative_config=speculation, **settings)
        for context in (128, 1024, 3000, 8000):
            for tiles in (0, 4):
                table.verify(plain, 8, context, tiles)
        for batch in (1, 32):
            table.verify(plain, batch, 1024, 4)
        for phase in (*DECODE_PHASES, Phase.SAMPLER):
            before, after = (len(x.counter.buckets.shapes[phase]) for x in (plain, table))
            print(f"  The phase {phase.value} has {after} buckets with drafts, and {before} without.")


def sampler() -> None:
    for name in (MLLAMA, "gemma-3-27b"):
        table = Table(name, max_num_seqs=128)
        for batch in (32, 33, 128):
            for method in Method:
                table.phase(Phase.SAMPLER, batch, int(method), 0, 0, 0)
        table.phase(Phase.SAMPLER, 33, int(Method.TOP_P), 0, 1, 0)


def fp8() -> None:
    for cache in ("auto", "fp8"):
        table = Table(MLLAMA, quantization="fp8", kv_cache_dtype=cache, **ONE_IMAGE)
        for batch in (1, 32, 128):
            table.decode(batch, 1024, 4)
        table.prefill(2048)


def long() -> None:
    table = Table("llama-3.1-8b", max_model_len=131072)
    for context in (33000, 131000):
        table.decode(1, context)
    for context in (8192, 10240, 32768, 34816, 126976):
        table.prefill(2048, context)
    # A token needs two FLOPs for each of the 6.98 billion weights of the layers, and four for each of the 32
    # layers' 4,096 channels of each key that it sees.
    for tokens in (16384, 32768, 65536):
        needed = tokens * (2 * 6.98e9 + 4 * 32 * 4096 * tokens / 2)
        flops = sum(table.counter.prefill(2048, start).cost.flops for start in range(0, tokens, 2048))
        print(f"A whole prompt of {tokens} tokens takes {flops / needed:.2f} times the FLOPs that it needs.")


def qwen3vl() -> None:
    table = Table("qwen3-vl-8b", max_model_len=32768)
    media = table.counter.resolved.spec.media
    assert media is not None
    for tokens in (49, 196, 300, 1024, 2040, 4100, 11907, 16384):
        count = table.counter.phase(Phase.ENCODER, cdiv(tokens, media.block_size))
        table.show(f"encoder, an image of {tokens} tokens", count)


def gemma() -> None:
    table = Table("gemma-3-27b", max_model_len=32768)
    for batch, context in ((1, 32000), (2, 32000), (8, 8000), (16, 2000)):
        table.decode(batch, context)
    for context in (0, 28672):
        table.prefill(2048, context)
    table.phase(Phase.ENCODER, 1)


def gemma4() -> None:
    # In bfloat16, one card has no room for 32 full windows of the 31B size.
    table = Table("gemma-4-31b")
    for batch, context in ((32, 257), (32, 512), (16, 4000)):
        table.decode(batch, context)
    Table("gemma-4-31b", kv_cache_dtype="fp8").decode(32, 2000)
    Table("gemma-4-31b", tensor_parallel_size=2).decode(32, 2000)
    Table("gemma-4-26b-a4b").decode(32, 2000)
    table = Table("gemma-4-e2b")
    table.decode(32, 2000)
    table.prefill(2048)


def hybrid() -> None:
    table = Table("qwen3.5-27b")
    for batch, context in ((1, 1024), (32, 128), (32, 1024), (32, 4096)):
        table.decode(batch, context)
    for tokens, prompts in ((128, 1), (512, 8), (2048, 1), (2048, 8)):
        table.prefill(tokens, prompts=prompts)
    Table("qwen3.5-27b", decode_attention="gather").decode(32, 1024)
    drafting = Table("qwen3.5-27b", speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    for batch in (1, 8, 32):
        drafting.verify(table, batch, 1024)


def moe() -> None:
    for quantization in (None, "fp8"):
        table = Table("qwen3-30b-a3b", max_num_seqs=128, quantization=quantization)
        for batch in (1, 2, 5, 32, 128):
            table.decode(batch, 1024)
        table.prefill(2048)


def tp() -> None:
    for name, ranks in ((MLLAMA, 2), ("llama-3.2-90b-vision", 4), ("llama-3.2-90b-vision", 8)):
        table = Table(name, tensor_parallel_size=ranks)
        for batch in (1, 32):
            table.decode(batch, 1024, 4)
        table.prefill(2048, tiles=4)
        table.phase(Phase.ENCODER, 4)


def gather() -> None:
    table = Table(MLLAMA, max_num_seqs=128, decode_attention="gather")
    for batch in (1, 32, 128):
        table.decode(batch, 1024, 4)
    Table(MLLAMA, quantization="fp8", kv_cache_dtype="fp8", decode_attention="gather", **ONE_IMAGE).decode(
        128, 1024, 4
    )
    Table("llama-3.1-8b", max_model_len=131072, decode_attention="gather").decode(1, 33000)
    Table("gemma-3-27b", max_model_len=32768, decode_attention="gather").decode(8, 8000)


def mixed() -> None:
    variants: list[dict[str, Any]] = [
        {},
        {"max_num_seqs": 128},
        {"max_num_seqs": 64, "num_gpu_blocks_override": 400},
    ]
    for settings in (*variants, {"decode_attention": "gather"}):
        run = mixed_run(StepCounter(EngineConfig(model=str(CONFIGS / MLLAMA), **settings)), MIXED_STEPS)
        print(f"\n{MLLAMA} {settings or ''}: {MIXED_STEPS} steps of mixed traffic")
        print(f"  The steps move {run.moved / run.needed:.2f} times the bytes that their rows need.")
        print(f"  If content that rows share counts only once, the ratio is {run.excess:.2f}.")
        print(
            f"  The run had {run.requests} requests, {run.aborts} aborts and {run.preemptions} preemptions."
        )
        print(f"  The prefix cache held {run.cached_share:.0%} of the prompts' tokens.")


CASES = {
    case.__name__: case
    for case in (
        mllama,
        gather,
        mixed,
        shared,
        drafts,
        sampler,
        fp8,
        long,
        qwen3vl,
        gemma,
        gemma4,
        hybrid,
        moe,
        tp,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"{', '.join(CASES)} (default: all)")
    parser.add_argument("-v", action="store_true", help="split each step's cost by function")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    logging.disable(logging.WARNING)
    Table.is_verbose = args.v
    for name in args.cases or CASES:
        CASES[name]()
