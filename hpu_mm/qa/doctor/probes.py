"""This module lists `hpu-mm doctor`'s probes, each of which tests one assumption about the device.

A probe needs no model, and usually runs on small tensors.
Most probes compare the device's result with the CPU's.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from hpu_mm.backends.base import Backend
from hpu_mm.qa.doctor import attention, layers, runtime, sampling
from hpu_mm.qa.doctor.in_place import in_place_decode


class Probe(NamedTuple):
    """A probe is one test of the device.

    `run` raises if it fails, and `remedy` tells the user what to do then.
    """

    name: str
    run: Callable[[], None]
    remedy: str


def probes(backend: Backend) -> Iterator[Probe]:
    """Yields the probes that apply to this back end."""
    for kernel, cases in attention.KERNEL_CASES.items():
        remedy = f"set disabled_kernels to {kernel}"
        yield Probe(f"fused {kernel}", partial(attention.compare_kernel, backend, kernel, cases), remedy)
    patches = attention.largest_image(backend)
    yield Probe(
        f"attention over {patches:,} patches",
        partial(attention.long_attention, backend, patches),
        "lower max_pixels in mm_processor_kwargs for Qwen2.5-VL and Qwen3-VL",
    )
    report = "report this failure, with the output of `hpu-mm doctor`"
    yield Probe("paged attention", partial(attention.paged_attention, backend), report)
    yield Probe("in-place decode", partial(in_place_decode, backend, False), "set decode_attention to gather")
    yield Probe(
        "float32 scores", partial(attention.float32_scores, backend), "set disabled_kernels to scores"
    )
    yield Probe(
        "FP8 matmul", partial(layers.fp8_matmul, backend), "use a bfloat16 checkpoint, without quantization"
    )
    yield Probe("FP8 cache", partial(layers.fp8_cache, backend), "leave out kv_cache_dtype")
    yield Probe("FP8 attention", partial(in_place_decode, backend, True), "leave out kv_cache_dtype")
    yield Probe(
        "adapter slots", partial(layers.adapter_slots, backend), "use merge_lora in place of enable_lora"
    )
    yield Probe("experts", partial(layers.sharded_experts, backend), "use a model without experts")
    if backend.kernels.has_fp8_experts:
        yield Probe(
            "FP8 experts", partial(layers.fp8_experts, backend), "run models with experts in bfloat16"
        )
    yield Probe("sampler", partial(sampling.sampler, backend), report)
    yield Probe("penalties and bias", partial(sampling.penalties_and_bias, backend), report)
    yield Probe("pixels and audio", partial(layers.media_operators, backend), "set encoder_graphs to false")
    yield Probe("graph replay", partial(runtime.graph_replay, backend), "set enforce_eager")
    if backend.collectives:
        remedy = "check the cards' links, or set enforce_eager"
        yield Probe("collectives", partial(runtime.collectives, backend), remedy)
    # A Gaudi does not count the recipes of single operators, so the count is probed only where regions are
    # compiled.
    if backend.compiles_regions:
        yield Probe("compilation count", partial(runtime.compilation_count, backend), report)
    yield Probe("memory figures", partial(runtime.memory_figures, backend), "set num_gpu_blocks_override")
