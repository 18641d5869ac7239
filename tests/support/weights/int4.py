"""These helpers write 4-bit copies of the small checkpoints, and float32 copies of what the codes stand for.

compressed-tensors packs its own format. The packers for AWQ and GPTQ are written here, because their
libraries bring CUDA or `datasets` with them. test_int4_packing.py pins both to words that those wrote.
"""

import json
import re
import zlib
from typing import NamedTuple

import numpy as np
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

from tests.support.weights import fp8

# These modules are no linear layers, or are ones that no quantizer packs.
NOT_PACKED = r"embed|conv|position|_weight$|_GN$"
TOWERS_AND_HEADS = (
    r"lm_head|proj_out|vis|audio|projector|connector|\.encoder\.|\.gate\.|router|_gate\.|in_proj_[ab]"
)


class Scheme(NamedTuple):
    """A scheme says how to round and pack a matrix."""

    layout: str
    symmetric: bool = False
    group_size: int = 32
    desc_act: bool = False


class Codes(NamedTuple):
    """These are a rounded matrix's unpacked codes, its [outputs, groups] zeros and scales, and its g_idx."""

    codes: torch.Tensor
    zeros: torch.Tensor
    scales: torch.Tensor
    groups: torch.Tensor

    def values(self):
        return (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups].float()


def rounded(matrix, scheme, seed=0):
    """Rounds a matrix to the nearest codes, with scales and zeros that differ widely between groups."""
    generator = torch.Generator().manual_seed(seed)
    outputs, inputs = matrix.shape
    groups = torch.arange(inputs) // (inputs if scheme.group_size == -1 else scheme.group_size)
    if scheme.desc_act:
        groups = groups[torch.randperm(inputs, generator=generator)]
    grid = (outputs, int(groups.max()) + 1)
    largest = torch.zeros(grid).scatter_reduce(1, groups.expand(outputs, -1), matrix.float().abs(), "amax")
    scales = (largest.clamp(min=1e-3) / 7 * (0.8 + torch.rand(grid, generator=generator))).half()
    zeros = torch.full(grid, 8)
    if not scheme.symmetric:  # One zero in ten may take any value, such as the 0 that GPTQ stores as -1.
        usual, any_value = (torch.randint(*ends, grid, generator=generator) for ends in ((6, 10), (0, 16)))
        zeros = torch.where(torch.rand(grid, generator=generator) < 0.1, any_value, usual)
    codes = (matrix.float() / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15).long()
    return Codes(codes, zeros, scales, groups)


def _words(codes, order=range(8)):
    """Packs the last axis, with the column `order[place]` of each eight in a word's `place`."""
    padded = np.pad(codes.numpy(), ((0, 0), (0, -codes.shape[1] % 8))).astype(np.uint32)
    return sum(padded[:, column::8] << np.uint32(4 * place) for place, column in enumerate(order))


def _int32(words):
    return torch.from_numpy(np.ascontiguousarray(words).view(np.int32))


def _pack_awq(matrix):
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    words = {"qweight": _words(matrix.codes.T, order), "qzeros": _words(matrix.zeros.T, order)}
    return {name: _int32(x) for name, x in words.items()} | {"scales": matrix.scales.T.contiguous()}


def _pack_gptq(matrix, is_v2):
    return {
        "qweight": _int32(_words(matrix.codes).T),
        "qzeros": _int32(_words(matrix.zeros.T) - np.uint32(0 if is_v2 else 0x11111111)),
        "scales": matrix.scales.T.contiguous(),
        "g_idx": matrix.groups.int(),
    }


def library_scheme(scheme, targets=("Linear",)):
    grain = {"strategy": "channel"} if scheme.group_size == -1 else {"group_size": scheme.group_size}
    weights = QuantizationArgs(num_bits=4, symmetric=scheme.symmetric, **grain)
    return QuantizationScheme(targets=list(targets), weights=weights, format="pack-quantized")


def _pack_compressed_tensors(matrix, scheme):
    inputs = len(matrix.groups)
    zeros = (matrix.zeros - 8).to(torch.int8)
    if scheme.desc_act or (scheme.group_size > 0 and inputs % scheme.group_size):
        # The library's compressor no longer takes a g_idx or a short last group, but its packer does.
        tensors = {"weight_packed": pack_to_int32((matrix.codes - 8).to(torch.int8), 4)}
        tensors |= {"weight_shape": torch.tensor(matrix.codes.shape)}
        tensors |= {} if scheme.symmetric else {"weight_zero_point": pack_to_int32(zeros, 4, packed_dim=0)}
        tensors |= {"weight_g_idx": matrix.groups.int()} if scheme.desc_act else {}
    else:
        state = {"weight": matrix.values(), "weight_scale": matrix.scales.float(), "weight_zero_point": zeros}
        tensors = PackedQuantizationCompressor.compress(state, library_scheme(scheme))
    return tensors | {"weight_scale": matrix.scales}


def pack(matrix, scheme):
    """Returns the tensors that the scheme's layout stores for `matrix`, by their names within the module."""
    if scheme.layout == "pack-quantized":
        return _pack_compressed_tensors(matrix, scheme)
    return _pack_awq(matrix) if scheme.layout == "awq" else _pack_gptq(matrix, scheme.layout == "gptq_v2")


def config_of(scheme, special=None):
    """Returns the `quantization_config`. `special` maps a regex for some modules to their own scheme."""
    special = special or {}
    if scheme.layout == "awq":
        settings = {"group_size": scheme.group_size, "zero_point": not scheme.symmetric, "version": "gemm"}
        return {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["visual"], **settings}
    if scheme.layout == "pack-quantized":
        schemes = [library_scheme(other, [f"re:.*{regex}"]) for regex, other in special.items()]
        groups = {f"group_{n}": group for n, group in enumerate([library_scheme(scheme), *schemes])}
        config = QuantizationConfig(
            config_groups=groups, format=scheme.layout, ignore=["lm_head", "re:vis.*"]
        )
        config = config.model_dump(mode="json") | {
            "quantization_status": "compressed",
            "transform_config": {},
        }
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group" if scheme.desc_act else None
        return config

    def settings(scheme):
        return {
            "bits": 4,
            "group_size": scheme.group_size,
            "sym": scheme.symmetric,
            "desc_act": scheme.desc_act,
        }

    dynamic = {"-:.*visual.*": {}} | {f"+:.*{regex}": settings(other) for regex, other in special.items()}
    return {
        "quant_method": "gptq",
        "checkpoint_format": scheme.layout,
        "dynamic": dynamic,
        **settings(scheme),
    }


def write(source, folder, scheme, unpacked=TOWERS_AND_HEADS, special=None, experts="experts.{}"):
    """Writes a 4-bit checkpoint and a float32 one of the same values, and returns both folders.

    The regex `unpacked` matches the modules that stay in float16, as do all the other tensors. Stacked
    experts are stored one by one under the name `experts`, or stay stacked if it is None.
    """
    plain = {name: tensor.half() for name, tensor in fp8.tensors_of(source).items()}
    narrow = {}

    def add(module, matrix):
        own = next((other for regex, other in (special or {}).items() if re.search(regex, module)), scheme)
        codes = rounded(matrix, own, zlib.crc32(module.encode()))
        narrow.update({f"{module}.{part}": tensor for part, tensor in pack(codes, own).items()})
        return codes.values()

    for name, tensor in list(plain.items()):
        if stack := re.fullmatch(r"(.*\.)experts\.(gate_up|down)_proj", name):
            # Qwen3-VL stores its stacks transposed, so its gate and up projections' inputs come first.
            width, down = (plain[f"{stack[1]}experts.{kind}_proj"].shape for kind in ("gate_up", "down"))
            is_transposed = width[1] == down[2] and width[2] == 2 * down[1]
            kinds = stack[2].split("_") if experts else [stack[2]]
            modules = [f"{stack[1]}{experts or 'experts.{}'}.{kind}_proj" for kind in kinds]
            values = [
                torch.cat(
                    [add(m.format(index), x) for m, x in zip(modules, matrix.chunk(len(kinds)), strict=True)]
                )
                for index, matrix in enumerate(tensor.mT if is_transposed else tensor)
            ]
            plain[name] = torch.stack([x.T if is_transposed else x for x in values])
            for part in () if experts else ("packed", "scale"):
                each = [f"{modules[0].format(index)}.weight_{part}" for index in range(len(tensor))]
                narrow[f"{name}_{part}"] = torch.stack([narrow.pop(key) for key in each])
                for key in each:
                    narrow.pop(key.replace(part, "shape"), None)
        elif (
            tensor.dim() == 2
            and name.endswith(".weight")
            and not re.search(f"{NOT_PACKED}|{unpacked}", name)
            and not (scheme.layout == "awq" and len(tensor) % 8)
        ):
            plain[name] = add(name.removesuffix(".weight"), tensor)
        else:
            narrow[name] = tensor
    config = {"quantization_config": config_of(scheme, special), "torch_dtype": "float16", "dtype": "float16"}
    plain = {name: tensor.float().contiguous() for name, tensor in plain.items()}
    return fp8.save(source, folder / "int4", narrow, **config), fp8.save(source, folder / "plain", plain)


def move_config(folder, file, settings):
    """Replaces the `quantization_config` with a quantizer's own file, as older checkpoints have it."""
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / file).write_text(json.dumps(settings))
