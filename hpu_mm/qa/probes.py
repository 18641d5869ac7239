"""This module holds `hpu-mm doctor`'s probes, each of which tests one assumption about the device.

A probe needs no model, and usually runs on small tensors.
Most probes compare the device's result with the CPU's.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpu_mm.backends.attention import AttentionInputs, BlockTable, KVCache, Slots
from hpu_mm.backends.base import Backend
from hpu_mm.backends.group import DistributedGroup
from hpu_mm.backends.kernels import FP8, MASKED, Experts, Kernels
from hpu_mm.backends.static_attention import StaticAttention
from hpu_mm.bucketing.buckets import Method
from hpu_mm.config.setting_types import KERNELS
from hpu_mm.executors.remote import free_port
from hpu_mm.layers.lora import Adapters, LoraSlots, Part
from hpu_mm.layers.quant.fp8 import Fp8Weight, Scales
from hpu_mm.layers.sampler import Settings, apply_bias, apply_penalties, sample, with_logprobs
from hpu_mm.qa.cache_probe import in_place_decode
from hpu_mm.spec import AttentionSpec
from hpu_mm.step import SamplingRow

# The probes use a real vocabulary size, because an operator may limit the length of an axis.
_VOCAB_SIZE = 152_064
_MAX_PATCHES = 65_536  # The largest image of Qwen3-VL has this many patches.
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.08}


class Probe(NamedTuple):
    """A probe is one test of the device.

    `run` raises if it fails, and `remedy` tells the user what to do then.
    """

    name: str
    run: Callable[[], None]
    remedy: str


def probes(backend: Backend) -> Iterator[Probe]:
    """Yields the probes that apply to this back end."""
    for kernel, cases in _KERNEL_CASES.items():
        remedy = f"set disabled_kernels to {kernel}"
        yield Probe(f"fused {kernel}", partial(_compare_kernel, backend, kernel, cases), remedy)
    patches = _largest_image(backend)
    yield Probe(
        f"attention over {patches:,} patches",
        partial(_long_attention, backend, patches),
        "lower max_pixels in mm_processor_kwargs for Qwen2.5-VL and Qwen3-VL",
    )
    report = "report this failure, with the output of `hpu-mm doctor`"
    yield Probe("paged attention", partial(_paged_attention, backend), report)
    yield Probe("in-place decode", partial(in_place_decode, backend, False), "set decode_attention to gather")
    yield Probe("float32 scores", partial(_float32_scores, backend), "set disabled_kernels to scores")
    yield Probe(
        "FP8 matmul", partial(_fp8_matmul, backend), "use a bfloat16 checkpoint, without quantization"
    )
    yield Probe("FP8 cache", partial(_fp8_cache, backend), "leave out kv_cache_dtype")
    yield Probe("FP8 attention", partial(in_place_decode, backend, True), "leave out kv_cache_dtype")
    yield Probe("adapter slots", partial(_adapter_slots, backend), "use merge_lora in place of enable_lora")
    yield Probe("experts", partial(_experts, backend), "use a model without experts")
    if backend.kernels.has_fp8_experts:
        yield Probe("FP8 experts", partial(_fp8_experts, backend), "run models with experts in bfloat16")
    yield Probe("sampler", partial(_sampler, backend), report)
    yield Probe("penalties and bias", partial(_penalties_and_bias, backend), report)
    yield Probe("pixels and audio", partial(_media_operators, backend), "set encoder_graphs to false")
    yield Probe("graph replay", partial(_replay, backend), "set enforce_eager")
    if backend.collectives:
        remedy = "check the cards' links, or set enforce_eager"
        yield Probe("collectives", partial(_collectives, backend), remedy)
    # A Gaudi does not count the recipes of single operators, so the count is probed only where regions are
    # compiled.
    if backend.compiles_regions:
        yield Probe("compilation count", partial(_compilations, backend), report)
    yield Probe("memory figures", partial(_memory, backend), "set num_gpu_blocks_override")


def _random(*shape: int) -> Tensor:
    """Returns a random float32 tensor whose values bfloat16 can hold exactly."""
    return torch.randn(shape).bfloat16().float()


def _mask(*shape: int) -> Tensor:
    """Returns a random additive attention mask in which every query sees at least the first key."""
    return torch.where((torch.rand(shape) < 0.5) | (torch.arange(shape[-1]) == 0), 0.0, MASKED)


def _large_scores() -> tuple[Tensor, Tensor, Tensor]:
    """Returns a query, keys and values whose attention scores are too large for bfloat16 to resolve.

    The keys share a bias, which lifts all the scores.
    """
    query = (3 + _random(1, 2, 4, 64)).bfloat16().float()
    return query, (16 + _random(1, 2, 32, 64)).bfloat16().float(), _random(1, 2, 32, 64)


_KERNEL_CASES: dict[str, Callable[[], list[tuple[Any, ...]]]] = {
    "attention": lambda: [
        (_random(1, 8, 24, 64), _random(1, 2, 40, 64), _random(1, 2, 40, 64), _mask(1, 1, 24, 40)),
        (_random(3, 4, 16, 80), _random(3, 4, 48, 80), _random(3, 4, 48, 80), _mask(3, 1, 16, 48)),
        (_random(1, 4, 33, 80), _random(1, 4, 33, 80), _random(1, 4, 33, 80), _mask(1, 1, 1, 33)),
        (_random(2, 4, 17, 64), _random(2, 4, 17, 64), _random(2, 4, 17, 64), None),
        (_random(1, 8, 24, 64), _random(1, 2, 24, 64), _random(1, 2, 24, 64), None, True),
        (*_large_scores(), _mask(1, 1, 4, 32), False, True),
    ],
    "rms_norm": lambda: [(_random(5, 256), _random(256), 1e-5), (_random(5, 4, 128), _random(128), 1e-6)],
    "rotate": lambda: [(_random(7, 6, 128), _random(7, 1, 128), _random(7, 1, 128))],
}


def _compare(backend: Backend, function: Callable[..., Tensor], *inputs: Any, exact: bool = False) -> None:
    """Runs `function(kernels, *inputs)` on the device and on the CPU, and raises if the results differ.

    The device runs it as a captured graph, in float32 and in bfloat16, or with `exact` only in float32. An
    operator that falls back to the host is a failure too.
    """

    def moved(x: Any, dtype: torch.dtype) -> Any:
        is_tensor = isinstance(x, Tensor)
        return backend.place(x, dtype if x.is_floating_point() else x.dtype) if is_tensor else x

    wanted = function(Kernels(), *inputs)
    backend.synchronize()
    fallbacks = backend.fallbacks()
    for dtype in [torch.float32] if exact else _TOLERANCE:
        run = backend.graph(backend.region(partial(function, backend.kernels)))
        found = backend.download(run(*(moved(x, dtype) for x in inputs))).float()
        tolerance = _TOLERANCE[dtype]
        if not torch.allclose(found, wanted.float(), tolerance, tolerance):
            raise AssertionError(
                f"in {dtype}, the result differs from the CPU's by {float((found - wanted).abs().max()):.3g}"
            )
    if backend.fallbacks() > fallbacks:
        raise AssertionError("an operator fell back to the host")


def _compare_kernel(backend: Backend, kernel: str, cases: Callable[[], list[tuple[Any, ...]]]) -> None:
    for inputs in cases():
        _compare(backend, lambda kernels, *tensors: getattr(kernels, KERNELS[kernel])(*tensors), *inputs)


def _largest_image(backend: Backend) -> int:
    """Returns the patches of the largest image whose attention can be tried. On a Gaudi, that is Qwen3-VL's.

    Attention without the fused kernel keeps several copies of its bfloat16 scores, which must fit in memory.
    """
    memory = backend.group.all_min(backend.memory_budget(1.0))
    patches = _MAX_PATCHES
    while 8 * 2 * patches**2 > memory:
        patches //= 2
    return patches


def _long_attention(backend: Backend, patches: int) -> None:
    """Probes one head of a tower's attention, whose scores may lie beyond the reach of 32-bit offsets.

    Each query resembles one key, so a wrong address changes its result. The CPU checks a sample of the
    queries, which includes the last one.
    """
    keys, values = _random(1, 1, patches, 72), _random(1, 1, patches, 72)
    query = 2 * keys.roll(patches // 2, 2)
    is_padding = torch.arange(patches) >= patches - patches // 16
    mask = torch.where(is_padding, MASKED, 0.0).view(1, 1, 1, -1)
    run = backend.graph(backend.region(backend.kernels.attention))
    inputs: list[Any] = [backend.place(x, torch.bfloat16) for x in (query, keys, values, mask)]
    found = backend.download(run(*inputs))
    if not found.isfinite().all():
        raise AssertionError("the result is not finite")
    rows = torch.linspace(0, patches - 1, 128).long()
    wanted = Kernels().attention(query[:, :, rows], keys, values, mask)
    found = found[:, :, rows].float()
    tolerance = _TOLERANCE[torch.bfloat16]
    if not torch.allclose(found, wanted, tolerance, tolerance):
        raise AssertionError(
            f"the result differs from the CPU's by {float((found - wanted).abs().max()):.3g}"
        )


def _paged_attention(backend: Backend) -> None:
    """Probes decode attention over a block table with partly filled blocks and a padding entry."""

    def read(kernels: Kernels, query: Tensor, keys: Tensor, values: Tensor, table: Tensor) -> Tensor:
        attention = StaticAttention(AttentionSpec("self", 2, 64), kernels, query.dtype)
        metadata = attention.prepare(AttentionInputs(True, 2, 8, BlockTable(*table)))
        return attention(query, None, None, metadata, KVCache(Slots(keys), Slots(values)))

    table = torch.tensor([[3, 1, 2, 0], [8, 5, 2, 0], [0, 0, 1, 0], [1, 1, 2, 0]])
    _compare(backend, read, _random(2, 4, 64), _random(32, 2, 64), _random(32, 2, 64), table)


def _float32_scores(backend: Backend) -> None:
    """Probes that attention with `float32_scores` keeps large scores in float32.

    It first asks the back end for that attention, as a layer does, so that the back end applies any
    workaround for a compiler that rounds the scores.
    """
    spec = AttentionSpec("self", 2, 64, float32_scores=True)
    backend.attention(spec)

    def read(kernels: Kernels, query: Tensor, keys: Tensor, values: Tensor, table: Tensor) -> Tensor:
        attention = StaticAttention(spec, kernels, query.dtype)
        metadata = attention.prepare(AttentionInputs(True, 4, 8, BlockTable(*table)))
        return attention(query, None, None, metadata, KVCache(Slots(keys), Slots(values)))

    table = torch.tensor([[0, 1, 2, 3], [8] * 4, [0, 1, 2, 3], [1, 2, 3, 4]])
    _compare(backend, read, *(x[0].transpose(0, 1) for x in _large_scores()), table)


def _fp8_codes(*shape: int) -> Tensor:
    """Returns random rows that every device quantizes to FP8 in the same way.

    Each row holds FP8 values, including the largest one, times a power of two.
    """
    codes = (100 * torch.randn(shape)).clamp(-448, 448).round().to(FP8).float()
    codes[:, 0] = 448
    return codes * 2.0 ** -torch.randint(8, 11, (shape[0], 1))


def _fp8_matmul(backend: Backend) -> None:
    """Probes the FP8 matmul, with both dynamic and static scales for the activations."""
    matrix = _fp8_codes(48, 256)
    for scales in (Scales(), Scales(inputs=2.0**-8)):
        weight = Fp8Weight(backend, matrix, scales)

        def product(kernels: Kernels, x: Tensor, bias: Tensor, weight: Fp8Weight = weight) -> Tensor:
            return weight.multiply(x, bias) if kernels is backend.kernels else x @ matrix.T + bias

        _compare(backend, product, _fp8_codes(5, 256), _random(48))


def _fp8_cache(backend: Backend) -> None:
    """Probes that values written to an FP8 KV cache are read back unchanged."""
    cache = Slots(backend.zeros(32, 2, 64, dtype=FP8), backend.zeros(32, 1))

    def round_trip(kernels: Kernels, x: Tensor, slots: Tensor, blocks: Tensor) -> Tensor:
        if kernels is not backend.kernels:
            return x
        cache.write(kernels, slots, x)
        return cache.gather(kernels, blocks, 8, x.dtype)[0]

    _compare(backend, round_trip, _fp8_codes(8, 128).view(8, 2, 64), torch.arange(16, 24), torch.tensor([2]))


def _adapter_slots(backend: Backend) -> None:
    """Probes that a graph uses a LoRA adapter that was loaded into its slot after the graph was captured."""
    slots = LoraSlots(backend, [Part("", 32, 64)], (32, 64), 2, 8)
    adapters = Adapters(backend, 2, [(slots, [""])])
    run = backend.graph(backend.region(lambda x, numbers: slots(x, adapters.mask(numbers))))
    x = _random(3, 64)
    for slot in (1, 2):
        a = _random(4, 64) / 8
        b = _random(32, 4)
        adapters.load(slot, {"": (a, b)})
        found = backend.download(run(backend.place(x), backend.upload(torch.tensor([slot, 0, slot])))).float()
        if not torch.allclose(found, x @ a.T @ b.T * torch.tensor([[1], [0], [1]]), 0.08, 0.08):
            raise AssertionError(f"LoRA slot {slot} gave a stale or wrong result")


def _experts(backend: Backend) -> None:
    """Probes the mixture-of-experts kernel on a rank that holds only some of the experts."""

    def mixed(kernels: Kernels, x: Tensor, routes: Tensor, shares: Tensor, *matrices: Tensor) -> Tensor:
        return kernels.mixture_of_experts(
            x, routes, shares, Experts(list(matrices[:2]), list(matrices[2:]), 1, 4)
        )

    routes = torch.tensor([[0, 1], [2, 1], [3, 0], [2, 3]])
    matrices = [_random(*shape) / 8 for shape in ((64, 64), (64, 64), (64, 32), (64, 32))]
    _compare(backend, mixed, _random(4, 64), routes, _random(4, 2), *matrices)


def _fp8_experts(backend: Backend) -> None:
    """Probes FP8 experts, whose operator may round the down projection's input differently from the CPU."""
    codes = [(64 * _random(*shape)).clamp(-224, 224).to(FP8) for shape in [(64, 64)] * 2 + [(64, 32)] * 2]
    scales = [(1 + torch.rand(64)) / 1024 for _ in codes]
    inputs = _random(4, 64), torch.tensor([[0, 1], [2, 1], [3, 0], [2, 3]]), _random(4, 2)
    experts = Experts(codes[:2], codes[2:], 1, 4, scales[:2], scales[2:])
    wanted = Kernels().mixture_of_experts(*inputs, experts)
    codes, scales = ([backend.place(x, x.dtype) for x in listed] for listed in (codes, scales))
    experts = Experts(codes[:2], codes[2:], 1, 4, scales[:2], scales[2:])
    run = backend.graph(backend.region(partial(backend.kernels.mixture_of_experts, experts=experts)))
    found = run(backend.place(inputs[0]), backend.upload(inputs[1]), backend.place(inputs[2]))
    # Two roundings to FP8 that are independent differ by about 4%.
    if not (error := float((backend.download(found) - wanted).norm() / wanted.norm())) < 0.12:
        raise AssertionError(f"the result differs from the CPU's by {error:.0%}")


def _settings() -> Tensor:
    """Returns three rows of sampling settings, with different top-k values, as the sampler's table."""
    rows = [
        SamplingRow(
            temperature=0.8,
            top_k=top_k,
            top_p=0.9,
            uniform=uniform,
            repetition_penalty=1.3,
            presence_penalty=0.5,
            frequency_penalty=0.25,
            slot=slot,
            new_token_id=7,
        )
        for slot, (top_k, uniform) in enumerate([(40, 0.1), (0, 0.5), (2000, 0.8)])
    ]
    return torch.tensor([row[: len(Settings._fields)] for row in rows])


def _sampler(backend: Backend) -> None:
    """Probes token masks, top-k and top-p sampling and logprobs, at a real vocabulary size."""

    def sampled(kernels: Kernels, logits: Tensor, settings: Tensor, bits: Tensor) -> Tensor:
        allowed = torch.where((bits & 5) > 0, logits, MASKED)
        return with_logprobs(
            sample(allowed, Settings(*settings.split(1, 1)), Method.TOP_K, kernels), logits, 3
        )

    bits = torch.randint(256, (3, _VOCAB_SIZE), dtype=torch.uint8)
    _compare(backend, sampled, 6 * torch.randn(3, _VOCAB_SIZE), _settings(), bits, exact=True)


def _penalties_and_bias(backend: Backend) -> None:
    """Probes the repetition, presence and frequency penalties, and the logit bias."""

    def edited(kernels: Kernels, logits: Tensor, settings: Tensor, counts: Tensor, tokens: Tensor) -> Tensor:
        penalized = apply_penalties(
            logits, Settings(*settings.split(1, 1)), counts + 0, tokens[:, 2:].float()
        )
        return apply_bias(penalized, tokens[:, :2], logits[:, :2])

    counts = torch.randint(5, (3, _VOCAB_SIZE)) / 2
    # Each row has two biased tokens, and then four drafts. Repeats and padding scatter twice to one place.
    tokens = torch.tensor(
        [[3, _VOCAB_SIZE - 1, 7, 7, 0, -1], [0, _VOCAB_SIZE, -1, -1, 5, 5], [9, 8, 1, 2, 2, 1]]
    )
    _compare(backend, edited, torch.randn(3, _VOCAB_SIZE), _settings(), counts, tokens, exact=True)


def _collectives(backend: Backend) -> None:
    """Probes all-reduce and all-gather inside a graph and a compiled region, as a layer calls them.

    With a single rank, the probe starts a group of one, so that the calls still go through the library.
    """
    with ExitStack() as stack:
        group = backend.group
        if not isinstance(group, DistributedGroup):
            group = DistributedGroup(
                backend.collectives, 0, 1, "127.0.0.1", free_port("127.0.0.1"), backend.flush
            )
            stack.callback(torch.distributed.destroy_process_group)
        run = backend.graph(backend.region(lambda x: group.all_gather(group.all_reduce(x + 1) + x)))
        for step in range(2):
            found = backend.download(run(backend.place(torch.full((2, 8), step + group.rank), torch.float32)))
            by_rank = step + torch.arange(group.size).float()
            if not found.equal(((by_rank + 1).sum() + by_rank).repeat_interleave(8).expand(2, -1)):
                raise AssertionError(f"call {step + 1} of the collectives gave a stale or wrong result")


def _media_operators(backend: Backend) -> None:
    """Probes operators that the encoders use: uint8 input, convolution, layer norm and GELU."""

    def embed(kernels: Kernels, pixels: Tensor, weight: Tensor) -> Tensor:
        x = torch.nn.functional.conv1d((pixels / 255).to(weight.dtype), weight, None, 2, 1)
        return torch.nn.functional.gelu(torch.nn.functional.layer_norm(x, x.shape[-1:]))

    _compare(backend, embed, torch.randint(256, (1, 8, 64), dtype=torch.uint8), _random(16, 8, 3))


def _replay(backend: Backend) -> None:
    """Probes that a graph replay reads its new arguments, and that its in-place writes to a cache persist.

    The cache is tried both as an argument and as a tensor that the function closes over.
    """
    given, baked = (backend.place(torch.zeros(4, 8), torch.float32) for _ in range(2))

    def write(cache: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        baked.index_copy_(0, slots, rows)
        return cache.index_copy_(0, slots, rows).sum(0) + baked.sum(0)

    run = backend.graph(backend.region(write))
    rows = _random(4, 8)
    for slot in range(4):
        found = run(
            given, backend.upload(torch.tensor([slot]).numpy()), backend.upload(rows[slot : slot + 1].numpy())
        )
        if not torch.allclose(backend.download(found), 2 * rows[: slot + 1].sum(0), atol=1e-4):
            raise AssertionError(f"call {slot + 1} of the graph gave a stale or wrong result")


def _compilations(backend: Backend) -> None:
    """Probes that the device counts a compilation for a new shape, and none when the shape is repeated."""
    run = backend.region(lambda x: (x * 3).sin())
    backend.synchronize()
    counts = [backend.compilations()]
    for _ in range(2):
        # The shape depends on the count so far, so this process cannot have compiled it before.
        backend.download(run(backend.place(torch.ones(37, 41 + counts[0]))))
        backend.synchronize()
        counts.append(backend.compilations())
    if not counts[0] < counts[1] == counts[2]:
        raise AssertionError(
            f"the compilation counts before a new shape, after its first run and after its second "
            f"were {counts}"
        )


def _memory(backend: Backend) -> None:
    """Probes that the device's figures for memory in use and for peak memory follow a 4 MiB allocation."""
    before = backend.memory_in_use()
    elements = 2**20
    with backend.watch_peak() as peak:
        tensor = backend.place(torch.zeros(elements), torch.float32)
        grown = backend.memory_in_use() - before
        del tensor
    if not (grown >= 4 * elements and before + grown <= peak.bytes <= backend.memory_budget(1.0)):
        raise AssertionError(
            f"allocating 4 MiB changed the memory in use by {grown} bytes, "
            f"and the peak by {peak.bytes - before}"
        )
