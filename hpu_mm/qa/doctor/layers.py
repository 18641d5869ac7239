"""These probes try the operators of FP8, LoRA adapters, experts and the media encoders."""

from functools import partial

import torch
from torch import Tensor

from hpu_mm.backends.attention import Slots
from hpu_mm.backends.base import Backend
from hpu_mm.backends.kernels import FP8, Experts, Kernels
from hpu_mm.layers.lora import Adapters, LoraSlots, Part
from hpu_mm.layers.quant.fp8 import Fp8Weight, Scales
from hpu_mm.qa.doctor.comparison import compare_with_cpu, random_tensor


def _fp8_codes(*shape: int) -> Tensor:
    """Returns random rows that every device quantizes to FP8 in the same way.

    Each row holds FP8 values, including the largest one, times a power of two.
    """
    codes = (100 * torch.randn(shape)).clamp(-448, 448).round().to(FP8).float()
    codes[:, 0] = 448
    return codes * 2.0 ** -torch.randint(8, 11, (shape[0], 1))


def fp8_matmul(backend: Backend) -> None:
    """Probes the FP8 matmul, with both dynamic and static scales for the activations."""
    matrix = _fp8_codes(48, 256)
    for scales in (Scales(), Scales(inputs=2.0**-8)):
        weight = Fp8Weight(backend, matrix, scales)

        def product(kernels: Kernels, x: Tensor, bias: Tensor, weight: Fp8Weight = weight) -> Tensor:
            return weight.multiply(x, bias) if kernels is backend.kernels else x @ matrix.T + bias

        compare_with_cpu(backend, product, _fp8_codes(5, 256), random_tensor(48))


def fp8_cache(backend: Backend) -> None:
    """Probes that values written to an FP8 KV cache are read back unchanged."""
    cache = Slots(backend.zeros(32, 2, 64, dtype=FP8), backend.zeros(32, 1))

    def round_trip(kernels: Kernels, x: Tensor, slots: Tensor, blocks: Tensor) -> Tensor:
        if kernels is not backend.kernels:
            return x
        cache.write(kernels, slots, x)
        return cache.gather(kernels, blocks, 8, x.dtype)[0]

    compare_with_cpu(
        backend, round_trip, _fp8_codes(8, 128).view(8, 2, 64), torch.arange(16, 24), torch.tensor([2])
    )


def adapter_slots(backend: Backend) -> None:
    """Probes that a graph uses a LoRA adapter that was loaded into its slot after the graph was captured."""
    slots = LoraSlots(backend, [Part("", 32, 64)], (32, 64), 2, 8)
    adapters = Adapters(backend, 2, [(slots, [""])])
    run = backend.graph(backend.region(lambda x, numbers: slots(x, adapters.mask(numbers))))
    x = random_tensor(3, 64)
    for slot in (1, 2):
        a = random_tensor(4, 64) / 8
        b = random_tensor(32, 4)
        adapters.load(slot, {"": (a, b)})
        found = backend.download(run(backend.place(x), backend.upload(torch.tensor([slot, 0, slot])))).float()
        if not torch.allclose(found, x @ a.T @ b.T * torch.tensor([[1], [0], [1]]), 0.08, 0.08):
            raise AssertionError(f"LoRA slot {slot} gave a stale or wrong result")


def sharded_experts(backend: Backend) -> None:
    """Probes the mixture-of-experts kernel on a rank that holds only some of the experts."""

    def mixed(kernels: Kernels, x: Tensor, routes: Tensor, shares: Tensor, *matrices: Tensor) -> Tensor:
        return kernels.mixture_of_experts(
            x, routes, shares, Experts(list(matrices[:2]), list(matrices[2:]), 1, 4)
        )

    routes = torch.tensor([[0, 1], [2, 1], [3, 0], [2, 3]])
    matrices = [random_tensor(*shape) / 8 for shape in ((64, 64), (64, 64), (64, 32), (64, 32))]
    compare_with_cpu(backend, mixed, random_tensor(4, 64), routes, random_tensor(4, 2), *matrices)


def fp8_experts(backend: Backend) -> None:
    """Probes FP8 experts, whose operator may round the down projection's input differently from the CPU."""
    codes = [
        (64 * random_tensor(*shape)).clamp(-224, 224).to(FP8) for shape in [(64, 64)] * 2 + [(64, 32)] * 2
    ]
    scales = [(1 + torch.rand(64)) / 1024 for _ in codes]
    inputs = random_tensor(4, 64), torch.tensor([[0, 1], [2, 1], [3, 0], [2, 3]]), random_tensor(4, 2)
    experts = Experts(codes[:2], codes[2:], 1, 4, scales[:2], scales[2:])
    wanted = Kernels().mixture_of_experts(*inputs, experts)
    codes, scales = ([backend.place(x, x.dtype) for x in listed] for listed in (codes, scales))
    experts = Experts(codes[:2], codes[2:], 1, 4, scales[:2], scales[2:])
    run = backend.graph(backend.region(partial(backend.kernels.mixture_of_experts, experts=experts)))
    found = run(backend.place(inputs[0]), backend.upload(inputs[1]), backend.place(inputs[2]))
    # Two roundings to FP8 that are independent differ by about 4%.
    if not (error := float((backend.download(found) - wanted).norm() / wanted.norm())) < 0.12:
        raise AssertionError(f"the result differs from the CPU's by {error:.0%}")


def media_operators(backend: Backend) -> None:
    """Probes operators that the encoders use: uint8 input, convolution, layer norm and GELU."""

    def embed(kernels: Kernels, pixels: Tensor, weight: Tensor) -> Tensor:
        x = torch.nn.functional.conv1d((pixels / 255).to(weight.dtype), weight, None, 2, 1)
        return torch.nn.functional.gelu(torch.nn.functional.layer_norm(x, x.shape[-1:]))

    compare_with_cpu(
        backend, embed, torch.randint(256, (1, 8, 64), dtype=torch.uint8), random_tensor(16, 8, 3)
    )
