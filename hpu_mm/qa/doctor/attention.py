"""These probes try the fused kernels, and attention over a large image and over a paged cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpu_mm.backends.attention import AttentionInputs, BlockTable, KVCache, Slots
from hpu_mm.backends.base import Backend
from hpu_mm.backends.kernels import MASKED, Kernels
from hpu_mm.backends.static_attention import StaticAttention
from hpu_mm.config.setting_types import KERNELS
from hpu_mm.qa.doctor.comparison import TOLERANCE, compare_with_cpu, random_tensor
from hpu_mm.spec import AttentionSpec

_MAX_PATCHES = 65_536  # The largest image of Qwen3-VL has this many patches.


def _mask(*shape: int) -> Tensor:
    """Returns a random additive attention mask in which every query sees at least the first key."""
    return torch.where((torch.rand(shape) < 0.5) | (torch.arange(shape[-1]) == 0), 0.0, MASKED)


def _large_scores() -> tuple[Tensor, Tensor, Tensor]:
    """Returns a query, keys and values whose attention scores are too large for bfloat16 to resolve.

    The keys share a bias, which lifts all the scores.
    """
    query = (3 + random_tensor(1, 2, 4, 64)).bfloat16().float()
    return query, (16 + random_tensor(1, 2, 32, 64)).bfloat16().float(), random_tensor(1, 2, 32, 64)


KERNEL_CASES: dict[str, Callable[[], list[tuple[Any, ...]]]] = {
    "attention": lambda: [
        (
            random_tensor(1, 8, 24, 64),
            random_tensor(1, 2, 40, 64),
            random_tensor(1, 2, 40, 64),
            _mask(1, 1, 24, 40),
        ),
        (
            random_tensor(3, 4, 16, 80),
            random_tensor(3, 4, 48, 80),
            random_tensor(3, 4, 48, 80),
            _mask(3, 1, 16, 48),
        ),
        (
            random_tensor(1, 4, 33, 80),
            random_tensor(1, 4, 33, 80),
            random_tensor(1, 4, 33, 80),
            _mask(1, 1, 1, 33),
        ),
        (random_tensor(2, 4, 17, 64), random_tensor(2, 4, 17, 64), random_tensor(2, 4, 17, 64), None),
        (random_tensor(1, 8, 24, 64), random_tensor(1, 2, 24, 64), random_tensor(1, 2, 24, 64), None, True),
        (*_large_scores(), _mask(1, 1, 4, 32), False, True),
    ],
    "rms_norm": lambda: [
        (random_tensor(5, 256), random_tensor(256), 1e-5),
        (random_tensor(5, 4, 128), random_tensor(128), 1e-6),
    ],
    "rotate": lambda: [(random_tensor(7, 6, 128), random_tensor(7, 1, 128), random_tensor(7, 1, 128))],
}


def compare_kernel(backend: Backend, kernel: str, cases: Callable[[], list[tuple[Any, ...]]]) -> None:
    for inputs in cases():
        compare_with_cpu(
            backend, lambda kernels, *tensors: getattr(kernels, KERNELS[kernel])(*tensors), *inputs
        )


def largest_image(backend: Backend) -> int:
    """Returns the patches of the largest image whose attention can be tried. On a Gaudi, that is Qwen3-VL's.

    Attention without the fused kernel keeps several copies of its bfloat16 scores, which must fit in memory.
    """
    memory = backend.group.all_min(backend.memory_budget(1.0))
    patches = _MAX_PATCHES
    while 8 * 2 * patches**2 > memory:
        patches //= 2
    return patches


def long_attention(backend: Backend, patches: int) -> None:
    """Probes one head of a tower's attention, whose scores may lie beyond the reach of 32-bit offsets.

    Each query resembles one key, so a wrong address changes its result. The CPU checks a sample of the
    queries, which includes the last one.
    """
    keys, values = random_tensor(1, 1, patches, 72), random_tensor(1, 1, patches, 72)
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
    tolerance = TOLERANCE[torch.bfloat16]
    if not torch.allclose(found, wanted, tolerance, tolerance):
        raise AssertionError(
            f"the result differs from the CPU's by {float((found - wanted).abs().max()):.3g}"
        )


def paged_attention(backend: Backend) -> None:
    """Probes decode attention over a block table with partly filled blocks and a padding entry."""

    def read(kernels: Kernels, query: Tensor, keys: Tensor, values: Tensor, table: Tensor) -> Tensor:
        attention = StaticAttention(AttentionSpec("self", 2, 64), kernels, query.dtype)
        metadata = attention.prepare(AttentionInputs(True, 2, 8, BlockTable(*table)))
        return attention(query, None, None, metadata, KVCache(Slots(keys), Slots(values)))

    table = torch.tensor([[3, 1, 2, 0], [8, 5, 2, 0], [0, 0, 1, 0], [1, 1, 2, 0]])
    compare_with_cpu(
        backend, read, random_tensor(2, 4, 64), random_tensor(32, 2, 64), random_tensor(32, 2, 64), table
    )


def float32_scores(backend: Backend) -> None:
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
    compare_with_cpu(backend, read, *(x[0].transpose(0, 1) for x in _large_scores()), table)
